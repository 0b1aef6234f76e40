package values

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider/static"
)

// A plan serves the Nodes outside AWS. Each has ranges, unless it needs more than a range gives.
type plan struct {
	*evidence
	nodes []fleet.Node
	// anyName is set if no Node is left to AWS.
	anyName  bool
	networks []netip.Prefix
	floating []netip.Addr
	// listed has the static entries, by node name.
	listed map[string]static.Entry
}

func (p *Proposal) newPlan(nodes []fleet.Node, anyName bool, known *evidence) *plan {
	hosts := &plan{evidence: known, nodes: nodes, anyName: anyName, floating: known.floating(len(nodes)), listed: map[string]static.Entry{}}
	hosts.networks = slices.DeleteFunc(agreed(nodes, networksOf), func(network netip.Prefix) bool {
		return known.hasService(network) || !known.mayHaveHosts(network.Addr())
	})
	slices.SortFunc(hosts.networks, netip.Prefix.Compare)
	p.domains = append(p.domains, agreed(nodes, domainsOf)...)
	if len(hosts.floating) > 0 {
		p.policy = append(p.policy, comment("Addresses that Nodes share, or that move between the control-plane hosts."), "floatingAddresses: "+value(hosts.floating))
	}
	return hosts
}

func networksOf(node *fleet.Node) (networks []netip.Prefix) {
	for _, addr := range believedAddresses(node) {
		network, private := privateNetwork(addr)
		if private && slices.Contains(node.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: addr.String()}) {
			networks = append(networks, network)
		}
	}
	return networks
}

// domainsOf returns the domains that a Node lists after its own first label, as a cloud controller may have it do.
func domainsOf(node *fleet.Node) (domains []string) {
	names, _ := listedBy(node)
	for _, name := range names {
		if domain, own := strings.CutPrefix(name, machine.FirstLabel(node.Name)+"."); own && machine.ValidName(domain) {
			domains = append(domains, domain)
		}
	}
	return domains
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

// ranges gives every name the private networks that the nodes share, and each node alone its addresses outside those.
func (h *plan) ranges() (lines []string) {
	// No pattern can stand for a name that no certificate can have.
	nodes := slices.DeleteFunc(slices.Clone(h.nodes), func(n fleet.Node) bool { return !machine.ValidName(n.Name) })
	if len(h.networks) > 0 && len(nodes) > 0 {
		lines = append(lines,
			comment("Each private /24 or /64 in which a control-plane Node has an InternalIP, or two workers have their first."),
			comment("A node can get any free address in these, so keep out other servers. Add the networks of future nodes."))
		if slices.ContainsFunc(h.networks, func(network netip.Prefix) bool { return h.inServiceRange(network.Addr()) }) {
			lines = append(lines, comment("The Service range takes in the hosts' network, where no Service has an address now. A node could pose as one that gets one."))
		}
		names := []string{"*"}
		if !h.anyName {
			names = namesOf(nodes)
			lines = append(lines, comment("These Nodes do not look like EC2 instances. Use a pattern, such as rack*, to cover future ones."))
		}
		lines = append(lines, "- nodeNames: "+value(names), "  cidrs: "+value(h.networks))
	}
	var single []string
	for i := range nodes {
		_, isListed := h.listed[nodes[i].Name]
		if own := h.ownAddresses(&nodes[i]); len(own) > 0 && !isListed {
			single = append(single, "- nodeNames: "+value([]string{nodes[i].Name}), "  cidrs: "+value(own))
		}
	}
	if len(single) > 0 {
		lines = append(lines,
			comment("Addresses that are public, or in no network that the nodes share. A new node at such an address needs an entry too."),
			comment("Only each node itself says that these are its own, so check them."))
	}
	return append(lines, single...)
}

// ownAddresses returns what a node may have besides the shared networks.
func (h *plan) ownAddresses(node *fleet.Node) (own []netip.Prefix) {
	believed := believedAddresses(node)
	for _, addr := range h.addressesOf(node) {
		wanted := slices.Contains(believed, addr) || slices.Contains(h.floating, addr)
		anothers := h.services[addr] != "" || (!node.ControlPlane && slices.Contains(h.endpoints.IPs, addr))
		if wanted && !anothers && addr.IsGlobalUnicast() && h.mayHaveHosts(addr) && !policy.InAny(h.networks, addr) {
			own = append(own, alone(addr))
		}
	}
	return own
}

// addressesOf returns what a node lists. A control-plane host may come to list any floating address that another does.
func (h *plan) addressesOf(node *fleet.Node) []netip.Addr {
	_, addrs := listedBy(node)
	for _, addr := range h.floating {
		moves := slices.ContainsFunc(h.listers[addr], func(n *fleet.Node) bool { return n.ControlPlane })
		if node.ControlPlane && moves && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
