package rotation

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// exclusions returns what a cross certificate must exclude, so that the new CA's key cannot pose as the API server.
// That is every name and address of the API server, but for those that a control-plane host, the server,
// an add-on or the operator needs. What a worker lists has no part in it.
func (s *Steps) exclusions(ctx context.Context, allowed []string, plan *pb.Plan) policy.Names {
	facts := s.Cluster.Facts(policy.Orders{}, s.Now())
	excluded := s.serviceNames(facts, plan)
	others := constraintsFor(facts.APIServer, excluded)
	if len(others.Strings()) == 0 {
		return excluded
	}
	if s.API == nil {
		plans.Note(plan, "With no Kubernetes API, the control-plane hosts are unknown, so the new CA can pose as the API server at %s.", text.List(others.Strings(), 10))
		return excluded
	}
	needed, err := s.controlPlaneNames(ctx)
	if err != nil {
		plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "control plane", "the cross certificate must allow its hosts' names, which are unknown: "+err.Error(),
			"try again; if that host is gone, delete its Node")
		return excluded
	}
	s.addConfigured(&needed, allowed)
	s.addListedWorkers(&needed, facts)
	var open []string
	for _, domain := range others.DNS {
		if slices.ContainsFunc(needed.DNS, func(name string) bool { return excludes(domain, name) }) {
			open = append(open, asInCertificate(domain))
		} else {
			excluded.DNS = append(excluded.DNS, domain)
		}
	}
	for _, addr := range others.IPs {
		if slices.Contains(needed.IPs, addr) {
			open = append(open, addr.String())
		} else {
			excluded.IPs = append(excluded.IPs, addr)
		}
	}
	if len(open) > 0 {
		plans.Note(plan, "Kubelets or add-ons need names at or below %s, so the cross certificate cannot exclude those, although the API server has them.", text.List(open, 10))
	}
	return excluded
}

// serviceNames are those by which Pods reach the API server. No kubelet has them, so they are always excluded.
func (s *Steps) serviceNames(facts *policy.Facts, plan *pb.Plan) policy.Names {
	names := policy.Names{DNS: []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}}
	for _, name := range facts.APIServer.DNS {
		if strings.HasPrefix(name, "kubernetes.default.svc.") && !slices.Contains(names.DNS, name) {
			names.DNS = append(names.DNS, name)
		}
	}
	for _, prefix := range slices.Concat(facts.ServiceCIDRs, s.Config.Policy.ServiceCIDRs) {
		addr := policy.APIServiceIn(prefix)
		if !slices.Contains(names.IPs, addr) {
			names.IPs = append(names.IPs, addr)
		}
	}
	switch {
	case len(names.IPs) > 0:
	case s.API != nil:
		plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "services", "the API server's Service address is unknown, so the cross certificate cannot exclude it",
			"wait for the Kubernetes API, or set policy.serviceCIDRs")
	default:
		plans.Note(plan, "The cross certificate excludes the API server's Service names but not its address; policy.serviceCIDRs would supply that.")
	}
	return names
}

// constraintsFor turns a certificate's names into name constraints, less those in have.
func constraintsFor(names, have policy.Names) (more policy.Names) {
	for _, name := range names.DNS {
		domain, ok := constraintFor(name)
		if ok && !slices.Contains(have.DNS, domain) && !slices.Contains(more.DNS, domain) {
			more.DNS = append(more.DNS, domain)
		}
	}
	for _, addr := range names.IPs {
		if !slices.Contains(have.IPs, addr) && !slices.Contains(more.IPs, addr) {
			more.IPs = append(more.IPs, addr)
		}
	}
	return more
}

// constraintFor has no wildcard to use, so it gives a leading dot, which stands for all the names below a domain.
// It fails for a name that no client could dial, which would make the certificate unreadable.
func constraintFor(name string) (domain string, ok bool) {
	name = strings.TrimSuffix(strings.ToLower(name), ".")
	name, wild := strings.CutPrefix(name, "*.")
	unfit := func(label string) bool {
		return label == "" || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != ""
	}
	if slices.ContainsFunc(strings.Split(name, "."), unfit) {
		return "", false
	}
	if wild {
		return "." + name, true
	}
	return name, true
}

func asInCertificate(domain string) string {
	if strings.HasPrefix(domain, ".") {
		return "*" + domain
	}
	return domain
}

// excludes follows RFC 5280, under which a constraint also covers every name below it.
func excludes(domain, name string) bool {
	return name == domain || strings.HasSuffix(name, "."+strings.TrimPrefix(domain, "."))
}

// controlPlaneNames returns all that the certificates of control-plane kubelets may have. A kubelet cannot give its Node that label.
func (s *Steps) controlPlaneNames(ctx context.Context) (own policy.Names, _ error) {
	nodes, err := fleet.List(ctx, s.API.Client)
	if err != nil {
		return own, err
	}
	for i := range nodes {
		node := &nodes[i]
		if !node.ControlPlane {
			continue
		}
		names, addrs := node.Listed()
		own.DNS = slices.Concat(own.DNS, names, []string{node.Name})
		own.IPs = append(own.IPs, addrs...)
		// An agent's certificate has all that the machine's source gives it, such as a public address that the Node does not list.
		m, source, err := s.Machines.Find(ctx, node.Name)
		switch {
		case err == nil:
			own.DNS = append(own.DNS, m.AllNames()...)
			own.IPs = append(own.IPs, m.Primary...)
		case source != "" && refusal.From(err).Retry > 0:
			return own, fmt.Errorf("%s: %w", node.Name, err)
		}
	}
	return own, nil
}

// addConfigured adds what the operator has named, and the names of the server's other certificates.
func (s *Steps) addConfigured(needed *policy.Names, allowed []string) {
	// Any control-plane kubelet may come to list one of these.
	needed.IPs = append(needed.IPs, s.Config.Policy.FloatingAddresses...)
	needed.DNS = append(needed.DNS, policy.ServerName)
	for _, addon := range s.Config.Addons {
		needed.DNS = append(needed.DNS, policy.AddonNames(addon.Service).DNS...)
	}
	for _, name := range allowed {
		if addr, err := netip.ParseAddr(name); err == nil {
			needed.IPs = append(needed.IPs, addr.Unmap())
		} else {
			needed.DNS = append(needed.DNS, strings.ToLower(name))
		}
	}
}

// addListedWorkers is for installers that put every host in the API server's certificate.
func (s *Steps) addListedWorkers(needed *policy.Names, facts *policy.Facts) {
	rules := s.Config.Rules()
	for _, entry := range s.Config.Machines.Static {
		own := rules.ListedWorkersOwn(entry.Machine(), facts)
		needed.IPs = append(needed.IPs, own.IPs...)
		// A name that is only below one of the API server's must not lift that one's exclusion.
		needed.DNS = append(needed.DNS, slices.DeleteFunc(own.DNS, func(name string) bool { return !slices.Contains(facts.APIServer.DNS, name) })...)
	}
}

// excludedBy returns what a rehearsed cross certificate excludes, so that the real one is the one that was tried.
func excludedBy(cross *x509.Certificate) policy.Names {
	names := policy.Names{DNS: cross.ExcludedDNSDomains}
	for _, excluded := range cross.ExcludedIPRanges {
		addr, _ := netip.AddrFromSlice(excluded.IP) // it was made from one
		names.IPs = append(names.IPs, addr)
	}
	return names
}
