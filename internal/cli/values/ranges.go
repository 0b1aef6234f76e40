package values

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// proposeRanges gives every name the private networks that the nodes share, and each node alone its addresses outside those.
func (p *Proposal) proposeRanges(nodes []fleet.Node, anyName bool) {
	if len(nodes) == 0 {
		return
	}
	networks := sharedNetworks(nodes)
	var entries []string
	if len(networks) > 0 {
		entries = append(entries,
			comment("Each private /24 or /64 in which a control-plane Node has an InternalIP, or two workers have their first."),
			comment("A node can get any free address in these, so keep out other servers. Add the networks of future nodes."))
		names := []string{"*"}
		if !anyName {
			names = namesOf(nodes)
			entries = append(entries, comment("These Nodes do not look like EC2 instances. Use a pattern, such as rack*, to cover future ones."))
		}
		entries = append(entries, "- nodeNames: "+value(names), "  cidrs: "+value(networks))
	}
	var single []string
	for i := range nodes {
		if own := p.ownAddresses(&nodes[i], networks); len(own) > 0 {
			single = append(single, "- nodeNames: "+value([]string{nodes[i].Name}), "  cidrs: "+value(own))
		}
	}
	if len(single) > 0 {
		entries = append(entries,
			comment("Addresses that are public, or in no network that the nodes share. A new node at such an address needs an entry too."),
			comment("Only each node itself says that these are its own, so check them."))
	}
	entries = append(entries, single...)
	if len(entries) == 0 {
		p.miss(&p.top, "no Node lists an IP address that another host could dial, so write machines.ranges or machines.static yourself")
	}
	p.machines = append(p.machines, under("ranges", entries)...)
}

func namesOf(nodes []fleet.Node) (names []string) {
	for i := range nodes {
		names = append(names, nodes[i].Name)
	}
	return names
}

// sharedNetworks returns the networks for which there is more than one worker's word.
func sharedNetworks(nodes []fleet.Node) (shared []netip.Prefix) {
	witness := map[netip.Prefix]string{}
	for i := range nodes {
		node := &nodes[i]
		for _, addr := range believedAddresses(node) {
			network, private := privateNetwork(addr)
			if !private || !slices.Contains(node.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: addr.String()}) {
				continue
			}
			if other, seen := witness[network]; node.ControlPlane || (seen && other != node.Name) {
				shared = append(shared, network)
			}
			witness[network] = node.Name
		}
	}
	slices.SortFunc(shared, netip.Prefix.Compare)
	return slices.Compact(shared)
}

// privateNetwork returns the /24 or /64 around an address. Around a public one, the neighbours are usually someone else's.
func privateNetwork(addr netip.Addr) (_ netip.Prefix, private bool) {
	bits := 64
	if addr.Is4() {
		bits = 24
	}
	network := netip.PrefixFrom(addr, bits).Masked()
	// The manual's examples use this one, which is not routed on the internet either.
	examples := netip.MustParsePrefix("192.0.2.0/24")
	return network, addr.IsPrivate() || network == examples
}

// believedAddresses returns all the addresses of a control-plane Node, and of a worker only those at which verifiers dial it.
func believedAddresses(node *fleet.Node) []netip.Addr {
	if node.ControlPlane {
		_, addrs := node.Listed()
		return addrs
	}
	return slices.DeleteFunc(node.Dialled(), func(addr netip.Addr) bool {
		// A worker could list more under types of its own making.
		return !slices.ContainsFunc(node.Addresses, func(a corev1.NodeAddress) bool {
			return (a.Type == corev1.NodeInternalIP || a.Type == corev1.NodeExternalIP) && a.Address == addr.String()
		})
	})
}

// ownAddresses returns what a node needs besides networks, and says what it lists that is not proposed.
func (p *Proposal) ownAddresses(node *fleet.Node, networks []netip.Prefix) (own []netip.Prefix) {
	believed := believedAddresses(node)
	var local, further []string
	_, listed := node.Listed()
	slices.SortFunc(listed, netip.Addr.Compare)
	for _, addr := range slices.Compact(listed) {
		switch {
		case !addr.IsGlobalUnicast():
			local = append(local, addr.String())
		case slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(addr) }):
		case slices.Contains(believed, addr):
			own = append(own, netip.PrefixFrom(addr, addr.BitLen()))
		default:
			further = append(further, addr.String())
		}
	}
	if len(local) > 0 {
		p.miss(&p.top, "%s lists %s, which no other host can dial, so give its kubelet --node-ip", node.Name, text.List(local, 3))
	}
	if len(further) > 0 {
		p.miss(&p.top, "%s also lists %s, so add to machines.ranges those that you know to be its own", node.Name, text.List(further, 8))
	}
	return own
}
