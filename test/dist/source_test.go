//go:build e2e

package dist_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestGoInstall(t *testing.T) {
	t.Parallel()
	clone, bin := t.TempDir(), t.TempDir()
	run(t, clone, nil, "git", "clone", "--quiet", checkout(t), ".")
	run(t, clone, []string{"GOBIN=" + bin}, "go", "install", "./cmd/...")
	enrol(t, programs{admin: filepath.Join(bin, admin), agent: filepath.Join(bin, agent), server: filepath.Join(bin, server)})
}

func TestWhatIsNotLinked(t *testing.T) {
	t.Parallel()
	const (
		simulator = "github.com/kubeletca/kubelet-ca/internal/sim/awssim"
		cfssl     = "github.com/cloudflare/cfssl"
		ec2       = "github.com/aws/aws-sdk-go-v2/service/ec2"
		clientset = "k8s.io/client-go/kubernetes"
	)
	for _, want := range []struct {
		program, tree string
		linked        bool
	}{
		{agent, cfssl, false},
		{agent, ec2, false},
		{agent, clientset, false},
		{agent, simulator, false},
		{server, simulator, false},
		// These show that the paths above are still the right ones.
		{server, cfssl, true},
		{server, ec2, true},
		{server, clientset, true},
		{"kubelet-ca-demo", simulator, true},
	} {
		deps := strings.Fields(run(t, checkout(t), nil, "go", "list", "-deps", "./cmd/"+want.program))
		linked := slices.ContainsFunc(deps, func(dep string) bool { return strings.HasPrefix(dep+"/", want.tree+"/") })
		if linked != want.linked {
			t.Errorf("%s links %s: %t, want %t", want.program, want.tree, linked, want.linked)
		}
	}
}
