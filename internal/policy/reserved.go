package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// checkReserved refuses names that would let a node pose as something else.
// own is what the requester may have although the API server has it too, and is empty for a virtual kubelet.
func (p *Policy) checkReserved(names Names, own ownNames, facts *Facts) error {
	whoGetsIt := "A control-plane host gets its own: one whose Node has the label node-role.kubernetes.io/control-plane."
	if own.vouched == nil {
		whoGetsIt += " If it is a worker's own, list the worker in machines.static."
	} else {
		whoGetsIt += " If it is a worker's own, take it out of that certificate."
	}
	// kubeadm puts a control-plane host's own name and address in the API server's certificate.
	for _, name := range names.DNS {
		if why := p.reservedName(name); why != "" {
			return refusal.New(refusal.NameReserved, "the name %q %s", name, why)
		}
		if slices.ContainsFunc(facts.APIServer.DNS, func(san string) bool { return strings.EqualFold(san, name) }) && !slices.Contains(own.DNS, name) {
			return refusal.New(refusal.NameReserved, "the name %q is in the API server's certificate", name).Advise(whoGetsIt)
		}
		if san, covered := wildcardFor(name, facts.APIServer.DNS); covered && !slices.Contains(own.DNS, name) && !slices.Contains(own.vouched, name) {
			return refusal.New(refusal.NameReserved, "the name %q is covered by %s, in the API server's certificate", name, san).
				Advise("If the name is that machine's, list the machine in machines.static.")
		}
	}
	for _, addr := range names.IPs {
		if why := p.reservedAddress(addr); why != "" {
			return refusal.New(refusal.NameReserved, "the address %s %s", addr, why)
		}
		if err := p.checkNoServices(addr, facts); err != nil {
			return err
		}
		if p.isAPIServers(addr, facts) && !slices.Contains(own.IPs, addr) {
			return refusal.New(refusal.NameReserved, "the address %s is in the API server's certificate", addr).
				Advise(whoGetsIt + " If it floats between control-plane hosts, list it in policy.floatingAddresses.")
		}
	}
	return nil
}

// checkNoServices lets hosts be in a Service range where the operator has listed a narrower network.
// Nothing is narrower than the API server's own Service, which is known as a range of one address, and is the first of its range.
func (p *Policy) checkNoServices(addr netip.Addr, facts *Facts) error {
	for _, services := range slices.Concat(p.ServiceCIDRs, facts.ServiceCIDRs) {
		vouches := func(hosts netip.Prefix) bool { return hosts.Contains(addr) && hosts.Bits() > services.Bits() }
		switch {
		case !services.Contains(addr):
		case addr == APIServiceIn(services):
			return refusal.New(refusal.NameReserved, "the address %s is in the Service range, where it is the API server's", addr).Advise("Give the host another address.")
		case !slices.ContainsFunc(p.HostNetworks, vouches):
			return refusal.New(refusal.NameReserved, "the address %s is in the Service range", addr).
				Advise("If hosts really are there, list their network in policy.hostNetworks. It must be narrower than " + services.String() + ".")
		}
	}
	return nil
}

// wildcardFor returns the SAN that covers a name without spelling it out. A wildcard stands for one label.
func wildcardFor(name string, sans []string) (san string, covered bool) {
	_, parent, dotted := strings.Cut(name, ".")
	san = "*." + parent
	return san, dotted && slices.ContainsFunc(sans, func(have string) bool { return strings.EqualFold(have, san) })
}

// isAPIServers takes any floating address for the API server's while its certificate has not been seen.
func (p *Policy) isAPIServers(addr netip.Addr, facts *Facts) bool {
	return slices.Contains(facts.APIServer.IPs, addr) || (p.Floats(addr) && len(facts.APIServer.DNS) == 0)
}

// Floats reports whether an address moves between hosts, so that no one of them owns it.
func (p *Policy) Floats(addr netip.Addr) bool { return slices.Contains(p.FloatingAddresses, addr) }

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

func (p *Policy) reservedAddress(addr netip.Addr) (why string) {
	switch {
	case !addr.IsGlobalUnicast():
		return "is loopback, link-local, multicast or unspecified"
	case slices.ContainsFunc(p.ReservedNames, func(r Reservation) bool { return r.prefix.Contains(addr) }):
		return "is reserved by the operator"
	}
	return ""
}

// APIServiceIn returns the address of the API server's Service in a Service range, which is the first. A range of one address is that Service.
func APIServiceIn(services netip.Prefix) netip.Addr {
	if services.IsSingleIP() {
		return services.Addr()
	}
	return services.Masked().Addr().Next()
}

// InAny reports whether one of the networks has an address.
func InAny(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// ownNames are what a machine may have although the API server has it too.
type ownNames struct {
	Names
	// vouched are known to be the machine's, so no client would dial the API server by them, though a wildcard covers them.
	vouched []string
}

func (p *Policy) ownNamesOf(m *machine.Machine, facts *Facts) (own ownNames) {
	if m.Vouched {
		own.vouched = m.AllNames()
	}
	switch {
	case runsAPIServer(m, facts):
		own.Names = Names{DNS: m.AllNames(), IPs: slices.Concat(m.Primary, m.Dialled, p.FloatingAddresses)}
	case m.ProviderAssigned:
		// This leaves out the names that a person chose.
		own.Names = Names{DNS: slices.Concat(m.AssignedNames, m.DNSNames), IPs: m.Primary}
	case m.Vouched && len(facts.APIServerHosts) > 0:
		own.Names = p.ListedWorkersOwn(m, facts)
	}
	return own
}

// ListedWorkersOwn is for installers that put every host in the API server's certificate. It leaves out
// what a slip in the list could add: a name of another host, and an address at which an API server is or may be.
func (p *Policy) ListedWorkersOwn(m *machine.Machine, facts *Facts) (own Names) {
	for _, name := range m.AllNames() {
		if machine.FirstLabel(name) == machine.FirstLabel(m.ID) {
			own.DNS = append(own.DNS, name)
		}
	}
	for _, addr := range m.Primary {
		if !p.Floats(addr) && !slices.Contains(facts.APIServerHosts, addr) {
			own.IPs = append(own.IPs, addr)
		}
	}
	return own
}

// runsAPIServer needs more evidence the less the machine's source proves. A node of a range reports its own addresses,
// and so may the guest of a Machine.
func runsAPIServer(m *machine.Machine, facts *Facts) bool {
	named := slices.ContainsFunc(m.NodeNames(), func(name string) bool { return slices.Contains(facts.APIServer.DNS, name) })
	proven := m.ProviderAssigned || (named && m.Vouched)
	return m.ControlPlane || (proven && hostsAPIServer(m.Primary, facts))
}
