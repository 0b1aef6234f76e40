//go:build e2e

package hosts

import (
	"runtime"
	"strconv"
	"strings"

	"github.com/kubeletca/kubelet-ca/test/lab"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	guide = "install-kubeadm.md"
	// version is what `make hosts` builds, and releasedVersion what a release is built as.
	version, releasedVersion = "0.1.1", "0.1.0"

	clusterCA  = "/etc/kubernetes/pki/ca.crt"
	bundleFile = "/var/lib/kubelet-ca/bundle/ca.crt"
	kubectl    = "kubectl --request-timeout=20s --namespace kube-system "
)

// A cluster is a VPC whose operator follows the manual.
type cluster struct {
	*vpc.VPC
	// first is the first control-plane host, where the operator works.
	first *vpc.Machine
	nodes []*vpc.Machine
	// registry is where the hosts pull the images from. If it is empty, they import them.
	registry string
}

func newCluster(v *vpc.VPC) *cluster { return newClusterOn(v, v.Launch(vpc.ControlPlane)) }

func newClusterOn(v *vpc.VPC, first *vpc.Machine) *cluster {
	v.Run("cp", "--recursive", v.Repo+"/bin/dist", v.Repo+"/deploy", v.Share)
	c := &cluster{VPC: v}
	c.first = c.add(first)
	return c
}

// newClusterWithRegistry pushes a release. Its hosts get no image of ours in any other way.
func newClusterWithRegistry(v *vpc.VPC, first *vpc.Machine) *cluster {
	c := &cluster{VPC: v, registry: vpc.Registry + "/team"}
	push := []string{"make", "-C", v.Repo, "push", "VERSION=v" + version, "PLATFORMS=linux/" + runtime.GOARCH, "REGISTRY=" + c.registry, "DIST=" + v.Share + "/dist"}
	v.Must(v.Exec(lab.Command{Args: push, Env: []string{"SSL_CERT_FILE=" + v.StartRegistry(), "MAKEFLAGS="}}).Err())
	v.Shell("rm " + v.Share + "/dist/*.oci.tar")
	c.first = c.add(first)
	return c
}

func (c *cluster) launch(role vpc.Role) *vpc.Machine { return c.add(c.Launch(role)) }

// add takes in a host that has booted, and gives it the images.
func (c *cluster) add(m *vpc.Machine) *vpc.Machine {
	c.nodes = append(c.nodes, m)
	if c.registry == "" {
		follow(m, guide, "import")
	}
	return m
}

// init runs `kubeadm init` on the first host.
func (c *cluster) init(snippets ...string) {
	c.first.Init(snippets...)
	c.first.Sh(kubectl + "create --filename - <<<'" + shellPods + "'")
}

// follow runs a block of the manual on a host. It logs what kubelet-ca printed, which is where the manual's examples come from.
func follow(m *vpc.Machine, page, block string) string {
	m.T.Helper()
	commands := m.Manual(page, block)
	output := m.Sh(commands)
	if strings.HasPrefix(commands, "kubelet-ca") || strings.Contains(commands, "\nkubelet-ca") {
		m.T.Logf("%s, %s:\n%s", page, block, output)
	}
	return output
}

// kubeadmSnippet returns the shipped snippet that the cluster's kubeadm can read.
func (c *cluster) kubeadmSnippet() string {
	if c.KubeadmAPI() == "v1beta3" {
		return c.Read(c.Repo + "/deploy/kubeadm-v1beta3.yaml")
	}
	return c.Read(c.Repo + "/deploy/kubeadm.yaml")
}

// bundleSnippets are kubeadmSnippet with kube-apiserver pointed at the bundle, as rotation.md has it.
func (c *cluster) bundleSnippets() []string {
	return []string{strings.ReplaceAll(c.kubeadmSnippet(), clusterCA, bundleFile), c.Manual("rotation.md", "bundle-volumes")}
}

// editKubeadmConfig stands in for the operator's editor.
func (c *cluster) editKubeadmConfig(snippets ...string) {
	stored := c.first.Until(kubectl + "get configmap kubeadm-config --output 'jsonpath={.data.ClusterConfiguration}'")
	c.first.Put("/tmp/patch.json", `{"data": {"ClusterConfiguration": `+strconv.Quote(vpc.Merge(stored, snippets...))+`}}`)
	c.first.Until(kubectl + "patch configmap kubeadm-config --patch-file /tmp/patch.json")
}

// runUserData runs the shipped user data of a tree, which joins the cluster.
func runUserData(m *vpc.Machine, tree string) {
	m.T.Helper()
	m.PrepareJoin()
	m.Sh(userData(m, tree))
}

func userData(m *vpc.Machine, tree string) string {
	return strings.ReplaceAll(m.Read(tree+"/deploy/user-data/kubeadm.sh"), "CLUSTER_NAME", vpc.ClusterName)
}

// userDataBeforeInit is the user data less its join, for the host that will run `kubeadm init`.
func userDataBeforeInit(m *vpc.Machine, tree string) string {
	before, _, _ := strings.Cut(userData(m, tree), "kubeadm join")
	return before
}

// restartAPIServer runs a block of the manual that should restart a host's kube-apiserver, and waits for the new one.
func restartAPIServer(m *vpc.Machine, page, block string) {
	m.T.Helper()
	old := strings.TrimSpace(m.Until("pidof kube-apiserver"))
	follow(m, page, block)
	m.Until(`pid=$(pidof kube-apiserver) && [ "$pid" != "` + old + `" ]`)
	m.Until(kubectlAt(m) + "get --raw /readyz")
}

// kubectlAt goes through one host's own kube-apiserver.
func kubectlAt(m *vpc.Machine) string { return kubectl + "--server https://" + m.IP + ":6443 " }
