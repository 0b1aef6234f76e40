package rotation

import (
	"context"
	"crypto/x509"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// DropIssuers takes a CA's issuers out of the bundle, once no kubelet or add-on needs them.
// The chains that the servers send stay as they were, so no agent or verifier loses its way to them.
func (s *Steps) DropIssuers(ctx context.Context, request *pb.DropIssuersRequest, base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
	ca, err := chooseForDropping(next, request.GetCaId())
	if err != nil {
		return err
	}
	now := s.Now()
	if err := next.DropIssuers(ca, now); err != nil {
		return err
	}
	what := "the issuers of CA " + string(ca.ID)
	plan.CaId, plan.Summary = string(ca.ID), "drop "+what
	replicas := s.gateOnReplicas(ctx, base, nil, plan)
	gateOnFormat(replicas, next, plan)
	// A staged CA can be retired with no gate, so nothing may come to depend on one.
	loss := trustLoss{ca: ca, what: what, before: base.BundleWithoutStaged(), after: next.BundleWithoutStaged(), now: now}
	s.gateOnKubelets(ctx, base, loss, replicas, plan)
	s.gateOnAddons(ctx, loss, plan)
	noteDroppedIssuers(next, ca, plan)
	if next.FormatVersion > base.FormatVersion {
		plans.Note(plan, "The keyset moves to format version %d, which older releases cannot read.", next.FormatVersion)
	}
	return nil
}

// chooseForDropping never picks a CA that was staged with its issuers, since an operator asked for those.
func chooseForDropping(k *keyset.Keyset, id string) (*keyset.CA, error) {
	if id != "" {
		return k.Find(id)
	}
	ca := k.InheritingIssuers()
	if ca == nil {
		return nil, refusal.New(refusal.StepNotPossible, "the first CA has no issuers in the bundle; to drop another CA's, name it")
	}
	return ca, nil
}

func noteDroppedIssuers(k *keyset.Keyset, ca *keyset.CA, plan *pb.Plan) {
	for _, other := range k.Trusted() {
		if slices.ContainsFunc(ca.Issuers, func(issuer *x509.Certificate) bool { return slices.ContainsFunc(other.Chain, issuer.Equal) }) {
			plans.Note(plan, "An issuer stays in the bundle through CA %s.", other.ID)
		}
	}
	plans.Note(plan, "A verifier trusts the issuers until it reads the bundle again, which for most takes a restart. One that reads the CA's own file goes on trusting them.")
	plans.Note(plan, "A verifier built on OpenSSL that reads the bundle must allow partial chains.")
}

// InheritedIssuer names the top issuer of the first CA, if that is in the bundle and nobody chose to put it there.
func InheritedIssuer(k *keyset.Keyset) string {
	ca := k.InheritingIssuers()
	if ca == nil {
		return ""
	}
	return plans.Text(ca.Chain[len(ca.Chain)-1].Subject.String())
}
