package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/version"
	fakediscovery "k8s.io/client-go/discovery/fake"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	k8stesting "k8s.io/client-go/testing"
	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A scene is a cluster of the nodes cp and worker. As newScene returns it, every hop verifies.
type scene struct {
	clusterCA, bundleCA testpki.Pair
	nodes               map[string]*corev1.Node
	// leaves has what each kubelet serves. One that is absent hangs up.
	leaves map[string]testpki.Pair

	apiServer, metricsPod *corev1.Pod
	deployment            *appsv1.Deployment
	// apiService is the YAML of its spec, less the Service. If it is empty, there is none.
	apiService string
	server     *replica.Status
	objects    []runtime.Object
	monitors   []string

	// What the live calls get.
	measured     []string
	topErr       error
	monitorsErr  error
	proxied      map[string]reply
	refusals     map[string]string
	mayNotScrape bool
	// What the kubeconfig and the API server say of it.
	host, version, issuer string
}

type reply struct {
	code int
	body string
}

// statusReply is one of kube-apiserver's own.
func statusReply(code int, message string) reply {
	return reply{code, string(testpki.Must(json.Marshal(metav1.Status{TypeMeta: metav1.TypeMeta{Kind: "Status"}, Message: message})))}
}

func forLoopback(c *x509.Certificate) { c.IPAddresses = []net.IP{{127, 0, 0, 1}} }

func configMapOf(name, key, value string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: name}, Data: map[string]string{key: value}}
}

func fromYAML[T any](written string) *T {
	object := new(T)
	if err := yaml.Unmarshal([]byte(written), object); err != nil {
		panic(err)
	}
	return object
}

func newScene() *scene {
	ca := testpki.CA("kubernetes")
	s := &scene{
		clusterCA: ca, bundleCA: ca,
		nodes:  map[string]*corev1.Node{"cp": kubesim.ControlPlane("cp"), "worker": kubesim.Worker("worker")},
		leaves: map[string]testpki.Pair{"cp": ca.Leaf(forLoopback), "worker": ca.Leaf(forLoopback)},
		apiServer: kubesim.Mirror("cp", "kube-apiserver", "--enable-admission-plugins=NodeRestriction", byIPFlag,
			"--kubelet-certificate-authority="+clusterCAFile),
		metricsPod: fromYAML[corev1.Pod](`
metadata: {namespace: kube-system, name: m, labels: {k8s-app: metrics-server}, ownerReferences: [{kind: ReplicaSet, name: m, controller: true}]}
spec:
  containers:
    - name: metrics-server
      args: [--tls-cert-file=/tls/tls.crt, --kubelet-use-node-status-port, --kubelet-certificate-authority=/ca/ca.crt, --kubelet-preferred-address-types=InternalIP]
      volumeMounts: [{name: ca, mountPath: /ca}]
  volumes: [{name: ca, configMap: {name: kubelet-ca-bundle}}]
status: {conditions: [{type: Ready, status: "True"}]}`),
		deployment: fromYAML[appsv1.Deployment]("metadata: {namespace: kube-system, name: metrics-server}"),
		apiService: "caBundle: YQ==",
		server:     &replica.Status{Name: "cp", CanIssue: true, BundleFile: bundleFile},
		measured:   []string{"cp", "worker"},
		proxied:    map[string]reply{},
	}
	for name, node := range s.nodes {
		node.Status.NodeInfo.BootID = name
		node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: name}}
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(time.Now().Add(-time.Hour))}}
	}
	return s
}

// metricsFlags adds flags, which override earlier ones.
func (s *scene) metricsFlags(flags ...string) {
	container := &s.metricsPod.Spec.Containers[0]
	container.Args = append(container.Args, flags...)
}

func (s *scene) apiServerFlags(flags ...string) {
	container := &s.apiServer.Spec.Containers[0]
	container.Command = append(container.Command, flags...)
}

// scrapesFail leaves metrics-server not Ready, and so the metrics API with no answer.
func (s *scene) scrapesFail() {
	s.metricsPod.Status.Conditions = nil
	s.topErr = errors.New("the server is currently unable to handle the request")
}

func (s *scene) logsFail(answer reply) {
	s.proxied["cp"] = answer
	s.proxied["worker"] = answer
}

// retireClusterCA moves the kubelets and the bundle to another CA.
func (s *scene) retireClusterCA() {
	s.bundleCA = testpki.CA("next")
	s.leaves = map[string]testpki.Pair{"cp": s.bundleCA.Leaf(forLoopback), "worker": s.bundleCA.Leaf(forLoopback)}
}

func (s *scene) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/.well-known/openid-configuration" {
		_ = json.NewEncoder(w).Encode(map[string]string{"issuer": s.issuer})
		return
	}
	node, _, isProxy := strings.Cut(strings.TrimPrefix(r.URL.Path, "/api/v1/nodes/"), "/proxy/containerLogs/")
	answer, found := s.proxied[node]
	if !isProxy || !found {
		answer = reply{http.StatusNotFound, "pod does not exist"}
	}
	w.WriteHeader(answer.code)
	_, _ = w.Write([]byte(answer.body))
}

func (s *scene) cluster(t *testing.T) *Cluster {
	api := kubesim.New(&serverconfig.Environment{})
	api.Discovery().(*fakediscovery.FakeDiscovery).FakedServerVersion = &version.Info{GitVersion: s.version}
	objects := append(slices.Clone(s.objects), s.deployment,
		fromYAML[corev1.Service]("{metadata: {namespace: kube-system, name: metrics-server}, spec: {selector: {k8s-app: metrics-server}}}"),
		fromYAML[appsv1.ReplicaSet]("metadata: {namespace: kube-system, name: m, ownerReferences: [{kind: Deployment, name: metrics-server, controller: true}]}"))
	// A managed control plane has neither.
	if s.apiServer != nil {
		objects = append(objects, s.apiServer, configMapOf("kubelet-ca-bundle", "ca.crt", string(s.bundleCA.CertPEM())))
	}
	if s.metricsPod != nil {
		objects = append(objects, s.metricsPod)
	}
	for _, object := range objects {
		expect.OK(t, api.Tracker().Add(object))
	}
	for name, node := range s.nodes {
		var load func() (tls.Certificate, error)
		if leaf, up := s.leaves[name]; up {
			load = func() (tls.Certificate, error) { return leaf.TLS(), nil }
		}
		testpki.Must(api.AddKubelet(t.Context(), node, load))
	}
	if s.server != nil {
		expect.OK(t, replica.Leases{Client: api, Namespace: "kube-system"}.Report(t.Context(), s.server, time.Now()))
	}
	api.PrependReactor("create", "subjectaccessreviews", func(k8stesting.Action) (bool, runtime.Object, error) {
		return true, &authorizationv1.SubjectAccessReview{Status: authorizationv1.SubjectAccessReviewStatus{Allowed: !s.mayNotScrape}}, nil
	})
	proxy := httptest.NewServer(s)
	t.Cleanup(proxy.Close)
	return &Cluster{
		Client: api, Dynamic: s.dynamic(), Host: s.host, Namespace: "kube-system", KubeconfigCA: s.clusterCA.CertPEM(), config: &rest.Config{Host: proxy.URL},
		Survey: fleet.Survey{Timeout: time.Minute, Dial: dialLoopback},
		Server: func(context.Context) (pb.AdminServiceClient, error) {
			return &refusingServer{refusals: s.refusals}, nil
		},
	}
}

// dialLoopback has every name but "unknown" resolve to this host, with no look-up.
func dialLoopback(ctx context.Context, address string) ([]*x509.Certificate, error) {
	host, port, _ := net.SplitHostPort(address)
	if host == "unknown" {
		return nil, errors.New("no such host")
	}
	return probe.Chain(ctx, "127.0.0.1:"+port)
}

func (s *scene) dynamic() dynamic.Interface {
	var objects []runtime.Object
	if s.apiService != "" {
		objects = append(objects, fromYAML[unstructured.Unstructured](`{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1beta1.metrics.k8s.io},
 spec: {service: {namespace: kube-system, name: metrics-server}, `+s.apiService+`}, status: {conditions: [{type: Available, status: "True"}]}}`))
	}
	for _, endpoint := range s.monitors {
		objects = append(objects, fromYAML[unstructured.Unstructured](`{apiVersion: monitoring.coreos.com/v1, kind: ServiceMonitor, metadata: {namespace: monitoring, name: kubelet},
 spec: {selector: {matchLabels: {k8s-app: kubelet}}, endpoints: [{port: https-metrics, scheme: https, tlsConfig: `+endpoint+`}]}}`))
	}
	client := kubesim.NewDynamic(objects...)
	client.PrependReactor("list", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) {
		if s.topErr != nil {
			return true, nil, s.topErr
		}
		list := &unstructured.UnstructuredList{Items: make([]unstructured.Unstructured, len(s.measured))}
		for i, name := range s.measured {
			list.Items[i].SetName(name)
		}
		return true, list, nil
	})
	client.PrependReactor("list", "servicemonitors", func(k8stesting.Action) (bool, runtime.Object, error) { return s.monitorsErr != nil, nil, s.monitorsErr })
	return client
}

// A refusingServer describes nodes, and does nothing else.
type refusingServer struct {
	pb.AdminServiceClient
	refusals map[string]string
	asked    atomic.Int64
}

func (s *refusingServer) DescribeNode(_ context.Context, request *pb.DescribeNodeRequest, _ ...grpc.CallOption) (*pb.DescribeNodeResponse, error) {
	s.asked.Add(1)
	return &pb.DescribeNodeResponse{Node: &pb.KnownNode{Trial: &pb.Trial{Reason: s.refusals[request.GetNode()]}}}, nil
}

func (*refusingServer) GetStatus(context.Context, *pb.GetStatusRequest, ...grpc.CallOption) (*pb.GetStatusResponse, error) {
	return &pb.GetStatusResponse{}, nil
}

func (*refusingServer) ListNodes(context.Context, *pb.ListNodesRequest, ...grpc.CallOption) (*pb.ListNodesResponse, error) {
	return &pb.ListNodesResponse{}, nil
}

func (*refusingServer) ProbeKubelets(context.Context, *pb.ProbeKubeletsRequest, ...grpc.CallOption) (*pb.ProbeKubeletsResponse, error) {
	return &pb.ProbeKubeletsResponse{}, nil
}

func printed(t *testing.T, report *Report) string {
	var out strings.Builder
	page := term.NewPage(&out)
	report.Print(page)
	expect.OK(t, page.Flush())
	return out.String()
}
