package policy

import (
	"encoding/pem"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// An APIRequest is a CertificateSigningRequest, with the requester that the API server vouches for.
type APIRequest struct {
	Username string
	Groups   []string
	Usages   []string
	// Lifetime is 0 if none was asked for.
	Lifetime time.Duration
	CSR      []byte
}

// ByNode reports whether a kubelet's credentials made the request.
func (a *APIRequest) ByNode() bool {
	return strings.HasPrefix(a.Username, NodePrefix) && slices.Contains(a.Groups, NodeGroup)
}

// A CheckedRequest is an APIRequest that passed the checks which need no look-up.
type CheckedRequest struct {
	Request
	lifetime time.Duration
}

// CheckNodeRequest checks that a node asks for its own serving certificate.
func CheckNodeRequest(a *APIRequest) (CheckedRequest, error) {
	r, err := checkAPIRequest(a)
	if err == nil && (!a.ByNode() || a.Username != NodePrefix+r.node) {
		return CheckedRequest{}, refusal.New(refusal.RequesterMismatch, "%s asks for the certificate of %s%s", a.Username, NodePrefix, r.node)
	}
	return r, err
}

func checkAPIRequest(a *APIRequest) (CheckedRequest, error) {
	// Kubernetes takes the first PEM block, wherever it is. A request in DER could hide one for kube-controller-manager to sign.
	csr := a.CSR
	if block, _ := pem.Decode(csr); block != nil {
		csr = block.Bytes
	}
	r, err := ParseRequest(csr)
	if err != nil {
		return CheckedRequest{}, err
	}
	for _, usage := range a.Usages {
		if usage != "digital signature" && usage != "key encipherment" && usage != serving.Usage {
			return CheckedRequest{}, refusal.New(refusal.UsageNotAllowed, "the request asks for the usage %q", usage)
		}
	}
	switch {
	case !slices.Contains(a.Usages, serving.Usage):
		return CheckedRequest{}, refusal.New(refusal.UsageNotAllowed, `the request lacks the usage "server auth"`)
	case r.node == "":
		return CheckedRequest{}, refusal.New(refusal.RequesterMismatch, "the CSR's subject names no node")
	case len(r.names.DNS)+len(r.names.IPs) == 0:
		return CheckedRequest{}, refusal.New(refusal.BadCSR, "the CSR has no DNS name or address")
	}
	return CheckedRequest{Request: r.RenewedByKubelet(true), lifetime: a.Lifetime}, nil
}

// GrantKubelet decides a kubelet's request. It grants exactly the names asked
// for or none, because a kubelet that is given fewer asks again at once.
func (p *Policy) GrantKubelet(m *machine.Machine, r CheckedRequest, facts *Facts) (Grant, error) {
	if err := facts.Orders.CheckMachine(m); err != nil {
		return Grant{}, err
	}
	if err := m.CheckNodeName(r.node); err != nil {
		return Grant{}, err
	}
	if err := p.checkReserved(r.names, p.ownNamesOf(m, facts), facts); err != nil {
		return Grant{}, err
	}
	claimed := slices.DeleteFunc(slices.Clone(r.names.IPs), func(addr netip.Addr) bool { return !InAny(m.Ranges, addr) })
	if held := slices.DeleteFunc(slices.Clone(claimed), p.Floats); len(held) > machine.MaxClaimed {
		return Grant{}, refusal.New(refusal.TooManyAddresses, "%s asks for %d addresses of a range, and the limit is %d", r.node, len(held), machine.MaxClaimed)
	}
	if err := checkSubset(r.names, Names{DNS: m.AllNames(), IPs: slices.Concat(m.Primary, m.Secondary, claimed)}, m.ID); err != nil {
		return Grant{}, refusal.From(err).Advise(m.Advice)
	}
	lifetime := r.lifetimeUpTo(p.Lifetime)
	if facts.OrdersUnseen {
		lifetime = min(lifetime, BriefLifetime)
	}
	return nodeGrant(r.Request, r.node, r.names, lifetime), nil
}

// lifetimeUpTo lets a request shorten its lifetime, but not lengthen it.
func (r CheckedRequest) lifetimeUpTo(limit time.Duration) time.Duration {
	if r.lifetime <= 0 {
		return limit
	}
	return min(r.lifetime, limit)
}
