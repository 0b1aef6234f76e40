//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

const lostNodesPod = `{apiVersion: v1, kind: Secret, metadata: {name: prize, namespace: kube-system}}
---
apiVersion: v1
kind: Pod
metadata: {name: held, namespace: kube-system, finalizers: [example.com/never]}
spec: {nodeName: rack1, containers: [{name: a, image: a, envFrom: [{secretRef: {name: prize}}]}]}`

// TestExpel has the cases that need no kubelet: a thief's finalizers, a grant in RBAC, and a caller with only the socket.
func TestExpel(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		c := h.NewCluster()
		c.StartControlPlane()
		c.InstallChartWithoutAWS(`machines: {ranges: [{nodeNames: ["*"], cidrs: [192.0.2.0/24]}]}`)
		servers := c.StartServers(2)
		register(c, "rack1", "", "192.0.2.101")
		register(c, "rack2", "", "192.0.2.102")
		chain, _ := c.AwaitCSR(c.FileCSR(c.AsNode("rack1"), testpki.Key(), "rack1", "192.0.2.101").Name)
		c.Apply(lostNodesPod)
		stolen := c.Write(c.Dir+"/stolen.conf", c.Kubeconfig("system:node:rack1", "system:nodes"))
		thief := func(args ...string) lab.Result {
			return c.Try(append([]string{"kubectl", "--kubeconfig", stolen, "--namespace", "kube-system"}, args...)...)
		}
		c.Await("the thief to read its Secret", func() error { return thief("get", "secret", "prize").Err() })
		c.Must(thief("patch", "node", "rack1", "--patch", `{"metadata": {"finalizers": ["example.com/thief"]}}`).Err())

		c.Step("nothing changes by mistake")
		c.Must(c.CLI("nodes", "expel", "192.0.2.101", "--yes").Fails("no Node, Pod or valid certificate"))
		c.Must(c.CLI("nodes", "expel", "rack1", "--dry-run").Succeeds("kube-system/prize", "serving "+chain[0].SerialNumber.Text(16)))
		c.Must(c.CLI("nodes", "expel", "rack1").Fails("nothing was changed"))
		c.Must(thief("label", "node", "rack1", "still=here").Err())

		c.Step("it is not done while RBAC gives the node a Secret")
		c.Run("kubectl", "--namespace", "default", "create", "role", "lax", "--verb", "get", "--resource", "secrets", "--resource-name", "one")
		c.Run("kubectl", "--namespace", "default", "create", "rolebinding", "lax", "--role", "lax", "--group", "system:nodes")
		c.Must(c.CLI("nodes", "expel", "rack1", "--yes").Fails("Not finished: Check", "RBAC lets it read Secrets in default"))
		c.Run("kubectl", "--namespace", "default", "delete", "rolebinding", "lax")
		done := c.CLI("nodes", "expel", "rack1", "--yes", "--reason", "stolen")
		c.Must(done.Succeeds("Done: Check", "kube-system/prize", "RBAC let it read Secrets in default", "the end of its watches cannot be seen"))
		c.Must(thief("get", "secret", "prize").Fails("Forbidden"))

		c.Step("no Pod can be bound to it, though others can to other nodes")
		create := func(manifest string) lab.Result {
			return c.Try("kubectl", "--namespace", "kube-system", "create", "--filename", c.Write(c.Dir+"/object.yaml", manifest))
		}
		const pod = "{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %q, containers: [{name: a, image: a}]}}"
		const binding = "{apiVersion: v1, kind: Binding, metadata: {name: waiting}, target: {kind: Node, name: %s}}"
		c.Must(create(fmt.Sprintf(pod, "pinned", "rack1")).Fails("has expelled"))
		c.Must(create(fmt.Sprintf(pod, "pinned", "rack2")).Err())
		c.Must(create(fmt.Sprintf(pod, "waiting", "")).Err())
		c.Must(create(fmt.Sprintf(binding, "rack1")).Fails("has expelled"))
		c.Must(create(fmt.Sprintf(binding, "rack2")).Err())

		c.Step("the ban shows")
		c.Must(c.CLI("nodes", "expel", "rack1", "--dry-run", "--output", "json").Succeeds(`"name": "kube-system/prize"`, `"reason": "stolen"`))
		c.Must(c.CLI("nodes", "list").Has("Expelled: rack1"))
		c.Must(c.CLI("nodes", "describe", "rack1").Has("It is expelled"))
		c.Must(c.CLI("disable", "--dry-run").Has("stay expelled"))
		c.Must(c.CLI("audit", "list", "--node", "rack1", "--output", "json").Succeeds("kube-system/prize"))
		viewer := c.Write(c.Dir+"/viewer.conf", c.Kubeconfig("viewer"))
		c.Run("kubectl", "create", "clusterrolebinding", "viewer", "--clusterrole", "kubelet-ca-viewer", "--user", "viewer")
		c.Must(c.CLI("--kubeconfig", viewer, "doctor").Has("PASS     bans             expelled: rack1"))

		c.Step("and is lifted whole, or not at all")
		c.Must(c.CLI("--socket", "/run/kubelet-ca/admin.sock", "nodes", "allow", "rack1").Fails("rack1 was expelled", "--kubeconfig"))
		c.Must(c.CLI("nodes", "allow", "rack1", "rack2").Fails("by itself"))
		c.Must(c.CLI("nodes", "allow", "rack1", "--dry-run").Succeeds("would lift the ban"))
		node := c.Write(c.Dir+"/node.yaml", "{apiVersion: v1, kind: Node, metadata: {name: rack1}}")
		c.Must(thief("create", "--filename", node).Fails("has expelled the node rack1"))
		c.Must(c.CLI("nodes", "allow", "rack1").Succeeds("with the usual key proof"))
		c.Await("the node to register", func() error { return thief("create", "--filename", node).Err() })

		c.Step("with no server it does Kubernetes' part, and kubectl can undo that")
		for _, server := range servers {
			server.Stop()
		}
		c.Must(c.CLI("nodes", "expel", "rack1", "--yes").Fails("Done: Delete its Node", "Not finished: Check"))
		c.Must(thief("create", "--filename", node).Fails("has expelled"))
		c.Must(expect.Contains(c.Manual("install-kubeadm.md", "lift-bans"), ban.LiftAll))
		c.Shell(ban.LiftAll)
		c.Await("the node to register", func() error { return thief("create", "--filename", node).Err() })
	})
}
