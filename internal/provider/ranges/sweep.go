package ranges

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/machine"
)

// Sweep brings the holds and the records into step with the Nodes, since a node need not ask for an address to lie in wait for it.
// It returns the Nodes of its ranges that have no Former.
func (i *Inventory) Sweep(ctx context.Context, terms machine.Terms) (plain []string, _ error) {
	if i.Nodes.InContact() != nil {
		return nil, nil // the view reports that
	}
	holds, err := i.sweepHolds(ctx, terms)
	if err != nil {
		return nil, err
	}
	records, err := i.Records.List(ctx)
	if err != nil {
		return nil, err
	}
	changed := map[string]*noderecord.Record{}
	for _, record := range records {
		if i.prune(record, terms) {
			changed[record.Node] = record
		}
	}
	for _, node := range i.Nodes.Nodes() {
		record := cmp.Or(records[node.Name], noderecord.New(node.Name))
		for _, addr := range entries(i.Ranges).listedBy(&node) {
			if h, held := holds[addr]; held && h.Node != node.Name && i.bar(record, h, terms) {
				changed[node.Name] = record
			}
		}
		if record.Former == nil && len(entries(i.Ranges).matching(node.Name)) > 0 {
			plain = append(plain, node.Name)
		}
	}
	// One that fails is tried again, and must not hold up the rest.
	var failure error
	for _, record := range changed {
		failure = cmp.Or(i.Records.Put(ctx, record), failure)
	}
	return plain, failure
}

// prune drops what has run out, and reports whether the record changed.
func (i *Inventory) prune(record *noderecord.Record, terms machine.Terms) (changed bool) {
	node, exists := i.Nodes.Node(record.Node)
	before := len(record.Certified) + len(record.Barred)
	maps.DeleteFunc(record.Certified, func(_ netip.Addr, expires time.Time) bool { return terms.Now.After(expires) })
	maps.DeleteFunc(record.Barred, func(addr netip.Addr, bar noderecord.Bar) bool {
		return i.lifted(addr, bar, terms) || (terms.Now.Sub(bar.Since) > terms.Lifetime && !lists(&node, addr))
	})
	changed = len(record.Certified)+len(record.Barred) < before

	switch former := record.Former; {
	case former == nil || terms.Now.Sub(former.Seen) < formerMemory/2:
	case exists || terms.Denied(former.ID):
		former.Seen = terms.Now.UTC()
		changed = true
	case terms.Now.Sub(former.Seen) > formerMemory:
		record.Former = nil
		changed = true
	}
	return changed
}
