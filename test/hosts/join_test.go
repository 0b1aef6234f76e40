//go:build e2e

package hosts

import (
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// TestJoin adds hosts to a cluster that has no bootstrap token. All of them have the pin of the cluster CA alone.
func TestJoin(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		c := newCluster(v)
		c.init(c.kubeadmSnippet())
		c.first.Sh(kubectl + "delete secrets --field-selector type=bootstrap.kubernetes.io/token")
		follow(c.first, guide, "cli")
		c.first.Put("/share/join.yaml", strings.Replace(c.Manual("agent.md", "values"), "api.prod.example", c.first.IP, 1))
		// Helm must not wait, since metrics-server has no worker to run on yet.
		c.first.Sh(strings.NewReplacer(" --wait", " --values join.yaml --set join.lifetime=2m,metricsServer.enabled=true", "kubelet-ca ca status", "").Replace(c.Manual("aws.md", "install")))
		c.awaitServers(version)
		c.first.Until("kubelet-ca ca bundle")
		pin := strings.TrimSpace(follow(c.first, "agent.md", "pin"))

		c.Step("a host joins from the shipped user data")
		node := c.launchWithAgent()
		node.Sh(c.joinUserData("join.sh", pin))
		c.renewWithNoServer(node)
		c.awaitJoined(node)
		c.awaitDoctor("kubelets", "join", "bootstrap-tokens")

		c.Step("after a rotation, a host joins from a warm pool")
		c.first.Sh("kubelet-ca ca stage && kubelet-ca ca promote")
		c.awaitJoined(c.joinFromWarmPool(pin))

		c.Step("a host joins after the cluster CA has been retired")
		follow(c.first, "rotation.md", "no-agent")
		c.first.Sh("kubelet-ca nodes reissue " + node.Name + " --within 1s --restart-kubelets")
		c.first.Until("kubelet-ca ca retire")
		awaitWithout(c.first, "kubelet-ca ca bundle --pins", pin)
		last := c.launchWithAgent()
		last.Sh("hostname unbacked.example\n" + c.joinUserData("join.sh", pin))
		c.awaitJoined(last)

		c.Step("a node that has lost its client certificate rejoins once")
		node.Sh("rm /var/lib/kubelet/pki/kubelet-client-* && systemctl stop kubelet")
		c.Must(node.Try(c.Manual("agent.md", "rejoin-node")).Fails("ALREADY_JOINED"))
		c.first.Sh(strings.Replace(c.Manual("agent.md", "rejoin"), "NODE", node.Name, 1))
		follow(node, "agent.md", "rejoin-node")
		node.Until("kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami && systemctl is-active kubelet", "system:node:"+node.Name)
	})
}

func (c *cluster) launchWithAgent() *vpc.Machine {
	node := c.launch(vpc.Worker)
	follow(node, "agent.md", "agent")
	return node
}

// joinUserData fills a shipped script in. The kernel's config cannot be read here, so kubeadm must not check it.
func (c *cluster) joinUserData(name, pin string) string {
	return strings.NewReplacer("CLUSTER_NAME", vpc.ClusterName, "CA_PIN", pin, "kubeadm join ", "kubeadm join --ignore-preflight-errors SystemVerification ").
		Replace(c.Read(c.Repo + "/deploy/user-data/" + name))
}

func (c *cluster) awaitJoined(node *vpc.Machine) {
	c.T.Helper()
	c.first.Until(kubectl + "wait node/" + node.Name + " --for condition=Ready --timeout 0s")
	c.awaitVerified()
	c.wantDoors(node, "join")
	c.first.Sh(`tokens=$(kubeadm token list); [ -z "$tokens" ]`)
	node.Sh("! grep PRIVATE /etc/kubernetes/discovery.conf && ! grep key-data /etc/kubernetes/discovery.conf")
}

// renewWithNoServer needs a client certificate that has just been issued, and ends soon.
func (c *cluster) renewWithNoServer(node *vpc.Machine) {
	c.Step("the kubelet renews its client certificate with the server stopped")
	const current = "readlink /var/lib/kubelet/pki/kubelet-client-current.pem"
	c.first.Sh(kubectl + `patch daemonset kubelet-ca --patch '{"spec": {"template": {"spec": {"nodeSelector": {"nowhere": ""}}}}}'`)
	c.first.Until("! pidof kubelet-ca-server")
	node.Sh(current + " | grep agent")
	awaitWithout(node, current, "agent")
	node.Until("kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami", "system:node:"+node.Name)
	c.first.Sh("! pidof kubelet-ca-server && " + kubectl + `patch daemonset kubelet-ca --patch '{"spec": {"template": {"spec": {"nodeSelector": {"nowhere": null}}}}}'`)
	c.awaitServers(version)
}

// joinFromWarmPool has a host run its user data a day before its group takes it into service.
func (c *cluster) joinFromWarmPool(pin string) *vpc.Machine {
	node := c.launchWithAgent()
	c.AWS.Update(node.InstanceID(), func(in *awssim.Instance) {
		in.Lifecycle, in.LaunchTime = "Warmed:Stopped", time.Now().Add(-24*time.Hour)
		in.Interfaces[0].AttachTime = in.LaunchTime
	})
	node.Sh(c.joinUserData("join-warm-pool.sh", pin))
	node.Until("journalctl --unit kubelet-ca-join", "waiting")
	node.Reboot()
	c.AWS.Update(node.InstanceID(), func(in *awssim.Instance) { in.Lifecycle, in.LaunchTime = "InService", time.Now() })
	return node
}
