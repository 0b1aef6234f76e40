//go:build e2e

package e2e

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

// withCredentialsOnly asks as a pod would that has reached the node's AWS credentials, from the node's address.
func withCredentialsOnly(c *lab.Cluster, name string) (reason string) {
	c.T.Helper()
	ca, err := client.New(client.Config{
		Servers: []string{lab.ServerAddress(0)}, ClusterName: sandbox.Cluster, Roots: c.Roots(lab.CAFile)(), AWS: c.AWS.Config(c.NodeCredentials), MaxAttempts: 1,
	})
	c.Must(err)
	_, err = ca.Issue(c.Ctx(), client.Request{NodeName: name})
	if refused, ok := errors.AsType[*client.Refusal](err); ok {
		return refused.Reason
	}
	c.Must(err)
	return "issued"
}

// TestKeyProof checks who can get the certificate of a node that is already Ready.
func TestKeyProof(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		c := h.StartCluster()
		c.InstallChart("config: {policy: {nodeDomains: [corp.example]}}")
		server := c.StartServers(1)[0]
		c.ConfigureAgent(1)

		label := strings.Split(lab.NodeName, ".")[0]
		refusedUnderEachName := func() {
			for _, name := range []string{"", lab.NodeName, label, lab.InstanceID, label + ".corp.example", lab.InstanceID + ".corp.example"} {
				if got := withCredentialsOnly(c, name); got != "KEY_PROOF_REQUIRED" {
					t.Errorf("with the node's AWS credentials alone, as %q: %s", name, got)
				}
			}
		}
		c.Step("a caller with the node's AWS credentials and none of its keys is refused")
		refusedUnderEachName()

		c.Step("the agent proves itself with the kubelet's client certificate")
		c.Must(c.Agent("configure").Err())
		c.Must(c.Agent("bootstrap").Succeeds("installed a certificate"))
		c.Must(lab.Result{Stdout: c.Audit()}.Has(`"keyCheck":"client-certificate"`))

		c.Step("an operator waives the key proof, then denies the node")
		for _, step := range []struct{ command, want string }{
			{"nodes allow " + lab.InstanceID + " --for 1h", "issued"},
			{"nodes allow " + lab.InstanceID + " --for 0", "KEY_PROOF_REQUIRED"},
			{"nodes allow --all", "issued"},
			{"nodes deny " + lab.NodeName, "NODE_DENIED"},
			{"nodes allow --all --for 0", "NODE_DENIED"},
			{"nodes allow " + lab.NodeName + " --for 0", "KEY_PROOF_REQUIRED"},
		} {
			c.Must(c.CLI(strings.Fields(step.command)...).Succeeds("Done"))
			if got := withCredentialsOnly(c, lab.InstanceID); got != step.want {
				t.Errorf("after %q: %s, want %s", step.command, got, step.want)
			}
		}

		c.Step("with the API down the last known state decides, across a restart too")
		c.Await("the Node to be saved", func() error {
			return c.Try("cat", server.StateDir+"/cluster-cache.json").Has(lab.NodeName, "otherReplicas")
		})
		c.APIServer.Kill()
		server.Stop()
		c.StartServer(0)
		refusedUnderEachName()
		c.Must(os.Remove(storeEntry))
		c.Must(c.Agent("bootstrap").Succeeds("installed a certificate"))
		c.Must(c.CLI("ca", "status").Fails("active", "connection refused"))
	})
}
