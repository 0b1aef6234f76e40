package ranges

import (
	"context"
	"net/netip"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/hold"
	"github.com/kubeletca/kubelet-ca/internal/machine"
)

// standingHold returns the record of an address, and whether it is a hold that has not ended.
func (i *Inventory) standingHold(ctx context.Context, addr netip.Addr, terms machine.Terms) (_ hold.Hold, standing bool, _ error) {
	h, err := i.Holds.Get(ctx, addr)
	if err != nil || !h.Exists() {
		return h, false, err
	}
	standing, err = i.stands(ctx, h, terms)
	return h, standing, err
}

// stands reads the holder's Node afresh before it says no, since the view may be older than the hold.
func (i *Inventory) stands(ctx context.Context, h hold.Hold, terms machine.Terms) (bool, error) {
	keeps := func(node *fleet.Node) bool {
		// The limit stops a node from gathering addresses a few at a time, and then listing them all.
		listed := lists(node, h.Address) && len(entries(i.Ranges).listedBy(node)) <= machine.MaxClaimed
		return node.UID == h.UID && (listed || terms.TakenOver(h.Node))
	}
	if node, found := i.Nodes.Node(h.Node); found && keeps(&node) {
		return true, nil
	}
	node, found, err := fleet.Read(ctx, i.Holds.Client, h.Node)
	return found && keeps(&node), err
}

// sweepHolds deletes the holds that have ended, so that a node which lists such an address again has no better right to it than another.
// It returns those that stand.
func (i *Inventory) sweepHolds(ctx context.Context, terms machine.Terms) (map[netip.Addr]hold.Hold, error) {
	holds, err := i.Holds.List(ctx)
	if err != nil {
		return nil, err
	}
	kept := make(map[netip.Addr]hold.Hold, len(holds))
	for _, h := range holds {
		standing, err := i.stands(ctx, h, terms)
		if standing {
			kept[h.Address] = h
		} else if err == nil {
			err = i.Holds.End(ctx, h)
		}
		if err != nil && !apierrors.IsConflict(err) {
			return nil, err
		}
	}
	return kept, nil
}
