package policy

import (
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// AllNodes stands for every node in a waiver.
const AllNodes = "*"

// Orders are an operator's exceptions. Their JSON is part of the keyset's format.
type Orders struct {
	// Allowed nodes may have one certificate without a key proof, until their order ends.
	Allowed []Order `json:"allowed,omitempty"`
	Denied  []Order `json:"denied,omitempty"`
}

// An Order concerns the machine that has Node among its names.
type Order struct {
	Node  string    `json:"node"`
	By    string    `json:"by"`
	Until time.Time `json:"until,omitzero"`
}

// takenOver begins the By of a denial that the server made itself.
const takenOver = "takeover by "

// Takeover is the denial of a name for which requester got a client certificate while its node was in use.
func Takeover(node, requester string) Order { return Order{Node: node, By: takenOver + requester} }

// IsTakeover reports whether the server made a denial itself.
func (o Order) IsTakeover() bool { return strings.HasPrefix(o.By, takenOver) }

// expelled begins the By of a denial that goes with a ban in Kubernetes.
const expelled = "expulsion by "

// Expulsion is the denial of a node that admin has expelled.
func Expulsion(node, admin string) Order { return Order{Node: node, By: expelled + admin} }

// IsExpulsion reports whether a denial goes with a ban in Kubernetes.
func (o Order) IsExpulsion() bool { return strings.HasPrefix(o.By, expelled) }

// Expels reports whether a node was expelled by that name.
func (o Orders) Expels(node string) bool {
	return slices.ContainsFunc(o.Denied, func(order Order) bool { return order.Node == node && order.IsExpulsion() })
}

// CheckDenied refuses a node that is denied under any of its names.
func (o Orders) CheckDenied(names []string) error {
	i := slices.IndexFunc(o.Denied, func(order Order) bool { return slices.Contains(names, order.Node) })
	if i < 0 {
		return nil
	}
	node := o.Denied[i].Node
	if o.Expels(node) {
		return refusal.New(refusal.NodeDenied, "an operator has expelled the node %s from this cluster", node).
			Advise("Give a new machine another name. `kubelet-ca nodes allow " + node + "` lifts the ban, but for whoever has the old node's keys too.")
	}
	if requester, taken := strings.CutPrefix(o.Denied[i].By, takenOver); taken {
		return refusal.New(refusal.NodeDenied, "%s got a client certificate for the name of the Node %s while that was in use", requester, node).
			Advise("If that was the node itself joining again, run `kubelet-ca nodes allow " + node + "`. If not, see \"A token took a node's name\" in docs/runbooks.md.")
	}
	return refusal.New(refusal.NodeDenied, "an operator has denied certificates to %s", node)
}

// CheckMachine refuses a machine that is denied. Its Node may have a domain that no source knows, such as DHCP's, and a denial by that name counts too.
func (o Orders) CheckMachine(m *machine.Machine) error {
	names := m.OrderNames()
	for _, order := range o.Denied {
		if m.HasAssignedLabel(order.Node) {
			names = append(names, order.Node)
		}
	}
	return o.CheckDenied(names)
}

// Denies reports whether an operator has denied a node by that name. A takeover does not count:
// whoever has a token could cause one, in order to take the node's addresses from it.
func (o Orders) Denies(node string) bool { return o.has(node, false) }

func (o Orders) has(node string, takeover bool) bool {
	return slices.ContainsFunc(o.Denied, func(order Order) bool {
		return order.Node == node && order.IsTakeover() == takeover
	})
}

// Terms returns what an inventory must know, to give certificates of a lifetime now.
func (o Orders) Terms(now time.Time, lifetime time.Duration) machine.Terms {
	return machine.Terms{Now: now, Lifetime: lifetime, Denied: o.Denies, TakenOver: func(node string) bool { return o.has(node, true) }}
}

// waivers returns when each of the waivers ends that a machine has now.
func (o Orders) waivers(m *machine.Machine, now time.Time) (ends []time.Time) {
	names := m.OrderNames()
	for _, order := range o.Allowed {
		if now.Before(order.Until) && (order.Node == AllNodes || slices.Contains(names, order.Node)) {
			ends = append(ends, order.Until)
		}
	}
	return ends
}
