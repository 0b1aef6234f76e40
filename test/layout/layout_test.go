// Package layout checks what each part of the project links, directly or not. Lint sees only direct imports.
package layout

import (
	"os/exec"
	"strings"
	"testing"
)

func TestWhatEachPartMayNotLink(t *testing.T) {
	const module = "github.com/kubeletca/kubelet-ca/"
	for part, forbidden := range map[string][]string{
		"internal/policy":       {"github.com/aws/", "google.golang.org/", "github.com/spf13/", "k8s.io/", module + "internal/provider"},
		"server/...":            {"github.com/aws/", module + "internal/sim"},
		"cmd/kubelet-ca-server": {module + "internal/sim"},
		"cmd/kubelet-ca-agent":  {module + "internal/sim", module + "server", "github.com/cloudflare/cfssl", "k8s.io/", "github.com/aws/aws-sdk-go-v2/service/ec2"},
	} {
		linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+part).CombinedOutput()
		if err != nil {
			t.Fatalf("go list: %v\n%s", err, linked)
		}
		for _, prefix := range forbidden {
			if _, rest, found := strings.Cut("\n"+string(linked), "\n"+prefix); found {
				name, _, _ := strings.Cut(rest, "\n")
				t.Errorf("%s links %s%s", part, prefix, name)
			}
		}
	}
}
