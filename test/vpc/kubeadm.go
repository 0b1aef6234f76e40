//go:build e2e

package vpc

import (
	"fmt"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// JoinFile is where the shipped user data expects its kubeadm config.
const JoinFile = "/etc/kubernetes/join.yaml"

const (
	token = "labtok.0000000000000000"
	// certificateKey lets a joining control-plane host fetch the cluster's keys.
	certificateKey = "0000000000000000000000000000000000000000000000000000000000000000"
	// The kernel's config cannot be read here.
	hostSettings = "nodeRegistration: {ignorePreflightErrors: [SystemVerification]}\npatches: {directory: /etc/kubeadm-patches}\n"
)

// kubeProxy stands in for kubeadm's own, which is privileged and so could write the kernel's settings.
const kubeProxy = `apiVersion: v1
kind: ServiceAccount
metadata: {namespace: kube-system, name: kube-proxy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kube-proxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: ServiceAccount, namespace: kube-system, name: kube-proxy}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {namespace: kube-system, name: kube-proxy}
spec:
  selector: {matchLabels: {app: kube-proxy}}
  template:
    metadata: {labels: {app: kube-proxy}}
    spec:
      serviceAccountName: kube-proxy
      hostNetwork: true
      tolerations: [{operator: Exists}]
      containers:
        - name: kube-proxy
          image: registry.k8s.io/kube-proxy:%s
          env: [{name: KUBERNETES_SERVICE_HOST, value: %s}, {name: KUBERNETES_SERVICE_PORT, value: "6443"}]
          command: [kube-proxy, --cluster-cidr=%s, --iptables-localhost-nodeports=false, --oom-score-adj=0,
            --conntrack-max-per-core=0, --conntrack-tcp-timeout-established=0, --conntrack-tcp-timeout-close-wait=0]
          securityContext: {capabilities: {add: [NET_ADMIN]}}
          volumeMounts: [{name: lock, mountPath: /run/xtables.lock}]
      volumes: [{name: lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}]
`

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
	// The kubelet's settings keep it from the kernel's settings, and from minding how full its disk is.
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
`, m.KubeadmAPI(), m.Version, m.IP, serviceCIDR, m.etcdTag, token, certificateKey, hostSettings)
	if m.kubernetes == Newest {
		config += "failCgroupV1: false\n"
	}
	// With an election, each restart of kube-apiserver would also cost a restart of these, and a wait for their Leases.
	m.addControllerFlag("--leader-elect=false")
	m.Put("/etc/kubernetes/init.yaml", Merge(config, snippets...))
	m.Put("/tmp/kube-proxy.yaml", fmt.Sprintf(kubeProxy, m.Version, m.IP, podsCIDR))
	m.Sh(`kubeadm init --config /etc/kubernetes/init.yaml --upload-certs
		install -D /etc/kubernetes/admin.conf ~/.kube/config
		kubectl create --filename /tmp/kube-proxy.yaml`)
}

// addControllerFlag has kubeadm give a flag to this host's kube-controller-manager and kube-scheduler.
func (m *Machine) addControllerFlag(flag string) {
	add := func(flag string) string {
		return "- {op: add, path: /spec/containers/0/command/-, value: " + flag + "}\n"
	}
	m.Put("/etc/kubeadm-patches/kube-scheduler+json.yaml", add(flag))
	patch := add(flag)
	if m.PatientWithNodes {
		patch += add("--node-monitor-grace-period=10m")
	}
	m.Put("/etc/kubeadm-patches/kube-controller-manager+json.yaml", patch)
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
		m.addControllerFlag("--leader-elect-resource-namespace=absent") // so they stand by for ever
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
