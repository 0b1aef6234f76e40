//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/released"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	installReleasedAgent = "dpkg --install released/dist/kubelet-ca-agent_*.deb"
	runningAgent         = "/proc/$(systemctl show --property MainPID --value kubelet-ca-agent)/exe --version"
	// These are the release's own programs, whatever package is installed.
	releasedAgent = "released/dist/kubelet-ca-agent_*_linux_$(dpkg --print-architecture)"
	releasedCLI   = "released/dist/kubelet-ca_*_linux_$(dpkg --print-architecture)"
)

// TestUpgrade starts from the latest release, as its own manual set it up. It upgrades, rolls back, and upgrades again.
// Throughout, each kubelet keeps the certificate that the release gave it.
func TestUpgrade(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		c, second, worker := installRelease(v)
		wantCertificatesKept := c.noteCertificates()

		c.Step("upgrade one server of two, and the packages on its host")
		const strategy = kubectl + `patch daemonset kubelet-ca --patch '{"spec": {"updateStrategy": {"type": "STRATEGY"}}}'`
		c.first.Sh(strings.Replace(strategy, "STRATEGY", "OnDelete", 1))
		follow(c.first, guide, "cli")
		// Helm would wait for the servers that the test is holding back.
		c.first.Sh(strings.Replace(c.Manual("operations.md", "upgrade"), " --wait", "", 1))
		c.first.Sh(kubectl + "delete pods --selector app.kubernetes.io/name=kubelet-ca --field-selector spec.nodeName=" + c.first.Name)
		c.awaitServers(version, releasedVersion)
		upgradeAgent(c.first)
		c.workSideBySide(second, worker)
		wantCertificatesKept()

		c.Step("the rolling upgrade finishes")
		c.first.Sh(strings.Replace(strategy, "STRATEGY", "RollingUpdate", 1))
		c.awaitServers(version, version)
		c.awaitJoinRecords()
		upgradeAgent(worker)
		// The second host still has the release's agent.
		for _, node := range c.nodes {
			node.Sh(askAgain("kubelet-ca-agent", second))
		}
		wantCertificatesKept()
		c.first.Sh("kubelet-ca ca stage && kubelet-ca nodes deny another-node")
		keyset := c.first.Sh("kubelet-ca ca bundle")

		c.Step("roll back, to servers and an agent that must read what the new ones wrote")
		follow(c.first, "operations.md", "rollback")
		c.awaitServers(releasedVersion, releasedVersion)
		c.first.Until(releasedCLI+" ca status && "+releasedCLI+" ca bundle", "another-node", keyset)
		worker.Sh(installReleasedAgent)
		worker.Until("kubelet-ca-agent --version && kubelet-ca-agent status && cat /var/lib/kubelet-ca-agent/ca.crt", releasedVersion, keyset)
		worker.Sh(askAgain("kubelet-ca-agent", c.first))
		wantCertificatesKept()

		c.Step("upgrade again")
		follow(c.first, "operations.md", "upgrade")
		c.awaitServers(version, version)
		wantCertificatesKept()

		c.Step("a kubelet from before the upgrade gets its next certificate")
		follow(worker, "rotation.md", "no-agent")
		c.awaitDoctor("kubeadm-upgrade", "ca-issuers")
		c.awaitVerified()
	})
}

// noteCertificates returns a check that every kubelet still serves the certificate that it serves now, and that this verifies.
func (c *cluster) noteCertificates() (wantKept func()) {
	serials := map[*vpc.Machine]string{}
	for _, node := range c.nodes {
		node.Until("kubelet-ca-agent status")
		serials[node] = servedSerial(node)
	}
	return func() {
		c.T.Helper()
		c.awaitVerdict("ok")
		for node, before := range serials {
			if after := servedSerial(node); after != before {
				c.T.Errorf("%s served %s before the upgrade, and serves %s now", node.Name, before, after)
			}
		}
	}
}

// awaitJoinRecords waits until the leader has recorded the instances that were Nodes before the upgrade.
func (c *cluster) awaitJoinRecords() {
	c.T.Helper()
	for _, node := range c.nodes {
		c.first.Until(kubectl + "get lease kubelet-ca-join-" + node.InstanceID())
	}
}

// shareRelease gives the hosts the latest release's files, in released/dist.
func shareRelease(v *vpc.VPC) {
	v.Run("mkdir", v.Share+"/released")
	v.Run("cp", "--recursive", released.Tree(v.T)+"/dist", v.Share+"/released")
}

// installRelease makes a cluster of two control-plane hosts and a worker. Each has the release's agent from its first boot.
func installRelease(v *vpc.VPC) (c *cluster, second, worker *vpc.Machine) {
	v.Step("a cluster that runs release %s", released.Latest(v.T).Commit)
	tree := released.Tree(v.T)
	withReleased := func(page, block string) string {
		return strings.ReplaceAll(v.Manual(page, block), "dist/", "released/dist/")
	}
	shareRelease(v)
	c = newCluster(v)
	second, worker = c.launch(vpc.ControlPlane), c.launch(vpc.Worker)
	for _, node := range c.nodes {
		node.Sh(installReleasedAgent)
		if node.Role == vpc.ControlPlane {
			node.Sh(withReleased(guide, "import"))
		}
	}
	c.first.Sh("dpkg --install released/dist/kubelet-ca_*.deb\n" + userDataBeforeInit(c.first, tree))
	c.init(v.Read(tree + "/deploy/kubeadm.yaml"))
	c.first.Sh(withReleased("aws.md", "install"))
	// metrics-server has no node to run on until the worker joins.
	runUserData(worker, tree)
	c.first.Sh(withReleased("migrate.md", "metrics-server"))
	runUserData(second, tree)
	c.awaitServers(releasedVersion, releasedVersion)
	c.awaitVerdict("ok")
	return c, second, worker
}

// upgradeAgent checks that the new package restarts the agent, and leaves the kubelet alone.
func upgradeAgent(m *vpc.Machine) {
	m.T.Helper()
	wantNoRestart := noteProcess(m, "kubelet")
	follow(m, "agent.md", "agent")
	m.Until(runningAgent+" && kubelet-ca-agent status", version)
	wantNoRestart()
}

// workSideBySide has the first host's new server and the second's old one share a promotion, and serve both agents.
func (c *cluster) workSideBySide(second, worker *vpc.Machine) {
	c.Step("old and new servers work side by side")
	c.first.Sh(releasedCLI + " ca stage --address " + c.first.IP + ":8447")
	c.first.Sh("kubelet-ca ca promote --address " + second.IP + ":8447")
	c.awaitServers(version, releasedVersion)
	for _, server := range []*vpc.Machine{c.first, second} {
		worker.Sh(askAgain(releasedAgent, server))
		c.first.Sh(askAgain("kubelet-ca-agent", server))
	}
	// Each agent reports to the first host, and the old server must read those reports from its Lease.
	c.first.Until("kubelet-ca nodes reissue --all --restart-kubelets --dry-run --address "+second.IP+":8447", "Agents: 3.")
}
