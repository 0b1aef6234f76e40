package cluster

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
)

const byAddress = "address"

// A nodeStore follows the Nodes, and knows when it is not following them. An informer would hide that.
type nodeStore struct {
	cache.Indexer
	listed atomic.Bool
	// watch is nil while none is open.
	watch atomic.Pointer[nodeWatch]
	// lastGap is when it last may have fallen behind.
	lastGap atomic.Pointer[time.Time]
}

func (s *nodeStore) noteGap() { s.lastGap.Store(new(time.Now())) }

// storedNode is what the store keeps of a Node.
type storedNode struct {
	metav1.ObjectMeta
	fleet.Node
}

// newNodeStore calls changed for each Node that is added or updated.
func newNodeStore(changed func()) *nodeStore {
	s := &nodeStore{Indexer: cache.NewIndexer(cache.MetaNamespaceKeyFunc, cache.Indexers{byAddress: func(object any) ([]string, error) {
		if n, ok := object.(*storedNode); ok && n.Machine {
			return dialledAddresses(&n.Node), nil
		}
		return nil, nil
	}}, cache.WithTransformer(func(object any) (any, error) {
		whole, ok := object.(*corev1.Node)
		if !ok {
			return object, nil
		}
		changed()
		return &storedNode{metav1.ObjectMeta{Name: whole.Name}, fleet.FromObject(whole)}, nil
	}))}
	s.lastGap.Store(new(time.Time))
	return s
}

// Replace implements cache.ReflectorStore.
func (s *nodeStore) Replace(nodes []any, resourceVersion string) error {
	err := s.Indexer.Replace(nodes, resourceVersion)
	if err == nil {
		s.listed.Store(true)
	}
	return err
}

// IsWatchListSemanticsUnSupported has the reflector list first, so that an open watch means a complete store.
func (*nodeStore) IsWatchListSemanticsUnSupported() bool { return true }

// follow runs until ctx ends, and calls opened for each new watch.
func (s *nodeStore) follow(ctx context.Context, nodes typedcorev1.NodeInterface, opened func()) {
	resumes := false
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return listSlim(ctx, nodes, o)
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			events, err := nodes.Watch(ctx, o)
			if err != nil {
				return nil, err
			}
			if resumes {
				s.noteGap()
			}
			resumes = true
			open := &nodeWatch{events, s}
			s.watch.Store(open)
			opened()
			return open, nil
		},
	}, s)
	// New nodes wait while there is no watch, so the usual back-off of up to a minute is too long.
	cache.NewReflectorWithOptions(source, &corev1.Node{}, s, cache.ReflectorOptions{
		Name: "nodes", Backoff: &wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 4, Jitter: 0.5},
	}).RunWithContext(ctx)
}

// A nodeWatch is stopped by the reflector as soon as it ends.
type nodeWatch struct {
	watch.Interface
	store *nodeStore
}

func (w *nodeWatch) Stop() {
	w.store.watch.CompareAndSwap(w, nil)
	w.Interface.Stop()
}

// listSlim reads one small page, and drops the bulk of each Node at once. Left alone, a reflector
// asks for all Nodes in one reply, which at 5,000 takes over 100 MB to decode.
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
