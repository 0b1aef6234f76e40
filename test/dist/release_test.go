//go:build e2e

// Package dist_test uses a release as an operator would, outside the checkout.
// Each platform takes minutes to build, so only TestEveryPlatform builds any but the host's.
package dist_test

import (
	"bytes"
	"debug/elf"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	admin  = "kubelet-ca"
	agent  = "kubelet-ca-agent"
	server = "kubelet-ca-server"

	// The stamp has all that git describe can add, and that deb and rpm cannot take as it is.
	stamp = "v1.2.3-rc.1-4-gabc1234-dirty"
	tag   = "1.2.3-rc.1-4-gabc1234-dirty"

	registry = "mirror.example:5000/team"
)

// A release is the directory that make dist wrote.
type release string

func (r release) path(name string) string { return filepath.Join(string(r), name) }

func (r release) binary(program string) string {
	return r.path(program + "_" + tag + "_linux_" + runtime.GOARCH)
}

func (r release) image(program string) string { return r.path(program + "_" + tag + ".oci.tar") }

func (r release) chart() string { return r.path("kubelet-ca-chart_" + tag + ".tgz") }

func (r release) sbom() string { return r.path("kubelet-ca-sbom_" + tag + ".cdx.json") }

func (r release) manifest(kind string) string {
	return r.path("kubelet-ca-manifest_" + tag + "_" + kind + ".yaml")
}

func TestRelease(t *testing.T) {
	root := checkout(t)
	// Taken first, so that an edit during the first build is not blamed on the second.
	elsewhere := copyTree(t, root)
	r := makeDist(t, root, t.TempDir(), "022", "SOURCE_DATE_EPOCH=")

	t.Run("reproducible", func(t *testing.T) {
		t.Parallel()
		out := t.TempDir()
		bystander := testpki.Write(t, filepath.Join(out, "kubelet-ca_notes.txt"), "mine")
		committed := strings.TrimSpace(run(t, root, nil, "git", "log", "-1", "--no-show-signature", "--format=%ct"))
		again := makeDist(t, elsewhere, out, "077", "SOURCE_DATE_EPOCH="+committed, "TZ=Asia/Tokyo")
		run(t, out, nil, "sha256sum", "--check", "--strict", "SHA256SUMS")
		if first, second := read(t, r.path("SHA256SUMS")), read(t, again.path("SHA256SUMS")); !bytes.Equal(first, second) {
			t.Errorf("two builds differ:\n%s\n%s", first, second)
		}
		if string(read(t, bystander)) != "mine" {
			t.Error("make dist changed a file that is not its own")
		}
	})
	for name, check := range map[string]func(*testing.T, release){
		"checksums": checkSums, "binaries": checkBinaries, "images": checkImages, "debs": checkDebs, "chart": checkChart, "sbom": checkSBOM,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, r)
		})
	}
}

func makeDist(t *testing.T, source, out, umask string, env ...string) release {
	t.Helper()
	run(t, source, env, "sh", "-c", `umask "$0" && exec make dist "$@"`, umask,
		"DIST="+out, "VERSION="+stamp, "REGISTRY="+registry, "PLATFORMS=linux/"+runtime.GOARCH)
	return release(out)
}

// copyTree copies the working tree with other times and modes, and without git.
func copyTree(t *testing.T, root string) string {
	t.Helper()
	dir := t.TempDir()
	names := run(t, root, nil, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
	for name := range strings.SplitSeq(strings.TrimSuffix(names, "\x00"), "\x00") {
		path := filepath.Join(root, name)
		switch info, err := os.Lstat(path); {
		case errors.Is(err, fs.ErrNotExist): // deleted, but not yet committed
		case err != nil:
			t.Fatal(err)
		case info.Mode().IsRegular():
			testpki.Write(t, filepath.Join(dir, name), read(t, path))
		}
	}
	return dir
}

func checkSums(t *testing.T, r release) {
	want := []string{
		r.binary(server), r.image(server), r.image(agent), r.chart(), r.manifest("server"), r.manifest("with-metrics-server"),
		r.sbom(), r.path("kubelet-ca-digests_" + tag + ".txt"),
	}
	for _, program := range []string{admin, agent} {
		want = append(want, r.binary(program), r.binary(program)+".deb", r.binary(program)+".rpm")
	}
	var checked []string
	for line := range strings.Lines(run(t, string(r), []string{"LC_ALL=C"}, "sha256sum", "--check", "--strict", "SHA256SUMS")) {
		checked = append(checked, r.path(strings.TrimSuffix(line, ": OK\n")))
	}
	sameSet(t, "SHA256SUMS", checked, want)
	present, err := filepath.Glob(r.path("*"))
	if err != nil {
		t.Fatal(err)
	}
	sameSet(t, "the directory", present, append(want, r.path("SHA256SUMS")))
}

func checkBinaries(t *testing.T, r release) {
	for _, program := range []string{admin, agent, server} {
		file, err := elf.NewFile(bytes.NewReader(read(t, r.binary(program))))
		if err != nil {
			t.Fatal(err)
		}
		if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
			t.Errorf("%s is not static", program)
		}
		if file.Section(".symtab") != nil || file.Section(".debug_info") != nil {
			t.Errorf("%s is not stripped", program)
		}
		if got, want := run(t, t.TempDir(), nil, r.binary(program), "--version"), program+" version "+stamp+"\n"; got != want {
			t.Errorf("--version printed %q, want %q", got, want)
		}
	}
}
