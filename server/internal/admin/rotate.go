package admin

import (
	"context"
	"slices"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// PromoteCA implements AdminService.
func (s *Service) PromoteCA(ctx context.Context, request *pb.PromoteCARequest) (*pb.PromoteCAResponse, error) {
	entry := audit.Change{Action: "promote", VerifiersReady: request.GetVerifiersReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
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
			note(plan, "CA %s has expired, so no verifier works now. Give verifiers the new bundle, and agents the new CA as their caFile or caPins.", old.ID)
		case len(stranded) > 0:
			note(plan, "No cross certificate leads to CA %s, so every verifier must have the current bundle.", stranded[0].ID)
			s.gateOnVerifiers(ctx, base, replicas, request.GetVerifiersReady(), plan)
		}
		return nil
	})
	return &pb.PromoteCAResponse{Plan: plan}, err
}

// RetireCA implements AdminService.
func (s *Service) RetireCA(ctx context.Context, request *pb.RetireCARequest) (*pb.RetireCAResponse, error) {
	entry := audit.Change{Action: "retire", VerifiersReady: request.GetVerifiersReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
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
	})
	return &pb.RetireCAResponse{Plan: plan}, err
}

// choose returns the CA that is named, or else the only one in states.
func choose(k *keyset.Keyset, id, ifNone string, states ...keyset.State) (*keyset.CA, error) {
	if id != "" {
		return k.Find(id)
	}
	switch candidates := k.In(states...); len(candidates) {
	case 0:
		return nil, impossible("%s", ifNone)
	case 1:
		return candidates[0], nil
	default:
		return nil, impossible("both %s and %s could be meant; name one", candidates[0].ID, candidates[1].ID)
	}
}

func noteWhatStaysTrusted(k *keyset.Keyset, retired *keyset.CA, plan *pb.Plan) {
	for _, ca := range k.Trusted() {
		crossSigned := slices.ContainsFunc(retired.Cross, func(x keyset.Cross) bool { return x.By == ca.ID })
		sharedRoot := slices.ContainsFunc(ca.Chain, retired.Chain[len(retired.Chain)-1].Equal)
		if crossSigned || sharedRoot || keyset.Twins(ca.Cert(), retired.Cert()) {
			note(plan, "Its certificates still verify through CA %s, until that is retired too.", ca.ID)
		}
	}
	note(plan, "A verifier trusts it until that verifier reads the bundle again, which for most takes a restart.")
	note(plan, "One that reads the cluster CA's file instead, as kube-apiserver does when first set up, goes on trusting that CA and all that it cross-signed.")
}
