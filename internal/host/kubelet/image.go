package kubelet

import (
	"cmp"
	"slices"
	"strings"
)

// Image names the tool that writes a node's kubelet set-up.
type Image string

// The images that Read tells apart.
const (
	Kubeadm Image = "kubeadm"
	Nodeadm Image = "nodeadm"
	Kops    Image = "kops"
	Unknown Image = "unknown"
)

const (
	kubeadmConfig     = "/var/lib/kubelet/config.yaml"
	kubeadmFlagsFile  = "/var/lib/kubelet/kubeadm-flags.env"
	kubeadmKubeconfig = "/etc/kubernetes/kubelet.conf"
	// kubeadm leaves this variable to the operator. Its deb and rpm packages
	// each read it from one of these files.
	extraArgsVariable = "KUBELET_EXTRA_ARGS"
	defaultFile       = "/etc/default/kubelet"
	sysconfigFile     = "/etc/sysconfig/kubelet"

	nodeadmConfig    = "/etc/kubernetes/kubelet/config.json"
	nodeadmConfigDir = nodeadmConfig + ".d"
	nodeadmFlagsFile = "/etc/eks/kubelet/environment"

	kopsConfig = "/var/lib/kubelet/kubelet.conf"

	// nodeadm and kOps agree on this one.
	varLibKubeconfig = "/var/lib/kubelet/kubeconfig"
	clusterCAFile    = "/etc/kubernetes/pki/ca.crt"
	manifestDir      = "/etc/kubernetes/manifests"
)

// detectImage trusts the unit over other traces, since an image may carry a
// tool that it does not use.
func detectImage(host files, s service) Image {
	switch {
	case s.reads(nodeadmFlagsFile):
		return Nodeadm
	case s.reads(kubeadmFlagsFile):
		return Kubeadm
	case s.reads(sysconfigFile) && strings.Contains(s.execStart.value, "$DAEMON_ARGS"):
		return Kops
	}
	anyOf := func(names ...string) bool { return slices.ContainsFunc(names, host.root.Exists) }
	switch {
	case anyOf(nodeadmFlagsFile, nodeadmConfig):
		return Nodeadm
	case anyOf(kubeadmFlagsFile, kubeadmConfig):
		return Kubeadm
	case anyOf(kopsConfig, "/opt/kops", "/lib/systemd/system/kops-configuration.service") || hasKopsFlags(host):
		return Kops
	case anyOf("/usr/bin/nodeadm", "/etc/systemd/system/nodeadm-config.service"):
		return Nodeadm
	case anyOf("/usr/bin/kubeadm", "/usr/local/bin/kubeadm", "/opt/bin/kubeadm"):
		return Kubeadm
	}
	return Unknown
}

func hasKopsFlags(host files) bool {
	data, err := host.read(sysconfigFile)
	return err == nil && strings.Contains("\n"+string(data), "\nDAEMON_ARGS=")
}

// usualService stands in for a unit that is not there, as in a partial copy of
// a host. It reads the image's well-known files.
func (i Image) usualService(host files) service {
	s := service{assumed: true}
	var args string
	switch i {
	case Kubeadm:
		s.envFiles = []envFile{{kubeadmFlagsFile, true}, {sysconfigFile, true}, {defaultFile, true}}
		args = "--config=" + kubeadmConfig + " --kubeconfig=" + kubeadmKubeconfig + " $KUBELET_KUBEADM_ARGS $" + extraArgsVariable
	case Nodeadm:
		s.envFiles = []envFile{{nodeadmFlagsFile, true}}
		args = "--config=" + nodeadmConfig + " --kubeconfig=" + varLibKubeconfig + " $NODEADM_KUBELET_ARGS"
		if !host.root.Exists(nodeadmFlagsFile) && host.root.Exists(nodeadmConfigDir) {
			args += " --config-dir=" + nodeadmConfigDir
		}
	case Kops:
		s.envFiles = []envFile{{sysconfigFile, false}}
		args = "$DAEMON_ARGS"
	case Unknown:
		s.envFiles = []envFile{{sysconfigFile, true}, {defaultFile, true}}
		args = "$" + extraArgsVariable
	}
	s.execStart = sourced[string]{"kubelet " + args, "the usual " + string(i) + " command line"}
	return s
}

// assumeDefaults returns the config that the image writes unless told otherwise,
// and completes setup with the paths that it would pass as flags.
func (i Image) assumeDefaults(setup *Setup) settings {
	var s settings
	var config, kubeconfig string
	origin := "the config that " + string(i) + " writes"
	switch i {
	case Kubeadm:
		config, kubeconfig = kubeadmConfig, kubeadmKubeconfig
		s.clientCAFile.value, s.staticPodPath.value = clusterCAFile, manifestDir
	case Nodeadm:
		config, kubeconfig = nodeadmConfig, varLibKubeconfig
		s.clientCAFile.value, s.bootstrap.value = clusterCAFile, true
	case Kops:
		config, kubeconfig = kopsConfig, varLibKubeconfig
		s.clientCAFile.value, s.staticPodPath.value = "/srv/kubernetes/ca.crt", manifestDir
		s.certFile = sourced[string]{"/srv/kubernetes/kubelet-server.crt", origin}
		s.keyFile = sourced[string]{"/srv/kubernetes/kubelet-server.key", origin}
	case Unknown:
	}
	setup.ConfigFile = cmp.Or(setup.ConfigFile, config)
	setup.Kubeconfig = cmp.Or(setup.Kubeconfig, kubeconfig)
	return s
}
