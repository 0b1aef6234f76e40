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
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
)

const byAddress = "address"

// A nodeStore follows the Nodes.
type nodeStore struct {
	cache.Indexer
	reduce cache.TransformFunc
	listed atomic.Bool
}

// storedNode is what the store keeps of a Node.
type storedNode struct {
	metav1.ObjectMeta
	fleet.Node
}

// newNodeStore calls changed for each Node that is added or updated.
func newNodeStore(changed func()) *nodeStore {
	reduce := func(object any) (any, error) {
		whole, ok := object.(*corev1.Node)
		if !ok {
			return object, nil
		}
		changed()
		return &storedNode{metav1.ObjectMeta{Name: whole.Name}, fleet.FromObject(whole)}, nil
	}
	return &nodeStore{reduce: reduce, Indexer: cache.NewIndexer(cache.MetaNamespaceKeyFunc, cache.Indexers{byAddress: func(object any) ([]string, error) {
		if n, ok := object.(*storedNode); ok && n.Machine {
			return dialledAddresses(&n.Node), nil
		}
		return nil, nil
	}}, cache.WithTransformer(reduce))}
}

// Replace implements cache.ReflectorStore.
func (s *nodeStore) Replace(nodes []any, resourceVersion string) error {
	err := s.Indexer.Replace(nodes, resourceVersion)
	if err == nil {
		s.listed.Store(true)
	}
	return err
}

// Transformer implements cache.TransformingStore, so that the reflector never holds all Nodes whole.
func (s *nodeStore) Transformer() cache.TransformFunc { return s.reduce }

// follow runs until ctx ends.
func (s *nodeStore) follow(ctx context.Context, client kubernetes.Interface) {
	nodes := client.CoreV1().Nodes()
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return listSlim(ctx, nodes, o)
		},
		WatchFuncWithContext: nodes.Watch,
	}, client)
	// A replica that starts during an outage cannot issue until it has listed, so the usual back-off of up to a minute is too long.
	cache.NewReflectorWithOptions(source, &corev1.Node{}, s, cache.ReflectorOptions{
		Name: "nodes", Backoff: &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Cap: 4 * time.Second, Steps: 4, Jitter: 0.5},
	}).RunWithContext(ctx)
}

// listSlim reads one small page, and drops the bulk of each Node at once. Left alone, a reflector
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
