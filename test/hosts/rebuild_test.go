//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// TestRebuild makes a cluster without Helm, resets its only control-plane host, and makes another cluster there with the chart.
// That cluster's CA cannot cross-sign. It is rotated, and then a control-plane host joins.
func TestRebuild(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		c := newCluster(v)
		follow(c.first, guide, "cli")
		follow(c.first, "agent.md", "agent")
		c.first.Sh(userDataBeforeInit(c.first, c.Repo) + "systemctl disable kubelet-ca-seed-bundle")
		c.startFromUnit()
		c.startUninitialised()
		c.runAgentImage()
		// A server that kept this keyset would be ready in the next cluster, with a CA that nothing there trusts.
		c.first.Sh("kubelet-ca ca stage && kubelet-ca ca promote")
		oldKeyset := c.first.Sh("cat /var/lib/kubelet-ca/keyset-cache.json")

		c.Step("kubeadm reset, kubeadm init and helm install, on the same host")
		c.first.Sh("kubeadm reset --force; sed -i 's/--cloud-provider=external//' /etc/default/kubelet; rm " + bundleFile)
		useClusterAPIsCA(c.first)
		since := strings.TrimSpace(c.first.Sh("date +%s"))
		c.init(c.bundleSnippets()...)
		// The server that the agent would ask is one that this kubelet has yet to start.
		journal := c.first.Until("journalctl --unit kubelet-ca-bootstrap --since @"+since, "too early", "may be what starts the server")
		if strings.Contains(journal, "Failed") {
			c.T.Errorf("the bootstrap unit failed:\n%s", journal)
		}
		follow(c.first, "aws.md", "install")
		c.awaitServers(version)
		if aside := c.first.Sh("cat /var/lib/kubelet-ca/old-cluster-*/keyset-cache.json"); aside != oldKeyset {
			c.T.Error("the old cluster's keyset was not kept as it was")
		}

		c.Step("rotate a CA of path length 0, and unmount its key")
		c.first.Until("kubelet-ca-agent status")
		c.Must(c.first.Try("kubelet-ca ca stage").Succeeds("Not cross-signed"))
		c.Must(c.first.Try("kubelet-ca ca promote").Fails("kube-apiserver", "restart it"))
		c.readBundleOnNewHost(c.first)
		c.first.Until("kubelet-ca nodes reissue --all --restart-kubelets --dry-run", "Agents: 1.")
		c.rotate("rotation.md", "reissue", "--agents-ready")
		c.first.Sh("kubectl taint nodes " + c.first.Name + " node-role.kubernetes.io/control-plane-")
		c.first.Sh(strings.Replace(c.Manual("migrate.md", "metrics-server"), " --wait", " --wait --set hostPaths.caKey=", 1))

		c.Step("a second control-plane host joins with the agent, and its kube-apiserver needs no restart")
		second := c.launch(vpc.ControlPlane)
		follow(second, "agent.md", "agent")
		second.PrepareJoin()
		second.Sh(strings.Replace(userData(second, c.Repo), "clusterName:", c.pins()+"clusterName:", 1))
		c.awaitServers(version, version)
		second.Until(`pid=$(pidof kubelet-ca-server) && test -e /proc/$pid/root` + clusterCA + ` -a ! -e /proc/$pid/root/etc/kubernetes/pki/ca.key`)
		second.Until("kubelet-ca-agent status")
		wantQuietBoot(second)
		c.awaitVerified()
		// The first host's started before the retirement.
		if said := c.first.Sh("kubelet-ca doctor"); !strings.Contains(said, "kube-apiserver-"+c.first.Name) || strings.Contains(said, "kube-apiserver-"+second.Name) {
			c.T.Errorf("doctor should warn of the first host's kube-apiserver alone:\n%s", said)
		}
	})
}

// startFromUnit has the server's systemd unit serve the first kubelet, and then hand its keyset over.
func (c *cluster) startFromUnit() {
	c.Step("the server's unit serves the first node, whose kubelet has an external cloud provider")
	follow(c.first, "platforms.md", "unit")
	c.first.Sh("sed -i 's/--rotate-server-certificates=true/& --cloud-provider=external/' /etc/default/kubelet")
	c.init(c.kubeadmSnippet())
	c.first.Until("kubelet-ca-agent status")
	c.awaitServers(version)
	c.wantDoors(c.first, "issue")
	follow(c.first, "platforms.md", "unit-to-chart")
}

// startUninitialised runs the plain manifest on a Node that has no address yet, and then plays the cloud provider.
func (c *cluster) startUninitialised() {
	c.Step("the plain manifest runs before the cloud provider has initialised the Node")
	if addresses := c.first.Sh("kubectl get nodes --output 'jsonpath={.items[*].status.addresses}'"); strings.Contains(addresses, "IP") {
		c.T.Fatalf("the Node has an address already: %s", addresses)
	}
	follow(c.first, "platforms.md", "manifest")
	c.first.Sh(kubectl + "rollout status daemonset/kubelet-ca --request-timeout=0")
	c.awaitServers(version)

	c.first.Sh(`kubectl patch node ` + c.first.Name + ` --subresource status --patch '{"status": {"addresses": [{"type": "InternalIP", "address": "` + c.first.IP + `"}]}}'
		kubectl taint node ` + c.first.Name + ` node.cloudprovider.kubernetes.io/uninitialized-`)
	c.first.Until("kubelet-ca ca status --kubeconfig /etc/kubernetes/admin.conf", c.first.IP+":8447")
	c.awaitVerdict("ok")

	c.Step("the manifest with metrics-server")
	c.first.Sh("kubectl taint nodes " + c.first.Name + " node-role.kubernetes.io/control-plane-")
	c.first.Sh(strings.Replace(c.Manual("platforms.md", "manifest"), "_server.yaml", "_with-metrics-server.yaml", 1))
	c.awaitTop()
}

const agentPod = `apiVersion: v1
kind: Pod
metadata: {name: agent}
spec:
  hostNetwork: true
  restartPolicy: Never
  tolerations: [{operator: Exists}]
  volumes: [{name: host, hostPath: {path: /}}]
  containers:
    - name: agent
      image: registry.example.com/kubelet-ca-agent:` + version + `
      args: [bootstrap, --root=/host, --config=/host/etc/kubelet-ca/agent.yaml, --restart-command=]
      volumeMounts: [{name: host, mountPath: /host}]
      securityContext: {readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
`

func (c *cluster) runAgentImage() {
	c.Step("the agent's image replaces a broken certificate")
	c.first.Sh(`systemctl stop kubelet-ca-agent
		ctr --namespace k8s.io images import dist/kubelet-ca-agent_*.oci.tar
		truncate --size 0 /var/lib/kubelet/pki/kubelet-server-current.pem`)
	c.first.Put("/tmp/pod.yaml", agentPod)
	c.first.Sh(kubectl + "create --filename /tmp/pod.yaml")
	c.first.Until(kubectl+"logs agent", "installed a certificate")
	c.first.Sh("systemctl restart kubelet && systemctl start kubelet-ca-agent")
	c.first.Until("kubelet-ca-agent status")
}
