package main

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// An edit replaces each match of a pattern. There must be one, or a changed source would ship with a stale version.
type edit struct{ pattern, replacement string }

func edited(name string, data []byte, edits ...edit) ([]byte, error) {
	for _, s := range edits {
		pattern := regexp.MustCompile("(?m)" + s.pattern)
		if !pattern.Match(data) {
			return nil, fmt.Errorf("%s has nothing that matches %s", name, s.pattern)
		}
		data = pattern.ReplaceAllLiteral(data, []byte(s.replacement))
	}
	return data, nil
}

// buildChart packs the Helm chart at the release's version, so that it runs the release's images and no others.
func (r *release) buildChart(context.Context) error {
	entries, err := readTree(os.DirFS(filepath.Join(r.root, "deploy/helm/kubelet-ca")))
	if err != nil {
		return err
	}
	edits := map[string][]edit{
		"Chart.yaml": {
			{`^version: .*`, fmt.Sprintf("version: %q", r.version.chart)},
			{`^appVersion: .*`, fmt.Sprintf("appVersion: %q", r.version.tag)},
		},
		"values.yaml": {{`^  repository: ""`, fmt.Sprintf("  repository: %q", r.repository(server))}},
	}
	for p, built := range r.images {
		key := "kubelet-ca.internal/" + string(p) + "-digest"
		edits["Chart.yaml"] = append(edits["Chart.yaml"], edit{regexp.QuoteMeta(key) + `: ""`, fmt.Sprintf("%s: %q", key, built.digest)})
	}
	for i, e := range entries {
		if entries[i].data, err = edited(e.path, e.data, edits[e.path]...); err != nil {
			return err
		}
		entries[i].path = "kubelet-ca/" + e.path
	}
	return create(r.artifact("kubelet-ca-chart", ".tgz"), func(w io.Writer) error {
		zipped := gzip.NewWriter(w)
		return errors.Join(writeTar(zipped, entries, r.date), zipped.Close())
	})
}

// buildManifests copies the plain manifests, with the release's images and version in them.
func (r *release) buildManifests(context.Context) error {
	// As the chart shortens it.
	label := strings.Trim(r.version.tag[:min(len(r.version.tag), 63)], "-._")
	for source, suffix := range map[string]string{"kubelet-ca.yaml": "_server.yaml", "kubelet-ca-with-metrics-server.yaml": "_with-metrics-server.yaml"} {
		data, err := os.ReadFile(filepath.Join(r.root, "deploy/manifests", source))
		if err != nil {
			return err
		}
		data, err = edited(source, data,
			edit{regexp.QuoteMeta(exampleRegistry+"/"+string(server)) + `:\S+`, r.pinnedName(server)},
			edit{regexp.QuoteMeta(exampleRegistry+"/"+string(agent)) + `:\S+`, r.pinnedName(agent)},
			edit{`app\.kubernetes\.io/version: .*`, fmt.Sprintf("app.kubernetes.io/version: %q", label)})
		if err != nil {
			return err
		}
		if err := os.WriteFile(r.artifact("kubelet-ca-manifest", suffix), data, 0o644); err != nil { //nolint:gosec // A release is public.
			return err
		}
	}
	return nil
}
