package admin

import (
	"context"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/hold"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// ExpelNode implements AdminService.
func (s *Service) ExpelNode(ctx context.Context, request *pb.ExpelNodeRequest) (*pb.ExpelNodeResponse, error) {
	node := request.GetNode()
	if err := checkTargets([]string{node}, false); err != nil {
		return nil, err
	}
	if len(request.GetExposed()) > audit.MaxExposed {
		return nil, refusal.New(refusal.BadRequest, "more than %d exposures are listed", audit.MaxExposed)
	}
	entry := audit.Change{Action: "expel", Nodes: []string{node}, Exposed: exposuresOf(request.GetExposed())}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		deny(&next.Orders, policy.Expulsion(node, recordOf(ctx).Caller))
		plan.Summary = "expel " + node
		if len(entry.Exposed) > 0 {
			plan.Summary = "list " + text.Count(len(entry.Exposed), "exposure") + " of the expelled node " + node
		}
		return nil
	})
	if err == nil && plan.GetApplied() && s.API != nil {
		err = s.endHolds(ctx, node)
	}
	return &pb.ExpelNodeResponse{Plan: plan}, err
}

func exposuresOf(given []*pb.Exposure) (all []audit.Exposure) {
	for _, e := range given {
		exposure := audit.Exposure{Kind: audit.ExposureKind(text.Printable(e.GetKind())), Name: text.Printable(e.GetName())}
		if e.GetUntil() != nil {
			exposure.Until = e.GetUntil().AsTime()
		}
		all = append(all, exposure)
	}
	return all
}

// endHolds leaves the node's past, so that its certificates still count against it if it is allowed back.
func (s *Service) endHolds(ctx context.Context, node string) error {
	holds, err := s.holds().List(ctx)
	if err != nil {
		return hold.Unavailable(err)
	}
	others := func(h hold.Hold) bool { return h.Node != node }
	return s.release(ctx, slices.DeleteFunc(holds, others), nil)
}
