//go:build e2e

package dist_test

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func checkDebs(t *testing.T, r release) {
	extract(t, r, agent,
		"usr/lib/systemd/system/kubelet-ca-agent.service",
		"usr/lib/systemd/system/kubelet-ca-bootstrap.service",
		"usr/lib/systemd/system/kubelet-ca-seed-bundle.service")
	extract(t, r, admin,
		"usr/share/bash-completion/completions/kubelet-ca",
		"usr/share/fish/vendor_completions.d/kubelet-ca.fish",
		"usr/share/zsh/vendor-completions/_kubelet-ca")
}

// extract unpacks a program's deb, which must hold just that program, the licence and others.
func extract(t *testing.T, r release, program string, others ...string) {
	t.Helper()
	root, deb := t.TempDir(), r.binary(program)+".deb"
	run(t, root, nil, "dpkg-deb", "--extract", deb, ".")
	var found []string
	err := fs.WalkDir(os.DirFS(root), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() && len(read(t, filepath.Join(root, path))) > 0 {
			found = append(found, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	sameSet(t, deb, found, append(others, "usr/bin/"+program, "usr/share/doc/"+program+"/copyright"))
	if !bytes.Equal(read(t, filepath.Join(root, "usr/bin", program)), read(t, r.binary(program))) {
		t.Errorf("%s holds another build of %s", deb, program)
	}
	// A commit after a pre-release upgrades that, and is upgraded by the release.
	version := strings.TrimSpace(run(t, root, nil, "dpkg-deb", "--field", deb, "Version"))
	run(t, root, nil, "dpkg", "--compare-versions", version, "gt", "1.2.3~rc.1-1")
	run(t, root, nil, "dpkg", "--compare-versions", version, "lt", "1.2.3-1")
}
