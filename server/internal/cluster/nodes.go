package cluster

import (
	"context"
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
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// byAddress finds a machine's Node by an address at which it is dialled, or by its instance's ID.
const byAddress = "address"

// A nodeStore follows the Nodes.
type nodeStore struct {
	cache.Indexer
	reduce cache.TransformFunc
	listed atomic.Bool
	// moved fires when a Node is added or deleted, or its addresses or its readiness change.
	moved    loop.Signal
	departed departures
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
	return &nodeStore{reduce: reduce, Indexer: cache.NewIndexer(cache.MetaNamespaceKeyFunc, cache.Indexers{byAddress: func(object any) (keys []string, _ error) {
		if n, ok := object.(*storedNode); ok && n.Machine {
			for _, addr := range n.Dialled() {
				keys = append(keys, addr.String())
			}
			if n.InstanceID != "" {
				keys = append(keys, n.InstanceID)
			}
		}
		return keys, nil
	}}, cache.WithTransformer(reduce))}
}

// Replace implements cache.ReflectorStore. A Node that a new list lacks was deleted while the watch was broken.
func (s *nodeStore) Replace(nodes []any, resourceVersion string) error {
	defer s.moved.Fire()
	listed := make(map[string]bool, len(nodes))
	for _, node := range nodes {
		name, _ := cache.MetaNamespaceKeyFunc(node) // Replace refuses one that has none
		listed[name] = true
	}
	for _, stored := range s.List() {
		if n, ok := stored.(*storedNode); ok && !listed[n.Node.Name] {
			s.departed.add(&n.Node)
		}
	}
	err := s.Indexer.Replace(nodes, resourceVersion)
	if err == nil {
		s.listed.Store(true)
	}
	return err
}

// Add implements cache.ReflectorStore.
func (s *nodeStore) Add(node any) error {
	defer s.moved.Fire()
	return s.Indexer.Add(node)
}

// Update implements cache.ReflectorStore.
func (s *nodeStore) Update(node any) error {
	before, _ := s.stored(node)
	err := s.Indexer.Update(node)
	after, _ := s.stored(node)
	if !slices.Equal(before.Addresses, after.Addresses) || !before.ReadySince.Equal(after.ReadySince) {
		s.moved.Fire()
	}
	return err
}

// Delete implements cache.ReflectorStore.
func (s *nodeStore) Delete(node any) error {
	defer s.moved.Fire()
	if last, found := s.stored(node); found {
		s.departed.add(&last)
	}
	return s.Indexer.Delete(node)
}

func (s *nodeStore) stored(node any) (fleet.Node, bool) {
	object, _, _ := s.Get(node) // an in-memory store cannot fail
	if n, ok := object.(*storedNode); ok {
		return n.Node, true
	}
	return fleet.Node{}, false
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
