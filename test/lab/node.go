//go:build e2e

package lab

import (
	"crypto/x509"
	"errors"
	"os"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
)

// KubeletConfig is the kubelet's config file.
const KubeletConfig = "/var/lib/kubelet/config.yaml"

// No pod ever runs, and the kubelet may change nothing of the machine's.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: ` + NodeIP + `
authentication: {anonymous: {enabled: false}, webhook: {enabled: true}, x509: {clientCAFile: ` + CAFile + `}}
authorization: {mode: Webhook}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {}
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
featureGates: {KubeletInUserNamespace: true}
`

// The unit is what the agent reads. The script stands in for systemd, and starts the kubelet from the same files.
const (
	kubeletUnit = `[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=` + KubeletConfig + `"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`
	systemctl = `#!/bin/sh
set -eu
pid=$(cat /run/kubelet.pid 2>/dev/null) && kill "$pid" 2>/dev/null || [ "$1" != try-restart ] || exit 0
while [ -n "$pid" ] && kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
[ "$1" != stop ] || exit 0
KUBELET_EXTRA_ARGS=
. /var/lib/kubelet/kubeadm-flags.env
[ ! -f /etc/default/kubelet ] || . /etc/default/kubelet
setsid kubelet --kubeconfig=/etc/kubernetes/kubelet.conf --config=` + KubeletConfig + ` $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS \
	</dev/null >>/run/lab/kubelet.log 2>&1 &
echo $! >/run/kubelet.pid
`
)

func (c *Cluster) prepareNode() {
	// The kubelet insists on these values, so it is shown them; and it sees cgroups read-only.
	for setting, value := range map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	} {
		if exists("/proc/sys/" + setting) {
			c.Run("mount", "--bind", c.Write(c.Dir+"/sysctl/"+setting, value+"\n"), "/proc/sys/"+setting)
		}
	}
	for line := range strings.Lines(c.Read("/proc/self/mounts")) {
		if fields := strings.Fields(line); strings.HasPrefix(fields[2], "cgroup") {
			c.Run("mount", "-o", "remount,bind,ro", fields[1])
		}
	}
	c.Write("/etc/systemd/system/kubelet.service", kubeletUnit)
	c.Must(os.Chmod(c.Write(c.Dir+"/bin/systemctl", systemctl), 0o700))
	c.Write("/var/lib/kubelet/kubeadm-flags.env", `KUBELET_KUBEADM_ARGS="--hostname-override=`+NodeName+` --node-ip=`+NodeIP+`"`+"\n")
	c.ConfigureKubelet("")

	// A node turns Ready once a network plugin is configured.
	c.Write("/etc/cni/net.d/lab.conflist", `{"cniVersion":"0.4.0","name":"lab","plugins":[{"type":"loopback"}]}`)
	c.Write("/etc/containerd/config.toml", `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
`)
	c.Start("containerd", Command{Args: []string{"containerd"}})
}

// ConfigureKubelet writes the kubelet's config anew, as kubeadm does, with more lines.
func (c *Cluster) ConfigureKubelet(more string) { c.Write(KubeletConfig, kubeletConfig+more+"\n") }

// RestartKubelet starts or restarts the kubelet, and waits until it listens.
func (c *Cluster) RestartKubelet() {
	c.T.Helper()
	c.Await("containerd", func() error {
		_, err := os.Stat("/run/containerd/containerd.sock")
		return err
	})
	c.Run("systemctl", "restart", "kubelet")
	c.Await("the kubelet to listen", func() error {
		if _, err := probe.Chain(c.Ctx(), KubeletAddress); !errors.Is(err, probe.ErrNoCertificate) {
			return err
		}
		return nil
	})
}

// KubeletPID returns the PID of the running kubelet.
func (c *Cluster) KubeletPID() string {
	c.T.Helper()
	pid := strings.TrimSpace(c.Read("/run/kubelet.pid"))
	if !exists("/proc/" + pid) {
		c.T.Fatal("the kubelet is not running")
	}
	return pid
}

// AwaitReady waits for the Node to be Ready.
func (c *Cluster) AwaitReady() {
	c.T.Helper()
	c.Await("the Node to be Ready", func() error {
		object, err := c.Client.CoreV1().Nodes().Get(c.Ctx(), NodeName, metav1.GetOptions{})
		if err == nil && fleet.FromObject(object).ReadySince.IsZero() {
			return errors.New("it is not")
		}
		return err
	})
}

// AwaitServed waits until the kubelet, dialled by IP, serves a leaf that is wanted, and returns its chain.
func (c *Cluster) AwaitServed(what string, wanted func(*x509.Certificate) bool) []*x509.Certificate {
	c.T.Helper()
	return c.AwaitChain(KubeletAddress, what, wanted)
}

// AwaitChain is AwaitServed for any address.
func (h *Host) AwaitChain(address, what string, wanted func(*x509.Certificate) bool) (chain []*x509.Certificate) {
	h.T.Helper()
	h.Await(address+" to serve "+what, func() (err error) {
		if chain, err = probe.Chain(h.Ctx(), address); err == nil && !wanted(chain[0]) {
			return errors.New("it serves one from " + chain[0].Issuer.String())
		}
		return err
	})
	return chain
}

// ProxyHealthz asks kube-apiserver to call the kubelet.
func (c *Cluster) ProxyHealthz() Result {
	return c.Try("kubectl", "get", "--raw", "/api/v1/nodes/"+NodeName+"/proxy/healthz")
}
