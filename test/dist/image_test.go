//go:build e2e

package dist_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

const rootsFile = "etc/ssl/certs/ca-certificates.crt"

// The types below are read as the OCI image specification has them, not by the library that wrote them.

type descriptor struct {
	MediaType, Digest string
	Size              int
	Annotations       map[string]string
	Platform          platform
}

type platform struct{ OS, Architecture string }

type index struct{ Manifests []descriptor }

type manifest struct {
	Config descriptor
	Layers []descriptor
}

type imageConfig struct {
	platform
	Config struct{ Entrypoint []string }
	RootFS struct {
		DiffIDs []string `json:"diff_ids"`
	}
}

// maxImageSize is in bytes, compressed, for one platform.
const maxImageSize = 30_000_000

func checkImages(t *testing.T, r release) {
	for entrypoint, held := range map[string][]string{server: {server, admin}, agent: {agent}} {
		if size := len(read(t, r.image(entrypoint))); size > maxImageSize {
			t.Errorf("the image of %s has %d bytes, which is over %d", entrypoint, size, maxImageSize)
		}
		config, files := readImage(t, r.image(entrypoint), runtime.GOARCH)
		if want := []string{"/usr/bin/" + entrypoint}; !slices.Equal(config.Config.Entrypoint, want) {
			t.Errorf("the entrypoint is %q, want %q", config.Config.Entrypoint, want)
		}
		want := []string{rootsFile, "usr/share/licenses/kubelet-ca/LICENSE"}
		for _, program := range held {
			path := "usr/bin/" + program
			want = append(want, path)
			if !bytes.Equal(fileOf(t, files, path), read(t, r.binary(program))) || files[path].Mode != 0o755 {
				t.Errorf("the image of %s holds another build of %s, or cannot run it", entrypoint, program)
			}
		}
		sameSet(t, "the image of "+entrypoint, slices.Collect(maps.Keys(files)), want)

		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(fileOf(t, files, rootsFile))
		isAmazons := func(subject []byte) bool { return bytes.Contains(subject, []byte("Amazon Root CA 1")) }
		if !slices.ContainsFunc(roots.Subjects(), isAmazons) { //nolint:staticcheck // Deprecated only for the system's pool.
			t.Errorf("the image of %s lacks Amazon's root", entrypoint)
		}
	}
}

// readImage follows the archive's tag to one architecture's image, and checks every digest on the way.
func readImage(t *testing.T, path, arch string) (imageConfig, fstest.MapFS) {
	t.Helper()
	layout := untar(t, read(t, path))
	blob := func(d descriptor, mediaType string) []byte {
		t.Helper()
		data := fileOf(t, layout, "blobs/"+strings.Replace(d.Digest, ":", "/", 1))
		if d.MediaType != "application/vnd.oci.image."+mediaType || d.Digest != digest(data) || d.Size != len(data) {
			t.Fatalf("%+v does not describe its blob, as %s", d, mediaType)
		}
		return data
	}
	if version := decode[struct{ ImageLayoutVersion string }](t, fileOf(t, layout, "oci-layout")); version.ImageLayoutVersion != "1.0.0" {
		t.Errorf("oci-layout has %+v", version)
	}
	named := decode[index](t, fileOf(t, layout, "index.json")).Manifests
	tagged := named[0]
	pinned := sole(t, named[1:])
	if got := tagged.Annotations["org.opencontainers.image.ref.name"]; got != tag {
		t.Errorf("the tag is %q, want %q", got, tag)
	}
	program, _, _ := strings.Cut(filepath.Base(path), "_")
	if got, want := tagged.Annotations["io.containerd.image.name"], registry+"/"+program+":"+tag; got != want {
		t.Errorf("containerd would call the image %q, want %q", got, want)
	}
	if got, want := pinned.Annotations["io.containerd.image.name"], registry+"/"+program+"@"+tagged.Digest; got != want || pinned.Digest != tagged.Digest {
		t.Errorf("containerd would also call %s %q, want %q", pinned.Digest, got, want)
	}
	wanted := platform{"linux", arch}
	platforms := decode[index](t, blob(tagged, "index.v1+json")).Manifests
	platforms = slices.DeleteFunc(platforms, func(d descriptor) bool { return d.Platform != wanted })
	image := decode[manifest](t, blob(sole(t, platforms), "manifest.v1+json"))
	config := decode[imageConfig](t, blob(image.Config, "config.v1+json"))
	if config.platform != wanted {
		t.Errorf("the config says %v, want %v", config.platform, wanted)
	}
	unzipped, err := gzip.NewReader(bytes.NewReader(blob(sole(t, image.Layers), "layer.v1.tar+gzip")))
	if err != nil {
		t.Fatal(err)
	}
	layer, err := io.ReadAll(unzipped)
	if err != nil {
		t.Fatal(err)
	}
	if sole(t, config.RootFS.DiffIDs) != digest(layer) {
		t.Error("the config names another layer")
	}
	return config, untar(t, layer)
}

func untar(t *testing.T, archive []byte) fstest.MapFS {
	t.Helper()
	files, reader := fstest.MapFS{}, tar.NewReader(bytes.NewReader(archive))
	for {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return files
		} else if err != nil {
			t.Fatal(err)
		}
		if header.Typeflag == tar.TypeDir {
			continue
		}
		file := &fstest.MapFile{Mode: header.FileInfo().Mode()}
		if file.Data, err = io.ReadAll(reader); err != nil {
			t.Fatal(err)
		}
		files[header.Name] = file
	}
}

func fileOf(t *testing.T, files fs.FS, path string) []byte {
	t.Helper()
	data, err := fs.ReadFile(files, path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func digest(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

func decode[T any](t *testing.T, data []byte) (value T) {
	t.Helper()
	if err := json.Unmarshal(data, &value); err != nil {
		t.Fatalf("%v in %s", err, data)
	}
	return value
}

func sole[T any](t *testing.T, list []T) T {
	t.Helper()
	if len(list) != 1 {
		t.Fatalf("want exactly one of %+v", list)
	}
	return list[0]
}
