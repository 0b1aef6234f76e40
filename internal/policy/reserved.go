package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// checkReserved refuses names that would let a node pose as something else.
// own is what the provider itself ties to the requester, and is empty for a virtual kubelet.
func (p *Policy) checkReserved(names, own Names, facts *Facts) error {
	// kubeadm puts a control-plane host's own name and address in the API server's certificate.
	for _, name := range names.DNS {
		why := p.reservedName(name)
		isAPIServers := slices.ContainsFunc(facts.APIServer.DNS, func(san string) bool { return strings.EqualFold(san, name) })
		if why == "" && isAPIServers && !slices.Contains(own.DNS, name) {
			why = "is in the API server's certificate"
		}
		if why != "" {
			return refusal.New(refusal.NameReserved, "the name %q %s", name, why)
		}
	}
	for _, addr := range names.IPs {
		why := p.reservedAddress(addr, facts)
		if why == "" && slices.Contains(facts.APIServer.IPs, addr) && !slices.Contains(own.IPs, addr) {
			why = "is in the API server's certificate"
		}
		if why != "" {
			return refusal.New(refusal.NameReserved, "the address %s %s", addr, why)
		}
	}
	return nil
}

func hostsAPIServer(addrs []netip.Addr, facts *Facts) bool {
	return slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return slices.Contains(facts.APIServer.IPs, addr) })
}

func (p *Policy) reservedName(name string) (why string) {
	isAddon := func(s ObjectName) bool { return name == s.Name || name == s.Name+"."+s.Namespace }
	switch {
	case !machine.ValidName(name):
		return "is not a plain DNS name"
	case name == ServerName:
		return "is the kubelet-ca server's"
	case machine.FirstLabel(name) == "localhost" || strings.HasSuffix(name, ".localhost"):
		return "is a loopback name"
	case name == "kubernetes", name == "kubernetes.default", strings.Contains(name+".", ".svc."), slices.ContainsFunc(p.Addons, isAddon):
		return "is a Service's"
	case slices.ContainsFunc(p.ReservedNames, func(r Reservation) bool { return r.coversName(name) }):
		return "is reserved by the operator"
	}
	return ""
}

func (p *Policy) reservedAddress(addr netip.Addr, facts *Facts) (why string) {
	switch {
	case !addr.IsGlobalUnicast():
		return "is loopback, link-local, multicast or unspecified"
	case inAny(p.ServiceCIDRs, addr), inAny(facts.ServiceCIDRs, addr):
		return "is in the Service range"
	case slices.ContainsFunc(p.ReservedNames, func(r Reservation) bool { return r.prefix.Contains(addr) }):
		return "is reserved by the operator"
	}
	return ""
}

func inAny(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// ownNames are those that nobody but the provider chose for the machine. A name that a
// person chose counts only on a host whose address the API server's certificate lists.
func ownNames(m *machine.Machine, facts *Facts) Names {
	names := m.AssignedNames
	if hostsAPIServer(m.Primary, facts) {
		names = m.NodeNames()
	}
	return Names{DNS: slices.Concat(names, m.DNSNames), IPs: m.Primary}
}
