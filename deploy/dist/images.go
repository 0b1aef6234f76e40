package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// exampleRegistry is the one in the manual and in deploy/manifests. Nobody can own that domain.
const exampleRegistry = "registry.example.com"

// registryForm is HOST[:PORT][/PATH]. A first part with no dot or port would be read as a path on the runtime's default registry.
var registryForm = regexp.MustCompile(`^(?:localhost|[a-z0-9-]+(?:\.[a-z0-9-]+)+|[a-z0-9.-]+:\d+)(?:/[a-z0-9]+(?:[._-]+[a-z0-9]+)*)*$`)

func parseRegistry(given string) (string, error) {
	if registry := strings.TrimSuffix(given, "/"); registryForm.MatchString(registry) {
		return registry, nil
	}
	return "", fmt.Errorf("the registry %q is not a lower-case HOST[:PORT][/PATH], such as %s/team", given, exampleRegistry)
}

// repository adds only one segment to the path, since some registries allow no more than an owner and a name.
func (r *release) repository(p program) string { return r.registry + "/" + string(p) }

func (r *release) imageName(p program) string { return r.repository(p) + ":" + r.version.tag }

// pinnedName has the image's digest too, unless this release has no images.
func (r *release) pinnedName(p program) string {
	if built, ok := r.images[p]; ok {
		return r.imageName(p) + "@" + built.digest.String()
	}
	return r.imageName(p)
}

// A builtImage is an index of every platform.
type builtImage struct {
	index  v1.ImageIndex
	digest v1.Hash
}

// An image holds static programs and no shell.
type image struct {
	entrypoint program
	others     []program
}

func (r *release) buildImages(context.Context) error {
	if len(r.linux()) == 0 {
		return nil
	}
	r.images = map[program]builtImage{}
	// With the admin CLI beside the server, kubectl exec reaches the admin socket.
	for _, im := range []image{{entrypoint: server, others: []program{admin}}, {entrypoint: agent}} {
		if err := r.writeImage(im); err != nil {
			return fmt.Errorf("building the image of %s: %w", im.entrypoint, err)
		}
	}
	return nil
}

// writeImage archives an OCI layout of the image, under its tag and under its digest.
func (r *release) writeImage(im image) error {
	var index v1.ImageIndex = empty.Index
	for _, target := range r.linux() {
		img, err := r.assemble(im, target)
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add: img, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: target.os, Architecture: target.arch}},
		})
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	r.images[im.entrypoint] = builtImage{index, digest}
	dir := filepath.Join(r.scratch, string(im.entrypoint)+".oci")
	written, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	// containerd takes an imported image's name from an annotation of its own, and finds a pinned image only under a name with its digest.
	const containerdName = "io.containerd.image.name"
	for _, names := range []map[string]string{
		{containerdName: r.imageName(im.entrypoint), "org.opencontainers.image.ref.name": r.version.tag},
		{containerdName: r.repository(im.entrypoint) + "@" + digest.String()},
	} {
		if err := written.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
			return err
		}
	}
	entries, err := readTree(os.DirFS(dir))
	if err != nil {
		return err
	}
	return create(r.artifact(im.entrypoint, ".oci.tar"), func(w io.Writer) error { return writeTar(w, entries, r.date) })
}

func (r *release) assemble(im image, target platform) (v1.Image, error) {
	layer, err := r.layer(im, target)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS: target.os, Architecture: target.arch, Created: v1.Time{Time: r.date}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{im.entrypoint.path()},
			Env:        []string{"PATH=/usr/bin"},
			// The CA's key and the kubelet's files are root's. As a number, it needs no /etc/passwd.
			User: "0:0",
			Labels: map[string]string{
				"org.opencontainers.image.title":       string(im.entrypoint),
				"org.opencontainers.image.description": im.entrypoint.summary(),
				"org.opencontainers.image.version":     r.version.stamp,
				"org.opencontainers.image.source":      homepage,
				"org.opencontainers.image.licenses":    license,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.Append(base, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: r.date}, CreatedBy: "make dist"}})
}

func (r *release) layer(im image, target platform) (v1.Layer, error) {
	licenseText, err := os.ReadFile(filepath.Join(r.root, "LICENSE"))
	if err != nil {
		return nil, err
	}
	entries := []entry{
		{path: rootsPath, mode: 0o644, data: publicRoots()},
		{path: "/usr/share/licenses/kubelet-ca/LICENSE", mode: 0o644, data: licenseText},
	}
	for _, p := range append([]program{im.entrypoint}, im.others...) {
		data, err := os.ReadFile(r.binary(p, target))
		if err != nil {
			return nil, err
		}
		entries = append(entries, entry{path: p.path(), mode: 0o755, data: data})
	}
	var archive bytes.Buffer
	if err := writeTar(&archive, entries, r.date); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressionLevel(gzip.DefaultCompression), tarball.WithCompressedCaching)
}
