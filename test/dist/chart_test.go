//go:build e2e

package dist_test

import (
	"strings"
	"testing"
)

// checkChart has Helm read the chart. It must run the release's images, and render just what the manifests hold.
func checkChart(t *testing.T, r release) {
	root := checkout(t)
	if shown := run(t, root, nil, "helm", "show", "chart", r.chart()); !strings.Contains(shown, "\nversion: 1.2.3-rc.1+4.gabc1234.dirty\n") {
		t.Errorf("the chart has another version:\n%s", shown)
	}
	for kind, metricsServer := range map[string]string{"server": "false", "with-metrics-server": "true"} {
		rendered := run(t, root, nil, "helm", "template", "kubelet-ca", r.chart(), "--namespace", "kube-system", "--values", "deploy/manifests/values.yaml",
			"--set", "image.repository="+registry+"/"+server, "--set", "metricsServer.enabled="+metricsServer)
		if rendered != string(read(t, r.manifest(kind))) {
			t.Errorf("%s is not what the chart renders:\n%s", r.manifest(kind), rendered)
		}
	}
	checkPins(t, r)
}

func checkPins(t *testing.T, r release) {
	pinned := func(place, program string) string {
		layout := untar(t, read(t, r.image(program)))
		return place + "/" + program + ":" + tag + "@" + decode[index](t, fileOf(t, layout, "index.json")).Manifests[0].Digest
	}
	const mirror = "other.example"
	for values, images := range map[string][]string{
		"clusterName=prod":                          {pinned(registry, server), pinned(registry, agent)},
		"image.repository=" + mirror + "/" + server: {pinned(mirror, server), pinned(mirror, agent)},
		// A digest would silently win over the tag that was asked for.
		"image.tag=mine":                   {registry + "/" + server + ":mine", registry + "/" + agent + ":mine"},
		"agentImage=other.example/agent:1": {registry + "/" + server + ":" + tag, "other.example/agent:1"},
	} {
		rendered := run(t, t.TempDir(), nil, "helm", "template", r.chart(), "--set", "clusterName=prod,machines.static[0].name=a", "--set", values)
		for _, image := range images {
			if !strings.Contains(rendered, "image: "+image+"\n") {
				t.Errorf("with %s, the chart lacks %s", values, image)
			}
		}
	}
}
