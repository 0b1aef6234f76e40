//go:build e2e

package lab

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
)

// NodeRole is the role of the lab's instances, with a path that STS drops.
const NodeRole = "arn:aws:iam::" + sandbox.Account + ":role/team/" + sandbox.Role

// JoinValues are the chart's values that let the lab's instances join.
const JoinValues = "join: {roles: ['" + NodeRole + "'], apiServer: 'https://" + APIAddress + ":6443'}\n"

// KeylessValues are the chart's values for servers that only approve.
const KeylessValues = "ca: {source: none}\n"

// InstallChart renders the chart with these further values, and applies it. No pod of it runs: StartServer stands in.
func (c *Cluster) InstallChart(values string) {
	c.T.Helper()
	c.InstallChartWithoutAWS("nodeRoles: ['" + NodeRole + "']\nregion: us-west-2\n" + values)
}

// InstallChartWithoutAWS is InstallChart for values that name the only sources of machines.
func (c *Cluster) InstallChartWithoutAWS(values string) {
	c.T.Helper()
	file := c.Write(c.Dir+"/values.yaml", "clusterName: "+sandbox.Cluster+"\nimage: {repository: lab}\n"+values)
	c.Apply(c.Run("helm", "template", "kubelet-ca", c.Repo+"/deploy/helm/kubelet-ca", "--namespace", "kube-system", "--values", file))
	const account = "/run/secrets/kubernetes.io/serviceaccount/"
	c.Write(account+"token", c.Token("kubelet-ca"))
	c.Write(account+"ca.crt", c.Read(CAFile))
}

// A Server is a replica. Replica 0 has the host's default paths.
type Server struct {
	*Process
	Name, Address, HTTP, StateDir, Socket string
}

// ServerAddress returns where replica i listens.
func ServerAddress(i int) string { return fmt.Sprintf("192.0.2.%d:8447", 11+i) }

// LaunchServer starts a replica as its Pod would: with its arguments,
// variables and config, its ServiceAccount's token, and no capabilities.
func (c *Cluster) LaunchServer(i int, env ...string) *Server {
	c.T.Helper()
	s := &Server{Name: "cp" + strconv.Itoa(i), Address: ServerAddress(i), StateDir: "/var/lib/kubelet-ca", Socket: "/run/kubelet-ca/admin.sock"}
	ip := strings.Split(s.Address, ":")[0]
	s.HTTP = "http://" + ip + ":8448"
	// Connections to a server come from the node's address, so that the source check is real.
	c.Run("ip", "route", "replace", "local", ip, "dev", "lo", "src", NodeIP, "table", "local")

	configFile := c.Dir + "/config/server.yaml"
	if c.APIServer.Running() {
		c.readChart(configFile)
	}
	// A kubelet gives every Pod these, and the chart may override them.
	all := append(c.AWS.Endpoint.Env(c.AWS.ServerCredentials()), "KUBERNETES_SERVICE_HOST="+APIAddress, "KUBERNETES_SERVICE_PORT=6443")
	for _, variable := range c.serverSpec.Env {
		if from := variable.ValueFrom; from != nil {
			variable.Value = map[string]string{"spec.nodeName": s.Name, "metadata.name": s.Name, "status.podIP": APIAddress}[from.FieldRef.FieldPath]
		}
		all = append(all, variable.Name+"="+variable.Value)
	}
	// Replicas share one host here.
	all = append(all, "KUBELET_CA_LISTEN="+s.Address, "KUBELET_CA_HTTP_LISTEN="+ip+":8448", "KUBELET_CA_ADVERTISE="+ip, "KUBELET_CA_POLICY_API_SERVER_CERT=/not-mounted")
	if i > 0 {
		s.StateDir, s.Socket = s.StateDir+strconv.Itoa(i), s.Socket+strconv.Itoa(i)
		all = append(all, "KUBELET_CA_STATE_DIR="+s.StateDir, "KUBELET_CA_ADMIN_SOCKET="+s.Socket)
	}
	args := []string{"setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs", cmp.Or(c.ServerProgram, "kubelet-ca-server")}
	for _, arg := range c.serverSpec.Args {
		args = append(args, strings.Replace(arg, "/config/", filepath.Dir(configFile)+"/", 1))
	}
	s.Process = c.Start("server-"+s.Name, Command{Args: args, Env: append(all, env...)})
	return s
}

func (c *Cluster) readChart(configFile string) {
	config, err := c.Client.CoreV1().ConfigMaps("kube-system").Get(c.Ctx(), "kubelet-ca-config", metav1.GetOptions{})
	c.Must(err)
	c.Write(configFile, config.Data["server.yaml"])
	if strings.Contains(config.Data["server.yaml"], "caSource: none") {
		deployment, err := c.Client.AppsV1().Deployments("kube-system").Get(c.Ctx(), "kubelet-ca", metav1.GetOptions{})
		c.Must(err)
		c.serverSpec = deployment.Spec.Template.Spec.Containers[0]
		return
	}
	set, err := c.Client.AppsV1().DaemonSets("kube-system").Get(c.Ctx(), "kubelet-ca", metav1.GetOptions{})
	c.Must(err)
	c.serverSpec = set.Spec.Template.Spec.Containers[0]
}

// StartServer is LaunchServer, and waits for readiness.
func (c *Cluster) StartServer(i int, env ...string) *Server {
	c.T.Helper()
	s := c.LaunchServer(i, env...)
	c.AwaitServer(s)
	return s
}

// ServerRequests returns the resources that the installed chart requests for a replica.
func (c *Cluster) ServerRequests() corev1.ResourceList { return c.serverSpec.Resources.Requests }

// AwaitServer waits for a server to be ready.
func (h *Host) AwaitServer(s *Server) {
	h.T.Helper()
	h.Await(s.Name+" to be ready", func() error {
		_, err := h.Fetch(s.HTTP + "/readyz")
		return err
	})
}

// StartServers starts n replicas, and waits until each has a Lease and one has published the bundle.
func (c *Cluster) StartServers(n int, env ...string) []*Server {
	c.T.Helper()
	servers := make([]*Server, n)
	for i := range servers {
		servers[i] = c.StartServer(i, env...)
	}
	c.Await("a good report from each", func() error {
		live, err := replica.Leases{Client: c.Client, Namespace: "kube-system"}.Live(c.Ctx())
		if len(live) < n || slices.ContainsFunc(live, func(r replica.Status) bool {
			return !r.CanIssue || len(r.Problems.Of(replica.PartStore, replica.PartTrial)) > 0
		}) {
			return errors.Join(err, fmt.Errorf("they say %+v", live))
		}
		return nil
	})
	c.Await("the bundle", func() error { return c.Get("/api/v1/namespaces/kube-system/configmaps/kubelet-ca-bundle") })
	return servers
}

// Fetch returns the body of a page that answers 200.
func (h *Host) Fetch(url string) (string, error) {
	request, err := http.NewRequestWithContext(h.Ctx(), http.MethodGet, url, http.NoBody)
	if err != nil {
		return "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

// ConfigureAgent writes the agent's config file, for the first n servers.
func (c *Cluster) ConfigureAgent(n int) {
	var servers []string
	for i := range n {
		servers = append(servers, ServerAddress(i))
	}
	c.Write("/etc/kubelet-ca/agent.yaml", "servers: ["+strings.Join(servers, ", ")+"]\nclusterName: "+sandbox.Cluster+"\ninterval: 2s\n")
}

// AgentCommand runs the agent as on the node: its credentials and region come from the metadata service.
func (c *Cluster) AgentCommand(args ...string) Command {
	return Command{Args: append([]string{"kubelet-ca-agent"}, args...), Env: c.AWS.Endpoint.InstanceEnv(InstanceID)}
}

// Agent runs one of the agent's commands to its end.
func (c *Cluster) Agent(args ...string) Result { return c.Exec(c.AgentCommand(args...)) }

// CLI runs the admin CLI.
func (h *Host) CLI(args ...string) Result { return h.Try(append([]string{"kubelet-ca"}, args...)...) }

// Audit returns the audit logs of all replicas.
func (h *Host) Audit() string { return h.Shell("cat /var/lib/kubelet-ca*/audit.jsonl*") }

// Audited reports whether each of certs was recorded as issued, by some replica.
func (h *Host) Audited(certs ...*x509.Certificate) bool { return recorded(h.Audit(), certs) }

func recorded(auditLog string, certs []*x509.Certificate) bool {
	issued := map[string]bool{}
	for _, match := range regexp.MustCompile(`"sha256":"(\w+)"`).FindAllStringSubmatch(auditLog, -1) {
		issued[match[1]] = true
	}
	return len(certs) > 0 && !slices.ContainsFunc(certs, func(c *x509.Certificate) bool { return !issued[fmt.Sprintf("%x", sha256.Sum256(c.Raw))] })
}

// DialFrom returns a dialer whose connections come from one of the host's addresses.
func DialFrom(ip string) func(ctx context.Context, network, address string) (net.Conn, error) {
	return (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(ip)}}).DialContext
}

// CreatePod makes a Pod that no kubelet will run, and gives it a status as if one did.
func (c *Cluster) CreatePod(pod *corev1.Pod, ip string) *corev1.Pod {
	c.T.Helper()
	pods := c.Client.CoreV1().Pods("kube-system")
	pod, err := pods.Create(c.Ctx(), pod, metav1.CreateOptions{})
	c.Must(err)
	pod.Status.Phase = corev1.PodRunning
	pod.Status.PodIP = ip
	pod.Status.PodIPs = []corev1.PodIP{{IP: ip}}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
		Name: pod.Spec.Containers[0].Name, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}},
	}}
	pod, err = pods.UpdateStatus(c.Ctx(), pod, metav1.UpdateOptions{})
	c.Must(err)
	return pod
}

// DeletePod deletes a Pod at once, if it exists.
func (c *Cluster) DeletePod(name string) {
	c.T.Helper()
	if err := c.Client.CoreV1().Pods("kube-system").Delete(c.Ctx(), name, *metav1.NewDeleteOptions(0)); !apierrors.IsNotFound(err) {
		c.Must(err)
	}
}
