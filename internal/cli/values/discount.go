package values

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

// ec2Name matches the names that EC2 makes from a private address and from a public one.
var ec2Name = regexp.MustCompile(`^(?:ip|ec2)-(\d+-\d+-\d+-\d+)\.(?:(?:[a-z0-9-]+\.compute|ec2)\.internal|(?:[a-z0-9-]+\.compute|compute-1)\.amazonaws\.com)$`)

// discounted returns the cluster without those names and addresses of workers for which there is more than their own word.
// If a range serves a worker there, an entry gives it nothing else that a range would refuse.
func (h *plan) discounted() *doctor.Snapshot {
	snapshot := &doctor.Snapshot{Nodes: slices.Clone(h.Nodes), Facts: h.Facts}
	for i := range snapshot.Nodes {
		node := &snapshot.Nodes[i]
		believed := believedAddresses(node)
		node.Addresses = slices.DeleteFunc(slices.Clone(node.Addresses), func(a corev1.NodeAddress) bool { return isEC2NameOf(a.Address, believed) })
		// An entry vouches for this name, whether or not the Node lists it.
		node.Addresses = append(node.Addresses, corev1.NodeAddress{Type: corev1.NodeHostName, Address: node.Name})
	}
	labels, addresses := h.workersInCertificate()
	cert := &snapshot.Facts.APIServer
	cert.DNS = slices.DeleteFunc(slices.Clone(cert.DNS), func(name string) bool { return labels[machine.FirstLabel(strings.ToLower(name))] })
	cert.IPs = slices.DeleteFunc(slices.Clone(cert.IPs), func(addr netip.Addr) bool { return addresses[addr] })
	return snapshot
}

func isEC2NameOf(name string, addrs []netip.Addr) bool {
	match := ec2Name.FindStringSubmatch(name)
	if match == nil {
		return false
	}
	addr, err := netip.ParseAddr(strings.ReplaceAll(match[1], "-", "."))
	return err == nil && slices.Contains(addrs, addr)
}

// workersInCertificate returns the workers' first labels and addresses, if an installer has put every host in the API server's certificate.
// Anything that does not fit that pattern may be a Node that poses as a load balancer, so it then returns nothing.
func (h *plan) workersInCertificate() (labels map[string]bool, addresses map[netip.Addr]bool) {
	if !h.accountsForAPIServer() {
		return nil, nil
	}
	sans := map[string]bool{}
	for _, san := range h.Facts.APIServer.DNS {
		sans[strings.ToLower(san)] = true
	}
	domains := map[string]bool{}
	for i := range h.nodes {
		if _, domain, _ := strings.Cut(h.nodes[i].Name, "."); h.nodes[i].ControlPlane {
			domains[domain] = true
		}
	}
	labels = map[string]bool{}
	addresses = map[netip.Addr]bool{}
	for i := range h.nodes {
		node := &h.nodes[i]
		if node.ControlPlane {
			continue
		}
		label, domain, _ := strings.Cut(node.Name, ".")
		own := h.certifiedAddresses(node)
		if !sans[node.Name] || !domains[domain] || len(own) == 0 {
			return nil, nil
		}
		labels[label] = true
		for _, addr := range own {
			addresses[addr] = true
		}
	}
	return labels, addresses
}

// certifiedAddresses returns a worker's addresses in the API server's certificate, unless one of them is unlike a control-plane host's own:
// the first InternalIP of a family that the certificate has for those hosts too, in a network that the nodes share.
func (h *plan) certifiedAddresses(node *fleet.Node) []netip.Addr {
	_, addrs := listedBy(node)
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !h.inAPIServerCert(addr) })
	internal := fleet.Node{Addresses: slices.DeleteFunc(slices.Clone(node.Addresses), func(a corev1.NodeAddress) bool { return a.Type != corev1.NodeInternalIP })}
	for _, addr := range addrs {
		first := slices.Contains(internal.Dialled(), addr)
		usual := slices.ContainsFunc(h.controlPlaneAddresses, func(other netip.Addr) bool { return other.Is4() == addr.Is4() && h.inAPIServerCert(other) })
		if !first || !usual || !policy.InAny(h.networks, addr) {
			return nil
		}
	}
	return addrs
}
