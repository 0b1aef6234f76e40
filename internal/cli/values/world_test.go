package values_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/cli/values"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// A world describes a cluster. Each use makes a new simulated API from it.
type world struct {
	t     *testing.T
	ca    testpki.Pair
	nodes []*corev1.Node
	// certSANs are in the API server's certificate, besides those that always are, and the first address of each control-plane Node.
	certSANs []string
	dns      testbed.Zone
	objects  []runtime.Object
	// advertised, if set, is where cp1's API server is, in place of its Node's address.
	advertised string
	// moreConfig is what the operator adds to the server's config.
	moreConfig string
	noKey      bool
	loadAWS    func(context.Context) (aws.Config, error)
}

func newWorld(t *testing.T) *world {
	return &world{t: t, ca: testpki.CA("kubernetes"), dns: testbed.Zone{}}
}

// add takes addresses as TYPE=ADDRESS, or an InternalIP alone. A name that begins with cp is the control plane's.
func (w *world) add(name string, addresses ...string) *corev1.Node {
	node := kubesim.Worker(name)
	if strings.HasPrefix(name, "cp") {
		node = kubesim.ControlPlane(name)
	}
	node.UID = types.UID(rand.Text())
	node.Status.NodeInfo.BootID = "real"
	list(node, addresses...)
	w.nodes = append(w.nodes, node)
	return node
}

func list(node *corev1.Node, addresses ...string) {
	for _, written := range addresses {
		kind, address, typed := strings.Cut(written, "=")
		if !typed {
			kind, address = string(corev1.NodeInternalIP), written
		}
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeAddressType(kind), Address: address})
	}
}

func (w *world) addService(name, address string) {
	w.objects = append(w.objects, &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}, Spec: corev1.ServiceSpec{ClusterIPs: []string{address}}})
}

// addAPIServer gives cp1 a Pod of kube-apiserver, with kubeadm's Service range.
func (w *world) addAPIServer(flags ...string) {
	flags = append(flags, "--enable-admission-plugins=NodeRestriction", "--service-cluster-ip-range=10.96.0.0/12")
	w.objects = append(w.objects, kubesim.Mirror("cp1", "kube-apiserver", flags...))
}

func (w *world) setEndpoint(endpoint string) {
	w.objects = append(w.objects, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kubeadm-config"},
		Data:       map[string]string{"ClusterConfiguration": "{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, controlPlaneEndpoint: '" + endpoint + "'}"},
	})
}

func (w *world) apiServerHosts() (hosts []string) {
	for _, object := range w.nodes {
		node := fleet.FromObject(object)
		if host := node.Host(fleet.Preference{corev1.NodeInternalIP}); node.ControlPlane && host != "" {
			hosts = append(hosts, host)
		}
	}
	if w.advertised != "" {
		hosts[0] = w.advertised
	}
	return hosts
}

func (w *world) apiServerCert() testpki.Pair {
	return w.ca.Leaf(func(cert *x509.Certificate) {
		for _, san := range slices.Concat([]string{kube.APIServerName, "10.96.0.1", "127.0.0.1"}, w.apiServerHosts(), w.certSANs) {
			if ip := net.ParseIP(san); ip != nil {
				cert.IPAddresses = append(cert.IPAddresses, ip)
			} else {
				cert.DNSNames = append(cert.DNSNames, san)
			}
		}
	})
}

func (w *world) open(env *serverconfig.Environment) kubesim.API {
	api := kubesim.New(env)
	endpoints := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}, Ports: []discoveryv1.EndpointPort{{Port: new(int32(6443))}}}
	for _, host := range w.apiServerHosts() {
		endpoints.Endpoints = append(endpoints.Endpoints, discoveryv1.Endpoint{Addresses: []string{host}})
	}
	expect.OK(w.t, api.Tracker().Add(endpoints))
	for _, object := range w.objects {
		expect.OK(w.t, api.Tracker().Add(object))
	}
	for _, node := range w.nodes {
		expect.OK(w.t, api.Tracker().Add(node))
	}
	return api
}

// connect has the API server's certificate on loopback, and nothing else there.
func (w *world) connect() *doctor.Cluster {
	front := httptest.NewUnstartedServer(http.NotFoundHandler())
	front.TLS = &tls.Config{Certificates: []tls.Certificate{w.apiServerCert().TLS()}}
	front.StartTLS()
	w.t.Cleanup(front.Close)
	cluster := testpki.Must(doctor.Connect(&rest.Config{Host: front.URL, TLSClientConfig: rest.TLSClientConfig{CAData: w.ca.CertPEM()}}))
	api := w.open(&serverconfig.Environment{})
	cluster.Client = api
	cluster.Dynamic = api.Dynamic
	cluster.Namespace = "kube-system"
	cluster.Resolver = w.dns
	return cluster
}

func (w *world) propose() *values.Proposal {
	w.t.Helper()
	proposal, err := values.Propose(w.t.Context(), w.connect(), w.noKey, w.loadAWS)
	expect.OK(w.t, err)
	var parsed map[string]json.RawMessage
	expect.OK(w.t, yaml.UnmarshalStrict([]byte(proposal.String()), &parsed))
	expect.Equal(w.t, parsed["injected"], nil)
	return proposal
}

var (
	refusedNode  = regexp.MustCompile(`^(\S+) would be refused: `)
	offeredEntry = regexp.MustCompile(`add to machines.static: (\{.*\})$`)
)

// named returns what a proposal says of each Node that would be refused.
func named(proposal *values.Proposal) map[string]string {
	remedies := map[string]string{}
	for _, missing := range proposal.Missing {
		if match := refusedNode.FindStringSubmatch(missing); match != nil {
			remedies[match[1]] = missing
		}
	}
	return remedies
}

// install does with a proposal what the chart would, after adding static entries to it.
func (w *world) install(proposal *values.Proposal, config serverconfig.Config, entries ...string) serverconfig.Config {
	var chart struct {
		Machines struct {
			Static []any `json:"static"`
			Ranges []any `json:"ranges"`
		}
		Config map[string]any
	}
	expect.OK(w.t, yaml.Unmarshal([]byte(proposal.String()), &chart))
	for _, written := range entries {
		var entry any
		expect.OK(w.t, yaml.Unmarshal([]byte(written), &entry))
		chart.Machines.Static = append(chart.Machines.Static, entry)
	}
	file := map[string]any{"machines": chart.Machines}
	maps.Copy(file, chart.Config)
	config.NodeRoles = nil
	config.CSR.DenyAfter = 0
	config.Policy.APIServerCert, _ = w.apiServerCert().Files(w.t)
	config = testpki.Must(settings.Parse(testpki.Must(json.Marshal(file)), config))
	return testpki.Must(settings.Parse([]byte(w.moreConfig), config))
}

// refusedBy starts the real server, has each kubelet ask it, and returns the answers to those that get nothing.
func (w *world) refusedBy(proposal *values.Proposal, entries ...string) map[string]string {
	bed := testbed.New(w.t)
	bed.UseCA(w.ca)
	bed.Env.Resolver = w.dns
	api := w.open(&bed.Env)
	bed.Config = w.install(proposal, bed.Config, entries...)
	refused := map[string]string{}
	if err := bed.Config.Validate(); err != nil {
		for _, node := range w.nodes {
			refused[node.Name] = err.Error()
		}
		return refused
	}
	defer bed.Start().Stop()
	for _, node := range w.nodes {
		if answer := w.ask(api, node); answer != "" {
			refused[node.Name] = answer
		}
	}
	return refused
}

// ask returns "" if the node gets its certificate.
func (w *world) ask(api kubesim.API, node *corev1.Node) (answer string) {
	var names policy.Names
	for _, address := range node.Status.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil {
			names.IPs = append(names.IPs, addr)
		} else {
			names.DNS = append(names.DNS, address.Address)
		}
	}
	request := &certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "csr-" + node.Name, UID: node.UID, CreationTimestamp: metav1.Now()},
		Spec: certsv1.CertificateSigningRequestSpec{
			SignerName: certsv1.KubeletServingSignerName, Username: policy.NodePrefix + node.Name, Groups: []string{policy.NodeGroup},
			Usages: []certsv1.KeyUsage{certsv1.UsageServerAuth}, Request: testpki.Must(policy.NewCSR(testpki.Key(), node.Name, names)),
		},
	}
	expect.OK(w.t, api.Tracker().Add(request))
	expect.Eventually(w.t, func() error {
		stored := testpki.Must(api.CertificatesV1().CertificateSigningRequests().Get(w.t.Context(), request.Name, metav1.GetOptions{}))
		if len(stored.Status.Certificate) > 0 {
			return nil
		}
		for _, event := range testpki.Must(api.CoreV1().Events("default").List(w.t.Context(), metav1.ListOptions{})).Items {
			if event.InvolvedObject.Name == request.Name && event.Type == corev1.EventTypeWarning && event.Reason != string(refusal.ClusterUnavailable) {
				answer = event.Reason + ": " + event.Message
				return nil
			}
		}
		return fmt.Errorf("%s has had no answer", node.Name)
	})
	return answer
}

// check holds a proposal against the real server: it names just the Nodes that are refused, and each entry that it offers works.
func (w *world) check() *values.Proposal {
	w.t.Helper()
	proposal := w.propose()
	remedies := named(proposal)
	refused := w.refusedBy(proposal)
	if !slices.Equal(slices.Sorted(maps.Keys(remedies)), slices.Sorted(maps.Keys(refused))) {
		w.t.Fatalf("the server refuses %q under these values:\n%s", refused, proposal)
	}
	offered := map[string]string{}
	for node, remedy := range remedies {
		if match := offeredEntry.FindStringSubmatch(remedy); match != nil {
			offered[node] = match[1]
		}
	}
	if len(offered) == 0 {
		return proposal
	}
	for node, answer := range w.refusedBy(proposal, slices.Collect(maps.Values(offered))...) {
		if offered[node] != "" || refused[node] == "" {
			w.t.Errorf("with the entries that were offered, %s gets %s:\n%s", node, answer, proposal)
		}
	}
	return proposal
}
