//go:build e2e

// Package compat checks today's code against the latest release's own source and programs.
// The checks that need neither are in `make test`; see the package released.
package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/released"
)

// run returns a tool's output, and fails the test if the tool fails.
func run(t *testing.T, dir string, args ...string) string {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &stdout, &stderr
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, &stdout, &stderr)
	}
	return stdout.String()
}

func TestProtobufIsNotBroken(t *testing.T) {
	t.Parallel()
	tree, checkout := released.Tree(t), released.Checkout(t)
	run(t, checkout, "buf", "breaking", "--against", tree)
}

// newRPC matches what a new RPC does to a generated client's interface. gRPC's own rules count that as compatible.
var newRPC = regexp.MustCompile(`(?m)^- \w+ServiceClient\.\w+: added\n`)

func TestGoAPIIsNotBroken(t *testing.T) {
	t.Parallel()
	tree, checkout := released.Tree(t), released.Checkout(t)
	for _, path := range []string{"./client", "./pkiutil", "./proto/kubeletca/v1"} {
		old := filepath.Join(t.TempDir(), "api")
		run(t, tree, "apidiff", "-w", old, path)
		// It exits 0 whatever it finds.
		if breaks := newRPC.ReplaceAllString(run(t, checkout, "apidiff", "-incompatible", old, path), ""); breaks != "" {
			t.Errorf("a program that imports %s may no longer build:\n%s", path, breaks)
		}
	}
}

// `helm upgrade --reuse-values` gives the new chart the old one's values, and none of its own defaults.
func TestTheChartRendersFromAReleasesValuesAlone(t *testing.T) {
	t.Parallel()
	tree, checkout := released.Tree(t), released.Checkout(t)
	chart := t.TempDir()
	if err := os.CopyFS(chart, os.DirFS(checkout+"/deploy/helm/kubelet-ca")); err != nil {
		t.Fatal(err)
	}
	run(t, chart, "cp", tree+"/deploy/helm/kubelet-ca/values.yaml", ".")
	render := func(chart string) string {
		return run(t, tree, "helm", "template", "kubelet-ca", chart, "--values", "deploy/manifests/values.yaml", "--set", "metricsServer.enabled=true")
	}
	// People bind the roles, and mount the ConfigMaps, by name.
	today := render(chart)
	for _, name := range regexp.MustCompile(`(?m)^kind: \w+\nmetadata:\s+\{?name: [\w.-]+`).FindAllString(render(tree+"/deploy/helm/kubelet-ca"), -1) {
		if !regexp.MustCompile(regexp.QuoteMeta(name) + `[\n,}]`).MatchString(today) {
			t.Errorf("the chart no longer has:\n%s", name)
		}
	}
}
