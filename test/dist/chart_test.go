//go:build e2e

package dist_test

import (
	"strings"
	"testing"
)

// checkChart has Helm read the chart. It must run the release's image, and render just what the manifests hold.
func checkChart(t *testing.T, r release) {
	root := checkout(t)
	if shown := run(t, root, nil, "helm", "show", "chart", r.chart()); !strings.Contains(shown, "\nversion: 1.2.3-rc.1+4.gabc1234.dirty\n") {
		t.Errorf("the chart has another version:\n%s", shown)
	}
	for kind, metricsServer := range map[string]string{"server": "false", "with-metrics-server": "true"} {
		rendered := run(t, root, nil, "helm", "template", "kubelet-ca", r.chart(), "--namespace", "kube-system", "--values", "deploy/manifests/values.yaml",
			"--set", "image.repository="+registry+"/"+server, "--set", "metricsServer.enabled="+metricsServer)
		if image := "image: " + registry + "/" + server + ":" + tag + "\n"; !strings.Contains(rendered, image) {
			t.Errorf("the chart lacks %q", image)
		}
		if rendered != string(read(t, r.manifest(kind))) {
			t.Errorf("%s is not what the chart renders:\n%s", r.manifest(kind), rendered)
		}
	}
}
