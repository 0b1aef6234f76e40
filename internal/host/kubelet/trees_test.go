package kubelet

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/host/hostfs"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// A tree maps host paths to content, to "-> target" for a link, or to absent.
type tree map[string]string

const (
	absent     = "(absent)"
	header     = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	etcUnit    = "/etc/systemd/system/kubelet.service"
	etcDropIns = etcUnit + ".d/"
	libUnit    = "/usr/lib/systemd/system/kubelet.service"
	libDropIn  = libUnit + ".d/10-kubeadm.conf"
	ownConfig  = "/opt/k8s/config.yaml"
)

func (tr tree) with(changes tree) tree {
	merged := maps.Clone(tr)
	maps.Copy(merged, changes)
	return merged
}

func (tr tree) write(t *testing.T) hostfs.Root {
	t.Helper()
	dir := t.TempDir()
	for name, content := range tr {
		name = filepath.Join(dir, name)
		if target, ok := strings.CutPrefix(content, "-> "); ok {
			check(t, os.MkdirAll(filepath.Dir(name), 0o755))
			check(t, os.Symlink(target, name))
		} else if content != absent {
			testpki.Write(t, name, content)
		}
	}
	return hostfs.Root(dir)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("error = %v, want it to mention %q", err, part)
		}
	}
}

// kubeadmImage is a node before kubeadm join.
func kubeadmImage() tree {
	return tree{
		"/lib":  "-> usr/lib",
		libUnit: "[Unit]\nWants=network-online.target\n\n[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\n",
		libDropIn: `# For kubeadm.
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`,
		defaultFile: "KUBELET_EXTRA_ARGS=\n",
	}
}

// kubeadmFiles is what kubeadm join and kubeadm upgrade write.
func kubeadmFiles() tree {
	return tree{
		kubeadmFlagsFile: `KUBELET_KUBEADM_ARGS="--cloud-provider=external --hostname-override=IP-10-0-1-5.ec2.internal --node-ip=10.0.1.5"` + "\n",
		kubeadmConfig: header + `authentication:
  anonymous:
    enabled: false
  x509:
    clientCAFile: /etc/kubernetes/pki/ca.crt
clusterDNS:
- 10.96.0.10
rotateCertificates: true
staticPodPath: /etc/kubernetes/manifests
`,
	}
}

func kubeadmNode() tree { return kubeadmImage().with(kubeadmFiles()) }

func nodeadmNode() tree {
	return tree{
		etcUnit: "[Service]\nSlice=runtime.slice\nEnvironmentFile=/etc/eks/kubelet/environment\n" +
			"ExecStartPre=/sbin/iptables -P FORWARD ACCEPT -w 5\nExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS\n",
		nodeadmFlagsFile: "KUBELET_CONFIG_DROPIN_DIR_ALPHA=on\nNODEADM_KUBELET_ARGS=--node-ip=2001:db8::5 --hostname-override=i-0123456789abcdef0 " +
			"--config=/etc/kubernetes/kubelet/config.json --config-dir=/etc/kubernetes/kubelet/config.json.d --kubeconfig=/var/lib/kubelet/kubeconfig",
		nodeadmConfig: `{
    "address": "0.0.0.0",
    "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}},
    "featureGates": {"RotateKubeletServerCertificate": true},
    "serverTLSBootstrap": true,
    "kind": "KubeletConfiguration",
    "apiVersion": "kubelet.config.k8s.io/v1beta1"
}`,
		nodeadmConfigDir + "/40-nodeadm.conf": header + "maxPods: 58\n",
	}
}

func kopsNode() tree {
	return tree{
		"/lib/systemd/system/kubelet.service":    "[Service]\nEnvironmentFile=/etc/sysconfig/kubelet\nExecStart=/usr/local/bin/kubelet \"$DAEMON_ARGS\"\n",
		manifestDir + "/kube-apiserver.manifest": "",
		sysconfigFile: `DAEMON_ARGS="--hostname-override=i-0123456789abcdef0 --kubeconfig=/var/lib/kubelet/kubeconfig --node-ip=:: --config=/var/lib/kubelet/kubelet.conf"` +
			"\nHOME=\"/root\"\n",
		kopsConfig: header + `authentication:
  x509:
    clientCAFile: /srv/kubernetes/ca.crt
staticPodPath: /etc/kubernetes/manifests
tlsCertFile: /srv/kubernetes/kubelet-server.crt
tlsPrivateKeyFile: /srv/kubernetes/kubelet-server.key
`,
	}
}

// ownNode is set up by hand.
func ownNode(flags, config string) tree {
	return tree{
		etcUnit:   "[Service]\nExecStart=/usr/bin/kubelet --config=" + ownConfig + " " + flags + "\n",
		ownConfig: header + config,
	}
}
