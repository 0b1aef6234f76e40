// Package cluster is what the server knows of Kubernetes. It outlasts the API:
// the last known state is kept in memory and on disk.
package cluster

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	factsInterval = 10 * time.Second
	saveInterval  = 5 * time.Second
	// settleTimeout is how long a request waits for a server that has just started to find out about the API.
	settleTimeout = 3 * time.Second
	byAddress     = "address"
)

// Options configure a View.
type Options struct {
	// API is nil where the server runs with no Kubernetes API.
	API       *API
	CacheFile string
	// APIServerCert is a file that may not exist.
	APIServerCert string
	Log           *slog.Logger
}

// A View is safe for concurrent use.
type View struct {
	Options
	informer cache.SharedIndexInformer
	facts    atomic.Pointer[facts]
	// remembered has the Nodes of the last run, or is nil.
	remembered map[string]policy.NodeReadiness
	// contact is the outcome of the last attempt to reach the API, or nil before the first.
	contact   atomic.Pointer[contact]
	contacted atomic.Bool // facts came from the API in this run
	dirty     atomic.Bool
}

// storedNode is a Node in the informer's store.
type storedNode struct {
	metav1.ObjectMeta
	fleet.Node
}

// NewView returns a view that knows what the last run saved.
func NewView(o Options) (*View, error) {
	v := &View{Options: o}
	v.facts.Store(&facts{})
	if o.API != nil {
		v.restore()
		if err := v.watchNodes(o.API.Client); err != nil {
			return nil, err
		}
	}
	return v, v.readAPIServerCert()
}

func (v *View) watchNodes(client kubernetes.Interface) error {
	nodes := client.CoreV1().Nodes()
	v.informer = cache.NewSharedIndexInformer(cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return listSlim(ctx, nodes, o)
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) { return nodes.Watch(ctx, o) },
	}, client), &corev1.Node{}, 0, cache.Indexers{byAddress: func(object any) ([]string, error) {
		if n, ok := object.(*storedNode); ok && n.Machine {
			return dialledAddresses(&n.Node), nil
		}
		return nil, nil
	}})
	return v.informer.SetTransform(func(object any) (any, error) {
		whole, ok := object.(*corev1.Node)
		if !ok {
			return object, nil
		}
		v.dirty.Store(true)
		return &storedNode{metav1.ObjectMeta{Name: whole.Name, ResourceVersion: whole.ResourceVersion}, fleet.FromObject(whole)}, nil
	})
}

// listSlim reads one small page, and drops the bulk of each Node at once. Left alone, an informer
// that cannot stream asks for all Nodes in one reply, which at 5,000 takes over 100 MB to decode.
func listSlim(ctx context.Context, nodes typedcorev1.NodeInterface, o metav1.ListOptions) (*corev1.NodeList, error) {
	page, err := nodes.List(ctx, metav1.ListOptions{Limit: 250, Continue: o.Continue})
	if err != nil {
		return nil, err
	}
	for i := range page.Items {
		n := &page.Items[i]
		n.ManagedFields, n.Annotations, n.Status.Images, n.Status.Capacity, n.Status.Allocatable = nil, nil, nil, nil, nil
		roles := map[string]string{}
		for key, value := range n.Labels {
			if strings.HasPrefix(key, "node-role.kubernetes.io/") {
				roles[key] = value
			}
		}
		n.Labels = roles
	}
	return page, nil
}

// dialledAddresses returns the first address of each type and family. Later ones may be pods'.
func dialledAddresses(n *fleet.Node) []string {
	type kind struct {
		corev1.NodeAddressType
		v4 bool
	}
	first := map[kind]string{}
	for _, address := range slices.Backward(n.Addresses) {
		if addr, err := netip.ParseAddr(address.Address); err == nil {
			first[kind{address.Type, addr.Unmap().Is4()}] = addr.Unmap().String()
		}
	}
	return slices.Collect(maps.Values(first))
}

// Run follows the cluster until ctx ends.
func (v *View) Run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() {
		loop.Reconcile(ctx, v.Log, "reading the API server's certificate", factsInterval, nil, func(context.Context) error { return v.readAPIServerCert() })
	})
	if v.API != nil {
		running.Go(func() { v.informer.RunWithContext(ctx) })
		running.Go(func() { loop.Reconcile(ctx, v.Log, "reading the Kubernetes API", factsInterval, nil, v.readFacts) })
		running.Go(func() {
			loop.Reconcile(ctx, v.Log, "saving the cluster's state", saveInterval, nil, func(context.Context) error { return v.save() })
		})
	}
	running.Wait()
	if err := v.save(); err != nil {
		v.Log.Error("failed at saving the cluster's state", "error", err)
	}
}

// Synced reports whether this run has seen the cluster.
func (v *View) Synced() bool { return v.API != nil && v.contacted.Load() && v.informer.HasSynced() }

// Settled returns nil if the view is as good as it can get: synced, or the API is out of reach.
// An API that answers but forbids is a fault in the set-up, and must not switch a check off.
func (v *View) Settled() error {
	c := v.contact.Load()
	switch {
	case c != nil && c.shutOut: // the Nodes that we have are frozen, and new ones are joining
		return c.err
	case v.API == nil || v.Synced() || (c != nil && c.unreachable):
		return nil
	case c != nil && c.err != nil:
		return c.err
	}
	return errors.New("the Nodes have not been listed yet")
}

// Wait gives a server that has just started a moment to settle.
func (v *View) Wait(ctx context.Context) error {
	for deadline := time.Now().Add(settleTimeout); ; {
		err := v.Settled()
		if err == nil {
			return nil
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return refusal.New(refusal.ClusterUnavailable, "the server cannot read the cluster's Nodes yet").Because(err)
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// Node returns a Node as it was last seen in this run.
func (v *View) Node(name string) (fleet.Node, bool) {
	if v.API != nil {
		object, _, _ := v.informer.GetStore().GetByKey(name) // an in-memory store cannot fail
		if n, ok := object.(*storedNode); ok {
			return n.Node, true
		}
	}
	return fleet.Node{}, false
}

// Nodes returns every Node as it was last seen in this run.
func (v *View) Nodes() []fleet.Node {
	var nodes []fleet.Node
	for _, object := range v.informer.GetStore().List() {
		if n, ok := object.(*storedNode); ok {
			nodes = append(nodes, n.Node)
		}
	}
	return nodes
}

// LastKnown returns the Nodes that have any of names. known is false if the API has never been reached.
func (v *View) LastKnown(names []string) (nodes []policy.NodeReadiness, known bool) {
	synced := v.API != nil && v.informer.HasSynced()
	for _, name := range names {
		if n, ok := v.Node(name); ok {
			nodes = append(nodes, forPolicy(&n))
		} else if n, ok := v.remembered[name]; ok && !synced {
			nodes = append(nodes, n)
		}
	}
	return nodes, synced || v.remembered != nil
}

func forPolicy(n *fleet.Node) policy.NodeReadiness {
	return policy.NodeReadiness{Name: n.Name, Created: n.Created.UTC(), ReadySince: n.ReadySince.UTC()}
}

// IsReal reports whether a Node of that name is a machine.
func (v *View) IsReal(name string) bool {
	n, ok := v.Node(name)
	return ok && n.Machine
}

// DialledAt implements policy.RealNodes.
func (v *View) DialledAt(addr netip.Addr) (string, bool) {
	names, _ := v.informer.GetIndexer().IndexKeys(byAddress, addr.String()) // the index exists
	if len(names) == 0 {
		return "", false
	}
	return names[0], true
}

// ClientCAs returns the CAs by which the API server authenticates client certificates.
func (v *View) ClientCAs() []*x509.Certificate { return v.facts.Load().clientCAs }

// Facts returns what policy needs to know of the cluster.
func (v *View) Facts(orders policy.Orders, now time.Time) *policy.Facts {
	f := v.facts.Load()
	return &policy.Facts{Now: now, Orders: orders, ServiceCIDRs: f.serviceCIDRs, APIServer: policy.Names{
		DNS: slices.Concat(f.served.DNS, f.onDisk.DNS), IPs: slices.Concat(f.served.IPs, f.onDisk.IPs),
	}}
}
