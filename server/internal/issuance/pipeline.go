// Package issuance is the one way to a certificate.
//
// The Pipeline finds out who is calling and which machine that is, and asks policy for a grant. The
// Signer takes nothing but a grant, and only policy can fill one in. The Recorder audits each outcome.
package issuance

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/proof"
	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
	"github.com/kubeletca/kubelet-ca/server/internal/identity"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// A Pipeline answers agents' requests.
type Pipeline struct {
	sources  *guard.Sources
	verifier provider.Verifier
	view     *cluster.View
	policy   *policy.Policy
	signer   *Signer
	now      func() time.Time
	// hostAddresses are what a connection from loopback stands for.
	hostAddresses func() []netip.Addr
}

// NewPipeline returns a Pipeline.
func NewPipeline(sources *guard.Sources, verifier provider.Verifier, view *cluster.View,
	rules *policy.Policy, signer *Signer, hostAddresses func() []netip.Addr,
) *Pipeline {
	return &Pipeline{sources: sources, verifier: verifier, view: view, policy: rules, signer: signer, now: signer.keeper.Now, hostAddresses: hostAddresses}
}

// Issue answers the Issue RPC. The checks that cost nothing come first, and calls to the provider last.
func (p *Pipeline) Issue(ctx context.Context, source netip.Addr, call *pb.IssueRequest, record *audit.Record) (Issued, error) {
	if len(call.GetKeyProofs()) > proof.MaxKeyProofs {
		return Issued{}, refusal.New(refusal.BadRequest, "the request has more than %d key proofs", proof.MaxKeyProofs)
	}
	claim, err := p.verifier.Screen(call.GetIdentity(), p.now())
	if err != nil {
		return Issued{}, err
	}
	request, err := policy.ParseRequest(call.GetCsr())
	if err != nil {
		return Issued{}, err
	}
	caller, err := p.identify(ctx, source, claim, call.GetCsr(), record)
	if err != nil {
		return Issued{}, err
	}
	m, err := p.verifier.ByCaller(ctx, caller, request.NodeName())
	if err != nil {
		return Issued{}, err
	}
	record.Node = nameOf(m, request.NodeName())
	keys, facts, err := p.Facts(ctx)
	if err != nil {
		return Issued{}, err
	}
	grant, keyCheck, err := p.decide(ctx, m, request, p.evidence(source, call, m, keys), facts)
	if err != nil {
		return Issued{}, err
	}
	record.Node, record.KeyCheck = grant.Node(), keyCheck
	return p.signer.Sign(grant, record)
}

// nameOf returns the name that a machine asks for if it has that name, and otherwise its default.
func nameOf(m *machine.Machine, asked string) string {
	if slices.Contains(m.NodeNames(), asked) {
		return asked
	}
	return m.DefaultName
}

// decide asks the Kubernetes API only if the answer depends on it, so that a node with a key proof is served while the API is down.
func (p *Pipeline) decide(ctx context.Context, m *machine.Machine, r policy.Request, e *policy.Evidence, facts *policy.Facts) (policy.Grant, policy.KeyCheck, error) {
	grant, keyCheck, err := p.policy.GrantAgent(m, r, e, facts)
	if reason := refusal.ReasonOf(err); reason != refusal.ClusterUnavailable && reason != refusal.KeyProofRequired {
		return grant, keyCheck, err
	}
	var cause error
	if e.Nodes, cause = p.view.ReadAfresh(ctx, m.NodeNames()); cause != nil {
		return policy.Grant{}, "", refusal.From(err).Because(cause)
	}
	e.View = policy.Current
	if grant, keyCheck, err = p.policy.GrantAgent(m, r, e, facts); keyCheck != policy.KeyWaived {
		return grant, keyCheck, err
	}
	// An admin may have ended the waiver while this replica could not follow the keyset.
	keys, cause := p.signer.keeper.Afresh(ctx)
	if cause != nil {
		return policy.Grant{}, "", refusal.New(refusal.KeysetUnavailable, "the server cannot see whether the waiver for %s still stands", m.ID).Because(cause)
	}
	facts.Orders = keys.Orders
	return p.policy.GrantAgent(m, r, e, facts)
}

// Facts returns what policy needs to know, once the server knows it.
func (p *Pipeline) Facts(ctx context.Context) (*keyset.Snapshot, *policy.Facts, error) {
	keys, err := p.signer.keeper.Require()
	if err != nil {
		return nil, nil, err
	}
	if err := p.view.Wait(ctx); err != nil {
		return nil, nil, err
	}
	return keys, p.view.Facts(keys.Orders, p.now()), nil
}

// identify has the provider verify a claim, unless its source has sent too many bad ones.
func (p *Pipeline) identify(ctx context.Context, source netip.Addr, claim provider.Claim, signed []byte, record *audit.Record) (caller machine.Caller, err error) {
	done, err := p.sources.Prove(source)
	if err != nil {
		return machine.Caller{}, err
	}
	defer func() { done(err != nil && isJunk(refusal.ReasonOf(err))) }()
	if caller, err = claim(ctx, p.policy.Cluster, signed); err == nil {
		// Not otherwise: anyone with a cloud account can prove some name, and must count as a stranger.
		record.Caller, record.MachineSource, record.InstanceID = caller.Name, machine.AWS, caller.MachineID
	} else {
		record.ClaimedID = caller.MachineID
	}
	return caller, err
}

// isJunk tells a caller's fault from STS's or ours.
func isJunk(reason refusal.Reason) bool {
	return reason != refusal.STSUnavailable && reason != refusal.Overloaded
}

// evidence leaves out key proofs that do not verify: a node sends all that it has, and some may be a baked image's.
func (p *Pipeline) evidence(source netip.Addr, call *pb.IssueRequest, m *machine.Machine, keys *keyset.Snapshot) *policy.Evidence {
	e := &policy.Evidence{Sources: p.addressesOf(source)}
	if e.Nodes = p.view.LastKnown(m.NodeNames()); p.view.BeforeTheCluster() {
		e.View = policy.NoCluster
	}
	anchors := identity.Anchors{CAs: keys.CAs, ClientCAs: p.view.ClientCAs()}
	for _, keyProof := range call.GetKeyProofs() {
		if chain, err := proof.VerifyKey(keyProof, proof.ForIssue, p.policy.Cluster, call.GetCsr()); err == nil {
			if key, genuine := anchors.HeldKey(chain, p.now()); genuine {
				e.Keys = append(e.Keys, key)
			}
		}
	}
	return e
}

// addressesOf returns the addresses that a connection's source stands for.
func (p *Pipeline) addressesOf(source netip.Addr) []netip.Addr {
	if source.IsLoopback() && p.policy.SourceAddress != policy.IgnoreSource {
		return p.hostAddresses()
	}
	return []netip.Addr{source}
}
