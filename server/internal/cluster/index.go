package cluster

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
)

// A nodeIndex holds the Nodes, which are replaced and never changed. client-go's indexer has
// a map for each key, which takes more memory than the Nodes do. The zero value is empty.
type nodeIndex struct {
	mu     sync.RWMutex
	byName map[string]*fleet.Node
	// byAddress has each address that a Node lists, and byLabel the first label of its name.
	byAddress           index[netip.Addr]
	byLabel, byInstance index[string]
}

// An index has the Nodes that share each key.
type index[K comparable] map[K][]*fleet.Node

func (x index[K]) add(n *fleet.Node, keys ...K) {
	for _, key := range keys {
		if sharers := x[key]; len(sharers) == 0 || sharers[len(sharers)-1] != n { // a Node may list an address twice
			x[key] = append(sharers, n)
		}
	}
}

func (x index[K]) remove(n *fleet.Node, keys ...K) {
	for _, key := range keys {
		x[key] = slices.DeleteFunc(x[key], func(other *fleet.Node) bool { return other == n })
		if len(x[key]) == 0 {
			delete(x, key)
		}
	}
}

// replace leaves only these Nodes.
func (x *nodeIndex) replace(nodes []*fleet.Node) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.clear()
	for _, n := range nodes {
		x.remove(n.Name)
		x.add(n)
	}
}

// put returns the Node that had the name before, or nil.
func (x *nodeIndex) put(n *fleet.Node) *fleet.Node {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.byName == nil {
		x.clear()
	}
	before := x.remove(n.Name)
	x.add(n)
	return before
}

func (x *nodeIndex) delete(name string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.remove(name)
}

func (x *nodeIndex) clear() {
	x.byName = map[string]*fleet.Node{}
	x.byAddress = index[netip.Addr]{}
	x.byLabel = index[string]{}
	x.byInstance = index[string]{}
}

func (x *nodeIndex) add(n *fleet.Node) {
	_, addrs := n.Listed()
	x.byName[n.Name] = n
	x.byAddress.add(n, addrs...)
	x.byLabel.add(n, machine.FirstLabel(n.Name))
	if n.InstanceID != "" {
		x.byInstance.add(n, n.InstanceID)
	}
}

func (x *nodeIndex) remove(name string) *fleet.Node {
	n := x.byName[name]
	if n == nil {
		return nil
	}
	_, addrs := n.Listed()
	delete(x.byName, name)
	x.byAddress.remove(n, addrs...)
	x.byLabel.remove(n, machine.FirstLabel(name))
	x.byInstance.remove(n, n.InstanceID)
	return n
}

func (x *nodeIndex) named(name string) (fleet.Node, bool) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if n := x.byName[name]; n != nil {
		return *n, true
	}
	return fleet.Node{}, false
}

func (x *nodeIndex) all() []*fleet.Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return slices.AppendSeq(make([]*fleet.Node, 0, len(x.byName)), maps.Values(x.byName))
}

func (x *nodeIndex) listing(addr netip.Addr) []fleet.Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return copies(x.byAddress[addr])
}

func (x *nodeIndex) labelled(label string) []fleet.Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return copies(x.byLabel[label])
}

func (x *nodeIndex) ofInstance(id string) []fleet.Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return copies(x.byInstance[id])
}

// dialledAt returns the machines' Nodes that verifiers reach at an address.
func (x *nodeIndex) dialledAt(addr netip.Addr) []fleet.Node {
	return slices.DeleteFunc(x.listing(addr), func(n fleet.Node) bool { return !n.Machine || !slices.Contains(n.Dialled(), addr) })
}

func copies(nodes []*fleet.Node) []fleet.Node {
	copied := make([]fleet.Node, len(nodes))
	for i, n := range nodes {
		copied[i] = *n
	}
	return copied
}
