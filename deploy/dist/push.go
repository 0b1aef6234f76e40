package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// An upload is one thing that goes to the registry.
type upload struct {
	repository, tag string
	manifest        remote.Taggable
	// blobs are those that the manifest cannot give itself.
	blobs []v1.Layer
}

// uploads has the chart last, so that no chart ever names an image that is not there.
func (r *release) uploads() ([]upload, error) {
	chart, blobs, err := r.chartArtifact()
	return []upload{
		{repository: r.repository(server), tag: r.version.tag, manifest: r.images[server].index},
		{repository: r.repository(agent), tag: r.version.tag, manifest: r.images[agent].index},
		// Helm writes a version's + as _, since a tag cannot have one.
		{repository: r.repository("kubelet-ca"), tag: strings.ReplaceAll(r.version.chart, "+", "_"), manifest: chart, blobs: blobs},
	}, err
}

// listDigests names the uploads as sha256sum would, which is how the workflow attests them.
func (r *release) listDigests(context.Context) error {
	if len(r.images) == 0 {
		return nil
	}
	uploads, err := r.uploads()
	if err != nil {
		return err
	}
	var list []byte
	for _, u := range uploads {
		digest, err := partial.Digest(u.manifest)
		if err != nil {
			return err
		}
		list = fmt.Appendf(list, "%s  %s\n", digest.Hex, u.repository)
	}
	return os.WriteFile(r.artifact("kubelet-ca-digests", ".txt"), list, 0o644) //nolint:gosec // A release is public.
}

// push logs in as Docker or Podman would.
func (r *release) push(ctx context.Context) error {
	if !r.pushing {
		return nil
	}
	pusher, err := remote.NewPusher(remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		return err
	}
	uploads, err := r.uploads()
	if err != nil {
		return err
	}
	for _, u := range uploads {
		if err := u.send(ctx, pusher); err != nil {
			return fmt.Errorf("pushing %s: %w", u.repository, err)
		}
	}
	return nil
}

func (u upload) send(ctx context.Context, pusher *remote.Pusher) error {
	tag, err := name.NewTag(u.repository + ":" + u.tag)
	if err != nil {
		return err
	}
	digest, err := partial.Digest(u.manifest)
	if err != nil {
		return err
	}
	for _, blob := range u.blobs {
		if err := pusher.Upload(ctx, tag.Context(), blob); err != nil {
			return err
		}
	}
	if err := pusher.Push(ctx, tag, u.manifest); err != nil {
		return err
	}
	fmt.Printf("Pushed %s@%s\n", tag, digest)
	return nil
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// chartArtifact returns the chart as Helm stores one in a registry.
func (r *release) chartArtifact() (rawManifest, []v1.Layer, error) {
	archive, err := os.ReadFile(r.artifact("kubelet-ca-chart", ".tgz"))
	if err != nil {
		return nil, nil, err
	}
	about := fmt.Appendf(nil, `{"apiVersion":"v2","name":"kubelet-ca","version":%q,"appVersion":%q}`, r.version.chart, r.version.tag)
	blobs := []v1.Layer{
		static.NewLayer(about, "application/vnd.cncf.helm.config.v1+json"), static.NewLayer(archive, "application/vnd.cncf.helm.chart.content.v1.tar+gzip"),
	}
	var described []v1.Descriptor
	for _, blob := range blobs {
		descriptor, err := partial.Descriptor(blob)
		if err != nil {
			return nil, nil, err
		}
		described = append(described, *descriptor)
	}
	manifest, err := json.Marshal(v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: described[0], Layers: described[1:]})
	return manifest, blobs, err
}
