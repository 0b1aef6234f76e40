package cluster

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// A nodeStore follows the Nodes.
type nodeStore struct {
	nodeIndex
	// changed is called when Nodes are listed, added or updated.
	changed func()
	listed  atomic.Bool
	// listings counts the times that all Nodes were listed, or their watch was mended. broken is set from the end of a watch until the next.
	listings atomic.Uint64
	broken   atomic.Bool
	// moved fires when a Node is added or deleted, or its addresses or its readiness change.
	moved    loop.Signal
	changes  changeLog
	departed departures
}

// A slimNode is what the reflector keeps of a Node while it lists them.
type slimNode struct{ fleet.Node }

// GetObjectMeta gives the reflector its key. An ObjectMeta of its own would double the size of each.
func (n *slimNode) GetObjectMeta() metav1.Object { return &metav1.ObjectMeta{Name: n.Name} }

// GetObjectKind implements runtime.Object.
func (*slimNode) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }

// DeepCopyObject implements runtime.Object.
func (n *slimNode) DeepCopyObject() runtime.Object {
	copied := *n
	copied.Addresses = slices.Clone(n.Addresses)
	return &copied
}

// reduce returns what is kept of an object from the reflector, which has checked that it is a Node.
func reduce(object any) *slimNode {
	if slim, ok := object.(*slimNode); ok {
		return slim
	}
	whole, _ := object.(*corev1.Node)
	return &slimNode{fleet.FromObject(whole)}
}

// Replace implements cache.ReflectorStore. A Node that a new list lacks was deleted while the watch was broken.
func (s *nodeStore) Replace(objects []any, _ string) error {
	nodes := make([]*fleet.Node, len(objects))
	listed := make(map[string]bool, len(objects))
	for i, object := range objects {
		nodes[i] = &reduce(object).Node
		listed[nodes[i].Name] = true
	}
	for _, n := range s.all() {
		if !listed[n.Name] {
			s.departed.add(n)
		}
	}
	s.replace(nodes)
	s.changed()
	s.listed.Store(true)
	s.broken.Store(false)
	s.doubt()
	return nil
}

// doubt has all that the server stores in the cluster read again.
func (s *nodeStore) doubt() {
	s.listings.Add(1)
	s.changes.addAll()
	s.moved.Fire()
}

// Add implements cache.ReflectorStore.
func (s *nodeStore) Add(object any) error { return s.Update(object) }

// Update implements cache.ReflectorStore.
func (s *nodeStore) Update(object any) error {
	after := &reduce(object).Node
	before := cmp.Or(s.put(after), &fleet.Node{})
	s.changed()
	sameState := before.ReadySince.Equal(after.ReadySince) && before.Silent == after.Silent
	if before.Name == "" || before.UID != after.UID || !slices.Equal(before.Addresses, after.Addresses) || !sameState {
		s.changes.add(before, after)
		s.moved.Fire()
	}
	return nil
}

// Delete implements cache.ReflectorStore.
func (s *nodeStore) Delete(object any) error {
	last, found := s.named(reduce(object).Name)
	if !found {
		return nil
	}
	s.departed.add(&last)
	s.delete(last.Name)
	s.changes.add(&last)
	s.moved.Fire()
	return nil
}

// Resync implements cache.ReflectorStore.
func (*nodeStore) Resync() error { return nil }

// Transformer implements cache.TransformingStore, so that the reflector never holds all Nodes whole.
func (*nodeStore) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return reduce(object), nil }
}

// follow runs until ctx ends.
func (s *nodeStore) follow(ctx context.Context, api *API) {
	nodes := api.Client.CoreV1().Nodes()
	follower := &Follower{
		Name: "nodes", Type: &corev1.Node{}, Store: s, Watch: nodes.Watch, Streams: api.Client, Rewound: &api.Rewound,
		List: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return listSlim(ctx, nodes, o)
		},
		Broken: func() { s.broken.Store(true) }, Resumed: s.doubt,
	}
	follower.Run(ctx)
}

// nodesInAPage is about half a megabyte, since a Node lists its images. Decoding a page takes three times that.
const nodesInAPage = 64

// listSlim reads one small page, and drops the bulk of each Node at once. Left alone, a reflector
// that cannot stream asks for all Nodes in one reply, which at 5,000 takes over 100 MB to decode.
func listSlim(ctx context.Context, nodes typedcorev1.NodeInterface, o metav1.ListOptions) (runtime.Object, error) {
	page, err := nodes.List(ctx, metav1.ListOptions{Limit: nodesInAPage, Continue: o.Continue})
	if err != nil {
		return nil, err
	}
	slim := &metainternalversion.List{ListMeta: page.ListMeta}
	for i := range page.Items {
		slim.Items = append(slim.Items, reduce(&page.Items[i]))
	}
	return slim, nil
}
