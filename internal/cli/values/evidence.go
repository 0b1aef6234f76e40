package values

import (
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/kubeadm"
	"github.com/kubeletca/kubelet-ca/internal/policy"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// dnsTimeout is for names that may resolve only inside the cluster's network.
const dnsTimeout = 2 * time.Second

// evidence is what a worker's word can be held against.
type evidence struct {
	*doctor.Snapshot
	// listers has the Nodes that list each address, and namers those that list each name or are called by it.
	listers map[netip.Addr][]*fleet.Node
	namers  map[string][]*fleet.Node
	// controlPlaneAddresses are those that the control plane's Nodes list.
	controlPlaneAddresses []netip.Addr
	// endpoints are where clients are known to dial the API server.
	endpoints     policy.Names
	serviceRanges []netip.Prefix
	// services has the name of the Service at each address. It is read only if a Node is in a Service range.
	services map[netip.Addr]string
}

func gather(ctx context.Context, cluster *doctor.Cluster, snapshot *doctor.Snapshot, serviceRanges []netip.Prefix) (*evidence, error) {
	e := &evidence{
		Snapshot: snapshot, serviceRanges: slices.Concat(serviceRanges, snapshot.Facts.ServiceCIDRs),
		listers: map[netip.Addr][]*fleet.Node{}, namers: map[string][]*fleet.Node{},
	}
	overlaps := false
	for i := range snapshot.Nodes {
		node := &snapshot.Nodes[i]
		names, addrs := listedBy(node)
		for _, addr := range addrs {
			e.listers[addr] = append(e.listers[addr], node)
			overlaps = overlaps || e.inServiceRange(addr)
		}
		if node.ControlPlane {
			e.controlPlaneAddresses = append(e.controlPlaneAddresses, addrs...)
		}
		for _, name := range append(names, node.Name) {
			e.namers[name] = append(e.namers[name], node)
		}
	}
	e.findEndpoints(ctx, cluster)
	if !overlaps {
		return e, nil
	}
	return e, e.readServices(ctx, cluster)
}

// listedBy returns what a Node lists besides its own name, without repeats.
func listedBy(node *fleet.Node) (names []string, addrs []netip.Addr) {
	names, addrs = node.Listed()
	slices.Sort(names)
	slices.SortFunc(addrs, netip.Addr.Compare)
	names = slices.DeleteFunc(names, func(name string) bool { return name == node.Name })
	return slices.Compact(names), slices.Compact(addrs)
}

func (e *evidence) findEndpoints(ctx context.Context, cluster *doctor.Cluster) {
	e.endpoints.IPs = slices.Clone(e.Facts.APIServerHosts)
	dialled := []string{cluster.Host}
	if config, err := kubeadm.ReadClusterConfig(ctx, cluster.Client); err == nil {
		dialled = append(dialled, "https://"+config.ControlPlaneEndpoint())
	}
	ctx, cancel := context.WithTimeout(ctx, dnsTimeout)
	defer cancel()
	for _, server := range dialled {
		parsed, err := url.Parse(server)
		if err != nil || parsed.Hostname() == "" {
			continue
		}
		host := strings.ToLower(parsed.Hostname())
		if addr, err := netip.ParseAddr(host); err == nil {
			e.endpoints.IPs = append(e.endpoints.IPs, addr.Unmap())
			continue
		}
		e.endpoints.DNS = append(e.endpoints.DNS, host)
		resolved, _ := cluster.Resolver.LookupNetIP(ctx, "ip", host) // accountsForAPIServer notices an address that this misses
		for _, addr := range resolved {
			e.endpoints.IPs = append(e.endpoints.IPs, addr.Unmap())
		}
	}
}

func (e *evidence) readServices(ctx context.Context, cluster *doctor.Cluster) error {
	list, err := cluster.Client.CoreV1().Services(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("listing the Services, since Nodes have addresses in their range: %w", err)
	}
	e.services = map[netip.Addr]string{}
	for i := range list.Items {
		service := &list.Items[i]
		for _, ip := range service.Spec.ClusterIPs {
			if addr, err := netip.ParseAddr(ip); err == nil {
				e.services[addr] = service.Namespace + "/" + service.Name
			}
		}
	}
	return nil
}

func (e *evidence) inServiceRange(addr netip.Addr) bool { return policy.InAny(e.serviceRanges, addr) }

func (e *evidence) isAPIServersService(addr netip.Addr) bool {
	return slices.ContainsFunc(e.serviceRanges, func(r netip.Prefix) bool { return policy.APIServiceIn(r) == addr })
}

// mayHaveHosts doubts an address in the Service range, unless a control-plane Node shows that hosts are in that part of it.
func (e *evidence) mayHaveHosts(addr netip.Addr) bool {
	around := netip.PrefixFrom(addr, addr.BitLen()/2).Masked()
	return !e.inServiceRange(addr) || slices.ContainsFunc(e.controlPlaneAddresses, around.Contains)
}

func (e *evidence) hasService(network netip.Prefix) bool {
	for addr := range e.services {
		if network.Contains(addr) {
			return true
		}
	}
	return false
}

func (e *evidence) inAPIServerCert(addr netip.Addr) bool {
	return slices.Contains(e.Facts.APIServer.IPs, addr)
}

// isDialled reports whether verifiers reach a Node at an address.
func (e *evidence) isDialled(addr netip.Addr) bool {
	return slices.ContainsFunc(e.listers[addr], func(n *fleet.Node) bool { return n.Host(fleet.ByIP()) == addr.String() })
}

// floating returns the addresses that are no one Node's. Workers alone cannot make an address so, or two could take a third's.
func (e *evidence) floating(machines int) (found []netip.Addr) {
	for addr, listers := range e.listers {
		if !addr.IsGlobalUnicast() || e.isDialled(addr) || slices.Contains(e.Facts.APIServerHosts, addr) || e.services[addr] != "" {
			continue
		}
		controlPlane := slices.DeleteFunc(slices.Clone(listers), func(n *fleet.Node) bool { return !n.ControlPlane })
		virtualIP := len(controlPlane) == 1 && e.inAPIServerCert(addr) && !slices.Contains(controlPlane[0].Dialled(), addr)
		behindNAT := len(controlPlane) > 0 && len(listers) >= max(machines, 3)
		if virtualIP || behindNAT || len(controlPlane) > 1 {
			found = append(found, addr)
		}
	}
	slices.SortFunc(found, netip.Addr.Compare)
	return found
}

// accountsForAPIServer reports whether each address in the API server's certificate is known to be something's.
// A worker that passed a load balancer's address off as its own would leave its real one over.
func (e *evidence) accountsForAPIServer() bool {
	return !slices.ContainsFunc(e.Facts.APIServer.IPs, func(addr netip.Addr) bool {
		return addr.IsGlobalUnicast() && len(e.listers[addr]) == 0 && !e.isAPIServersService(addr) && !slices.Contains(e.endpoints.IPs, addr)
	})
}

// agreed returns those of the Nodes' claims for which there is a control-plane Node's word, or two workers'.
func agreed[T comparable](nodes []fleet.Node, claims func(*fleet.Node) []T) (found []T) {
	witness := map[T]string{}
	for i := range nodes {
		node := &nodes[i]
		for _, claim := range claims(node) {
			other, seen := witness[claim]
			if (node.ControlPlane || (seen && other != node.Name)) && !slices.Contains(found, claim) {
				found = append(found, claim)
			}
			witness[claim] = node.Name
		}
	}
	return found
}

func alone(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
