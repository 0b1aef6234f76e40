//go:build e2e

package vpc

import (
	"fmt"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/testpki"
)

// JoinFile is where the shipped user data expects its kubeadm config.
const JoinFile = "/etc/kubernetes/join.yaml"

const (
	token = "labtok.0000000000000000"
	// certificateKey lets a joining control-plane host fetch the cluster's keys.
	certificateKey = "0000000000000000000000000000000000000000000000000000000000000000"
	// The kernel's config cannot be read here. Up to 1.30, kubeadm wants crictl to pull the images, which the hosts have already.
	hostSettings = "nodeRegistration: {ignorePreflightErrors: [SystemVerification, FileExisting-crictl]}\npatches: {directory: /etc/kubeadm-patches}\n"
)

// KubeadmAPI returns the newest version of kubeadm's config that the hosts' kubeadm reads.
func (v *VPC) KubeadmAPI() string {
	if strings.HasPrefix(v.Version, "v1.30.") {
		return "v1beta3"
	}
	return "v1beta4"
}

// Init runs `kubeadm init`. Each snippet is merged into the lab's config, as Merge does it.
func (m *Machine) Init(snippets ...string) {
	m.T.Helper()
	// The kubelet's and kube-proxy's settings keep them from the kernel's settings, and from minding this machine's disk.
	config := fmt.Sprintf(`apiVersion: kubeadm.k8s.io/%[1]s
kind: ClusterConfiguration
kubernetesVersion: %[2]s
controlPlaneEndpoint: %[3]s:6443
networking: {serviceSubnet: %[4]s}
etcd: {local: {imageTag: %[5]s}}
---
apiVersion: kubeadm.k8s.io/%[1]s
kind: InitConfiguration
bootstrapTokens: [{token: %[6]s}]
certificateKey: "%[7]s"
skipPhases: [addon]
%[8]s---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
protectKernelDefaults: true
oomScoreAdj: 0
failSwapOn: false
evictionHard: {imagefs.available: 0%%, nodefs.available: 0%%}
imageGCHighThresholdPercent: 100
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clusterCIDR: %[9]s
conntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s, tcpEstablishedTimeout: 0s}
iptables: {localhostNodePorts: false}
`, m.KubeadmAPI(), m.Version, m.IP, serviceCIDR, etcdTag, token, certificateKey, hostSettings, podsCIDR)
	m.Put("/etc/kubernetes/init.yaml", Merge(config, snippets...))
	m.Sh(`kubeadm init --config /etc/kubernetes/init.yaml --upload-certs
		install -D /etc/kubernetes/admin.conf ~/.kube/config
		# A privileged container could write the kernel's settings.
		kubeadm init phase addon kube-proxy --config /etc/kubernetes/init.yaml --print-manifest |
			sed 's/privileged: true/capabilities: {add: [NET_ADMIN]}/' | kubectl apply --filename -`)
}

// PrepareJoin writes JoinFile, for a worker or a control-plane host as the machine's role has it.
func (m *Machine) PrepareJoin() {
	m.T.Helper()
	config := fmt.Sprintf(`apiVersion: kubeadm.k8s.io/%s
kind: JoinConfiguration
discovery: {bootstrapToken: {apiServerEndpoint: "%s:6443", token: %s, unsafeSkipCAVerification: true}}
%s`, m.KubeadmAPI(), address(0), token, hostSettings)
	if m.Role == ControlPlane {
		config += fmt.Sprintf("controlPlane: {certificateKey: %q}\n", certificateKey)
		m.Sh("mkdir -p ~/.kube && ln -sf /etc/kubernetes/admin.conf ~/.kube/config")
	}
	m.Put(JoinFile, config)
}

// Join runs `kubeadm join`.
func (m *Machine) Join() {
	m.T.Helper()
	m.PrepareJoin()
	m.Sh("kubeadm join --config " + JoinFile)
}

// Merge adds snippets to the documents of a kubeadm config, as an operator would by hand. A snippet's
// document goes into the document of its kind, or into the first if it names none. A list replaces a list.
func Merge(config string, snippets ...string) string {
	documents := parseDocuments(config)
	for _, snippet := range parseDocuments(strings.Join(snippets, "\n---\n")) {
		for i, document := range documents {
			if snippet["kind"] == document["kind"] || (snippet["kind"] == nil && i == 0) {
				mergeInto(document, snippet)
			}
		}
	}
	var merged []string
	for _, document := range documents {
		merged = append(merged, string(testpki.Must(yaml.Marshal(document))))
	}
	return strings.Join(merged, "---\n")
}

// An object is a YAML mapping of any shape.
type object = map[string]any

func parseDocuments(text string) []object {
	var documents []object
	for part := range strings.SplitSeq(text, "\n---\n") {
		var document object
		if err := yaml.UnmarshalStrict([]byte(part), &document); err != nil {
			panic(fmt.Errorf("%w in:\n%s", err, part))
		}
		documents = append(documents, document)
	}
	return documents
}

func mergeInto(into, from object) {
	for key, value := range from {
		inner, wasObject := into[key].(object)
		if more, isObject := value.(object); wasObject && isObject {
			mergeInto(inner, more)
		} else {
			into[key] = value
		}
	}
}
