package model_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	kubereplica "github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/provider/clusterapi"
	"github.com/kubeletca/kubelet-ca/internal/provider/ranges"
	"github.com/kubeletca/kubelet-ca/internal/provider/static"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const (
	apiServerAddress = "192.0.2.10"
	// foreignName is another host's in DNS, and a wildcard in the API server's certificate covers balancerName.
	foreignName, balancerName = "vault.corp.example", "lb.api.example"
	// The API server's certificate also has balancerAddress, and every static host. The Service range takes in the ranges' hosts.
	balancerAddress, serviceAddress, apiServiceAddress = "192.0.2.11", "192.0.0.10", "192.0.0.1"
	// cloudDomain is what a cloud controller adds to the names of the ranges' hosts, and vlan is a network that no Machine reports.
	cloudDomain, vlan = "cloud.example", "10.7.0."
	staticCount       = 6
)

var (
	sources     = []machine.Source{machine.AWS, machine.Static, machine.ClusterAPI, machine.Ranges, machine.Ranges}
	capiMachine = schema.GroupVersionResource{Group: "cluster.x-k8s.io", Version: "v1beta2", Resource: "machines"}
)

// A world is a cluster, and the truth about its machines, which the server is never told.
type world struct {
	t        *testing.T
	keyless  bool
	random   *rand.Rand
	bed      *testbed.Bed
	api      kubesim.API
	replicas [2]*replica
	// clock dates Nodes and instances, so that no two steps share a second.
	clock   time.Time
	story   []string
	serial  int
	answers sync.Map // the last refusal of each CSR, by its name
	// sweeps counts the rounds in which the leader has read the beacon's hold.
	sweeps atomic.Int64

	hosts []*host
	rogue *rogue
}

type replica struct {
	*testbed.Bed
	link  *kubesim.Link
	admin pb.AdminServiceClient
}

func newWorld(t *testing.T, seed uint64, keyless bool) *world {
	w := &world{t: t, keyless: keyless, random: rand.New(rand.NewPCG(seed, 0)), bed: testbed.New(t), clock: time.Now().Add(-3 * time.Hour)}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("run this again with -model.seed %d -model.seeds 1. Its story:\n%s", seed, strings.Join(w.story, "\n"))
		}
	})
	w.openAPI()
	w.addBeacon()
	for i, bed := range []*testbed.Bed{w.bed, testbed.New(t)} {
		w.replicas[i] = w.newReplica(bed, fmt.Sprint("replica-", i))
	}
	w.addMachine("management", "198.51.100.1", "DockerMachine")
	// A replica learns of the other when it starts, and after that only every few seconds.
	for _, i := range []int{0, 1, 0} {
		w.start(w.replicas[i])
	}
	controlPlane := &host{source: machine.Ranges, name: "cp", address: apiServerAddress, controlPlane: true}
	w.hosts = append(w.hosts, controlPlane)
	w.report(controlPlane, corev1.ConditionTrue)
	w.serve(controlPlane)
	w.newRogue()
	return w
}

func (w *world) openAPI() {
	w.api = kubesim.New(&w.bed.Env)
	w.api.Dynamic = kubesim.NewDynamicWithMachines(capiMachine)
	w.api.CheckVersions()
	expect.OK(w.t, w.api.Tracker().Add(&networkingv1.ServiceCIDR{Spec: networkingv1.ServiceCIDRSpec{CIDRs: []string{"192.0.0.0/16"}}}))
	w.api.PrependReactor("create", "events", func(action k8stesting.Action) (bool, runtime.Object, error) {
		event := action.(k8stesting.CreateAction).GetObject().(*corev1.Event)
		w.answers.Store(event.InvolvedObject.Name, answer{reason: refusal.Reason(event.Reason), message: event.Message})
		return true, event, nil
	})
}

func (w *world) newReplica(bed *testbed.Bed, name string) *replica {
	bed.UseCA(w.bed.CA)
	bed.AWS = w.bed.AWS
	bed.ServerAWS = w.bed.ServerAWS
	if w.keyless {
		bed.Config.CASource = serverconfig.NoCA
		bed.Config.CAKey = ""
	} else {
		bed.LetJoin(w.api)
	}
	bed.Env.SweepPause = time.Millisecond
	bed.Env.Resolver = testbed.Zone{foreignName: "203.0.113.9"}

	c := &bed.Config
	c.Replica = name
	c.Keyset.Store = serverconfig.Secret
	c.CSR.DenyAfter = 0
	c.Join.MaxAge = 24 * time.Hour
	c.Machines.ClusterAPI = clusterapi.Config{Namespace: "default", Cluster: "prod"}
	c.Machines.Ranges = []ranges.Range{
		{NodeNames: []machine.NamePattern{"*"}, CIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("192.0.2.0/24")}},
		{NodeNames: []machine.NamePattern{"bm-*"}, CIDRs: []netip.Prefix{netip.MustParsePrefix(vlan + "0/24")}, Extends: true},
	}
	c.Policy.NodeDomains = append(c.Policy.NodeDomains, cloudDomain)
	for i := range staticCount {
		entry := staticHost(i)
		c.Machines.Static = append(c.Machines.Static, static.Entry{Name: machine.Domain(entry.name), Addresses: []netip.Addr{netip.MustParseAddr(entry.address)}})
	}
	c.Policy.APIServerCert, _ = w.bed.CA.Leaf(func(cert *x509.Certificate) {
		cert.DNSNames = []string{"cp", "*.api.example"}
		cert.IPAddresses = []net.IP{net.ParseIP(apiServerAddress), net.ParseIP(balancerAddress)}
		for i := range staticCount {
			cert.DNSNames = append(cert.DNSNames, staticHost(i).name)
			cert.IPAddresses = append(cert.IPAddresses, net.ParseIP(staticHost(i).address))
		}
	}).Files(w.t)
	return &replica{Bed: bed, link: w.api.Link(&bed.Env)}
}

// start returns once the replica has reported, and has seen the other if that runs.
func (w *world) start(r *replica) {
	const sawOther = "replicas=2"
	before := strings.Count(r.Log.String(), sawOther)
	r.admin = r.Start().Admin()
	running := len(slices.DeleteFunc(slices.Clone(w.replicas[:]), func(r *replica) bool { return r.Server == nil }))
	w.await("the replicas to see each other", func() bool {
		live, _ := kubereplica.Leases{Client: w.api, Namespace: "kube-system"}.Live(w.t.Context())
		return len(live) == running && (running == 1 || strings.Count(r.Log.String(), sawOther) > before)
	})
}

func (w *world) tell(format string, args ...any) {
	w.story = append(w.story, fmt.Sprintf(format, args...))
}

func (w *world) tick() metav1.Time {
	w.clock = w.clock.Add(2 * time.Second)
	return metav1.NewTime(w.clock)
}

func (w *world) unique(prefix string) string {
	w.serial++
	return fmt.Sprint(prefix, w.serial)
}

// await polls more often than expect.Eventually does, since a run waits thousands of times.
func (w *world) await(what string, done func() bool) {
	w.t.Helper()
	err := wait.PollUntilContextTimeout(w.t.Context(), 2*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return done(), nil })
	if err != nil {
		w.t.Fatalf("waiting for %s: %v", what, err)
	}
}

// editNode is what a kubelet may do: register its Node, and write its status.
func (w *world) editNode(name string, edit func(*corev1.Node)) {
	nodes := w.api.CoreV1().Nodes()
	node, err := nodes.Get(w.t.Context(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		node = &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(w.unique("uid-")), CreationTimestamp: w.tick()}}
		node.Status.NodeInfo.BootID = "real"
		edit(node)
		testpki.Must(nodes.Create(w.t.Context(), node, metav1.CreateOptions{}))
	} else {
		edit(node)
		testpki.Must(nodes.Update(w.t.Context(), node, metav1.UpdateOptions{}))
	}
	w.settle()
}

func (w *world) setStatus(node *corev1.Node, ready corev1.ConditionStatus, addresses ...string) {
	now := w.tick()
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready, LastHeartbeatTime: now, LastTransitionTime: now}}
	node.Status.Addresses = nil
	for _, address := range addresses {
		// The server dials no address of this type.
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalDNS, Address: address})
	}
}

func (w *world) deleteNode(name string) {
	if err := w.api.CoreV1().Nodes().Delete(w.t.Context(), name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		expect.OK(w.t, err)
	}
}

func (w *world) addMachine(name, address, kind string) {
	expect.OK(w.t, w.api.Dynamic.Tracker().Add(&unstructured.Unstructured{Object: map[string]any{
		"apiVersion": capiMachine.GroupVersion().String(), "kind": "Machine",
		"metadata": map[string]any{"namespace": "default", "name": name, "labels": map[string]any{"cluster.x-k8s.io/cluster-name": "prod"}},
		"spec":     map[string]any{"clusterName": "prod", "infrastructureRef": map[string]any{"kind": kind, "name": name}},
		"status":   map[string]any{"addresses": []any{map[string]any{"type": "InternalIP", "address": address}}},
	}}))
}
