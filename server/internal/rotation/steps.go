// Package rotation has the three steps of a CA rotation (stage, promote and retire), and the gates that hold each back until it is safe.
package rotation

import (
	"context"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
)

// Steps works out the steps. Each one edits next, a copy of the keyset base, and lists in plan what holds
// it up. It stores nothing: package admin audits the result, and commits it if no gate is closed.
type Steps struct {
	Config *serverconfig.Config
	Keeper *keyset.Keeper
	// API is nil where the server runs with no Kubernetes API.
	API       *cluster.API
	Cluster   *cluster.View
	Inventory machine.Inventory
	Addons    *publish.Addons
	// Replicas returns the live replicas. It always includes this one, even with an error.
	Replicas func(context.Context) ([]replica.Status, error)
	Now      func() time.Time
}

// Promote makes a CA the one that signs, once every replica can sign with it and every verifier would accept it.
func (s *Steps) Promote(ctx context.Context, request *pb.PromoteCARequest, base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
	ca, err := choose(next, request.GetCaId(), "no CA is staged; stage one, or name a trusted CA", keyset.Staged)
	if err != nil {
		return err
	}
	now, old := s.Now(), base.Active()
	if err := next.Promote(ca, now); err != nil {
		return err
	}
	plan.CaId, plan.Summary = string(ca.ID), "promote CA "+string(ca.ID)
	s.Keeper.CheckKeys(ctx)
	replicas := s.gateOnReplicas(ctx, base, ca, plan)

	stranded := base.Stranded(base.Get(ca.ID), now)
	switch {
	case now.After(old.NotAfter()):
		plans.Note(plan, "CA %s has expired, so no verifier works now. Give verifiers the new bundle, and agents the new CA as their caFile or caPins.", old.ID)
	case len(stranded) > 0:
		plans.Note(plan, "No cross certificate leads to CA %s, so every verifier must have the current bundle.", stranded[0].ID)
		s.gateOnVerifiers(ctx, base, replicas, request.GetVerifiersReady(), plan)
	}
	return nil
}

// Retire takes a CA out of the trust bundle, once nothing needs it.
func (s *Steps) Retire(ctx context.Context, request *pb.RetireCARequest, base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
	ca, err := choose(next, request.GetCaId(), "no CA but the active one is trusted", keyset.Staged, keyset.Previous)
	if err != nil {
		return err
	}
	now, was := s.Now(), ca.State
	if err := next.Retire(ca, request.GetDropCrossCertificates(), now); err != nil {
		return err
	}
	plan.CaId, plan.Summary = string(ca.ID), "retire CA "+string(ca.ID)
	// A replica that lags may still be signing with it.
	replicas := s.gateOnReplicas(ctx, base, nil, plan)
	if was == keyset.Previous && now.Before(ca.NotAfter()) {
		loss := trustLoss{ca: ca, before: base.Bundle(), after: next.Bundle(), now: now}
		s.gateOnKubelets(ctx, loss, base.Active().StateChangedAt, plan)
		s.gateOnAddons(ctx, loss, plan)
	}
	if request.GetDropCrossCertificates() {
		plan.Summary += " and drop its cross certificates"
		s.gateOnVerifiers(ctx, base, replicas, request.GetVerifiersReady(), plan)
	}
	noteWhatStaysTrusted(next, ca, plan)
	return nil
}

// choose returns the CA that is named, or else the only one in states.
func choose(k *keyset.Keyset, id, ifNone string, states ...keyset.State) (*keyset.CA, error) {
	if id != "" {
		return k.Find(id)
	}
	switch candidates := k.In(states...); len(candidates) {
	case 0:
		return nil, refusal.New(refusal.StepNotPossible, "%s", ifNone)
	case 1:
		return candidates[0], nil
	default:
		return nil, refusal.New(refusal.StepNotPossible, "both %s and %s could be meant; name one", candidates[0].ID, candidates[1].ID)
	}
}

func noteWhatStaysTrusted(k *keyset.Keyset, retired *keyset.CA, plan *pb.Plan) {
	for _, ca := range k.Trusted() {
		crossSigned := slices.ContainsFunc(retired.Cross, func(x keyset.Cross) bool { return x.By == ca.ID })
		sharedRoot := slices.ContainsFunc(ca.Chain, retired.Chain[len(retired.Chain)-1].Equal)
		if crossSigned || sharedRoot || keyset.Twins(ca.Cert(), retired.Cert()) {
			plans.Note(plan, "Its certificates still verify through CA %s, until that is retired too.", ca.ID)
		}
	}
	plans.Note(plan, "A verifier trusts it until that verifier reads the bundle again, which for most takes a restart.")
	plans.Note(plan, "One that reads the cluster CA's file instead, as kube-apiserver does when first set up, goes on trusting that CA and all that it cross-signed.")
}
