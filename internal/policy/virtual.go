package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// A VirtualKubelet is a service account that may ask for serving certificates.
type VirtualKubelet struct {
	ServiceAccount ObjectName            `key:"serviceAccount" help:"NAMESPACE/NAME"`
	NodeNames      []machine.NamePattern `key:"nodeNames" help:"the node names that its requests' subjects may have; * matches any text"`
	PodCIDRs       []netip.Prefix        `key:"podCIDRs" help:"the ranges that its pod's addresses must lie in"`
	HostIP         bool                  `key:"hostIP" help:"also give a pod with a hostPort or host network its node's address. It can then pose as that node"`
	Lifetime       time.Duration         `key:"lifetime" range:"0,10s..3650d" long:"true" help:"how long its certificates last, for one that never renews. Unset: the server's lifetime"`
}

// VirtualKubeletFor returns the entry for a requester, if there is one.
func (p *Policy) VirtualKubeletFor(username string) (*VirtualKubelet, bool) {
	for i, v := range p.VirtualKubelets {
		if username == "system:serviceaccount:"+v.ServiceAccount.Namespace+":"+v.ServiceAccount.Name {
			return &p.VirtualKubelets[i], true
		}
	}
	return nil, false
}

// A Pod is the live pod whose token made a request.
type Pod struct {
	Name string
	// IPs is empty on the host network.
	IPs []netip.Addr
	// Host is the hosting node's machine. It is set only if the account has the opt-in, and the pod listens on its host.
	Host           *machine.Machine
	OnControlPlane bool
}

// RealNodes answers for the Nodes that are machines.
type RealNodes interface {
	// IsReal reports whether such a Node has the name.
	IsReal(name string) bool
	// DialledAt returns such a Node that verifiers reach at addr.
	DialledAt(addr netip.Addr) (name string, ok bool)
}

// CheckVirtualRequest checks that a virtual kubelet asks for a node name that it may claim.
func CheckVirtualRequest(v *VirtualKubelet, a *APIRequest, nodes RealNodes) (CheckedRequest, error) {
	r, err := checkAPIRequest(a)
	if err != nil {
		return CheckedRequest{}, err
	}
	if !slices.ContainsFunc(v.NodeNames, func(pattern machine.NamePattern) bool { return pattern.Matches(r.node) }) {
		return CheckedRequest{}, refusal.New(refusal.RequesterMismatch, "%s may not claim the node name %q", v.ServiceAccount, r.node).
			Advise("If that name is right, add it to the account's nodeNames in csr.virtualKubelets. It is the request's subject, which need not be a Node's name.")
	}
	if nodes.IsReal(r.node) {
		return CheckedRequest{}, refusal.New(refusal.NameReserved, "%q is a real node's name", r.node)
	}
	return r, nil
}

// GrantVirtual decides a virtual kubelet's request.
func (p *Policy) GrantVirtual(v *VirtualKubelet, pod *Pod, r CheckedRequest, nodes RealNodes, facts *Facts) (Grant, error) {
	if err := facts.Orders.CheckDenied([]string{r.node}); err != nil {
		return Grant{}, err
	}
	// Some virtual kubelets never renew, so a brief certificate would be worse than a wait.
	if facts.OrdersUnseen {
		return Grant{}, refusal.New(refusal.KeysetUnavailable, "the server cannot see whether %s is denied", r.node)
	}
	if err := p.checkReserved(r.names, ownNames{}, facts); err != nil {
		return Grant{}, err
	}
	if err := checkSubset(Names{DNS: r.names.DNS}, Names{DNS: []string{r.node}}, "the virtual node "+r.node); err != nil {
		return Grant{}, err
	}
	for _, addr := range r.names.IPs {
		if err := checkPodAddress(v, pod, addr, nodes, facts); err != nil {
			return Grant{}, err
		}
	}
	return nodeGrant(r.Request, r.node, r.names, r.lifetimeUpTo(cmp.Or(v.Lifetime, p.Lifetime))), nil
}

func checkPodAddress(v *VirtualKubelet, pod *Pod, addr netip.Addr, nodes RealNodes, facts *Facts) error {
	if v.HostIP && pod.Host != nil && slices.Contains(pod.Host.Primary, addr) {
		if pod.OnControlPlane || hostsAPIServer(pod.Host.Primary, facts) {
			return refusal.New(refusal.NameReserved, "the address %s is a control-plane node's", addr)
		}
		return nil
	}
	if !slices.Contains(pod.IPs, addr) {
		return refusal.New(refusal.SANNotBacked, "the address %s does not belong to the pod %s", addr, pod.Name)
	}
	// A kubelet writes its pods' addresses, so a rogue one could write any.
	if !InAny(v.PodCIDRs, addr) {
		return refusal.New(refusal.SANNotBacked, "the pod's address %s is outside the podCIDRs of %s", addr, v.ServiceAccount)
	}
	if node, taken := nodes.DialledAt(addr); taken {
		return refusal.New(refusal.NameReserved, "the address %s is the node %s's", addr, node)
	}
	return nil
}
