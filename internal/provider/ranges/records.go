package ranges

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/hold"
	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

const (
	// signingDelay covers the time from a decision to its signature.
	signingDelay = time.Minute
	// reportLag is how long a Node can seem Ready at an address that its machine has left.
	reportLag = 2 * time.Minute
	// formerMemory is how long a name stays out of the ranges once it has no Node. Autoscaling makes new names without end.
	formerMemory = 60 * 24 * time.Hour
	// maxBars bounds a record. A node that has this many is barred from every address that it does not hold.
	maxBars = 64
)

// certify counts a claim's addresses against the node for as long as their certificate will live.
func certify(record *noderecord.Record, claim *machine.Claim) error {
	maps.DeleteFunc(record.Certified, func(_ netip.Addr, expires time.Time) bool { return claim.Now.After(expires) })
	expires := claim.Now.Add(claim.Lifetime + signingDelay).UTC().Truncate(time.Second)
	for _, addr := range claim.IPs {
		if expires.After(record.Certified[addr]) {
			record.Certified[addr] = expires
		}
	}
	counts := map[string]int{}
	for addr := range record.Certified {
		counts[family(addr)]++
	}
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		if counts[name] > machine.MaxCertified {
			return refusal.New(refusal.TooManyAddresses, "%s would have live certificates for %d %s addresses of its ranges, and the limit is %d", record.Node, counts[name], name, machine.MaxCertified).
				Advise("If its address really changes that often, run `kubelet-ca nodes release " + record.Node + "`. If not, deny it.")
		}
	}
	return nil
}

// Count has the addresses of another signer's certificate count against a node until that expires.
// It never shortens a time, or a brief certificate would hide a long one.
func (i *Inventory) Count(ctx context.Context, node string, addrs []netip.Addr, until time.Time) error {
	if len(i.matching(node)) == 0 {
		return nil
	}
	record, err := i.Records.Get(ctx, node)
	if err != nil {
		return err
	}
	changed := false
	for _, addr := range addrs {
		if expires, claimed := record.Certified[addr]; claimed && until.After(expires) {
			record.Certified[addr] = until.UTC()
			changed = true
		}
	}
	if !changed {
		return nil
	}
	return i.Records.Put(ctx, record)
}

func family(addr netip.Addr) string {
	if addr.Is4() {
		return "IPv4"
	}
	return "IPv6"
}

// bar notes that a node lists an address which another holds, if the holder is Ready. It reports whether that is new.
func (i *Inventory) bar(record *noderecord.Record, h hold.Hold, terms machine.Terms) bool {
	holder, _ := i.Nodes.Node(h.Node)
	_, known := record.Barred[h.Address]
	if known || holder.ReadySince.IsZero() || terms.Denied(h.Node) || len(record.Barred) >= maxBars {
		return false
	}
	record.Barred[h.Address] = noderecord.Bar{Holder: h.Node, HolderUID: h.UID, Since: terms.Now.UTC()}
	return true
}

// lifted reports whether the holder has turned out to be the one in the wrong: it is denied, or it had moved or died already and its Node lagged.
func (i *Inventory) lifted(addr netip.Addr, bar noderecord.Bar, terms machine.Terms) bool {
	if terms.TakenOver(bar.Holder) {
		return false
	}
	if terms.Denied(bar.Holder) {
		return true
	}
	holder, found := i.Nodes.Node(bar.Holder)
	if !found || holder.UID != bar.HolderUID || terms.Now.Sub(bar.Since) > reportLag {
		return false
	}
	moved := !lists(&holder, addr) && len(i.matching(holder.Name).listedBy(&holder)) > 0
	died := holder.Silent && holder.LastHeard.Before(bar.Since)
	return moved || died
}

func (i *Inventory) checkNotBarred(record *noderecord.Record, addr netip.Addr, terms machine.Terms) error {
	advice := "If the address is really its own now, run `kubelet-ca nodes release " + record.Node + "`. If not, deny it."
	if bar, barred := record.Barred[addr]; barred && !i.lifted(addr, bar, terms) {
		return refusal.New(refusal.AddressHeld, "the Node %s listed the address %s while %s held it and was Ready, so it does not inherit it", record.Node, addr, bar.Holder).
			Advise(advice + " " + ifItFloats)
	}
	if len(record.Barred) >= maxBars {
		return refusal.New(refusal.AddressHeld, "the Node %s has listed %d addresses that Ready nodes held, so it gets no new one", record.Node, maxBars).Advise(advice)
	}
	return nil
}

// Exclude keeps a range from ever answering for a name that a stronger source gives to m, once that source has forgotten it.
func (i *Inventory) Exclude(ctx context.Context, node string, m *machine.Machine, now time.Time) error {
	if len(i.matching(node)) == 0 {
		return nil
	}
	record, err := i.Records.Get(ctx, node)
	if err == nil && (record.Former == nil || record.Former.ID != m.ID) {
		record.Former = &noderecord.Former{Source: m.Source, ID: m.ID, Seen: now.UTC()}
		err = i.Records.Put(ctx, record)
	}
	if err != nil {
		return noderecord.Unavailable(err)
	}
	return nil
}

// checkNoFormer lets a name pass to a range if the operator has taken its source out of the config.
func (i *Inventory) checkNoFormer(record *noderecord.Record, claim *machine.Claim) error {
	switch former := record.Former; {
	case former == nil, claim.Extends:
		return nil
	case claim.Denied(former.ID):
		return refusal.New(refusal.NodeDenied, "an operator has denied certificates to %s", former.ID)
	case slices.Contains(i.Stronger, former.Source):
		return refusal.New(refusal.MachineNotListed, "%s was the machine %s, which the source %s no longer lists", record.Node, former.ID, former.Source).
			Advise("If it is now a machine of a range, run `kubelet-ca nodes release " + record.Node + "`.")
	}
	return nil
}
