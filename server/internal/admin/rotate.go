package admin

import (
	"context"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// StageCA implements AdminService.
func (s *Service) StageCA(ctx context.Context, request *pb.StageCARequest) (*pb.StageCAResponse, error) {
	entry := audit.Change{Action: "stage"}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Stage(ctx, request, base, next, plan)
	})
	return &pb.StageCAResponse{Plan: plan}, err
}

// PromoteCA implements AdminService.
func (s *Service) PromoteCA(ctx context.Context, request *pb.PromoteCARequest) (*pb.PromoteCAResponse, error) {
	entry := audit.Change{Action: "promote", VerifiersReady: request.GetVerifiersReady(), AgentsReady: request.GetAgentsReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Promote(ctx, request, base, next, plan)
	})
	return &pb.PromoteCAResponse{Plan: plan}, err
}

// RetireCA implements AdminService.
func (s *Service) RetireCA(ctx context.Context, request *pb.RetireCARequest) (*pb.RetireCAResponse, error) {
	entry := audit.Change{Action: "retire", VerifiersReady: request.GetVerifiersReady(), AgentsReady: request.GetAgentsReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Retire(ctx, request, base, next, plan)
	})
	return &pb.RetireCAResponse{Plan: plan}, err
}

// ForgetCAs implements AdminService.
func (s *Service) ForgetCAs(ctx context.Context, request *pb.ForgetCAsRequest) (*pb.ForgetCAsResponse, error) {
	entry := audit.Change{Action: "forget", VerifiersReady: request.GetVerifiersReady(), AgentsReady: request.GetAgentsReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Forget(ctx, request, base, next, plan)
	})
	return &pb.ForgetCAsResponse{Plan: plan}, err
}

// DropIssuers implements AdminService.
func (s *Service) DropIssuers(ctx context.Context, request *pb.DropIssuersRequest) (*pb.DropIssuersResponse, error) {
	plan, err := s.change(ctx, audit.Change{Action: "drop-issuers"}, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.DropIssuers(ctx, request, base, next, plan)
	})
	return &pb.DropIssuersResponse{Plan: plan}, err
}

// RequestCA implements AdminService.
func (s *Service) RequestCA(ctx context.Context, request *pb.RequestCARequest) (*pb.RequestCAResponse, error) {
	var made *keyset.Request
	plan, err := s.change(ctx, audit.Change{Action: "request"}, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		err := s.Rotation.Request(ctx, request, base, next, plan)
		made = next.Request
		return err
	})
	response := &pb.RequestCAResponse{Plan: plan}
	// A certificate for a key that was not stored would be worthless.
	if plan.GetApplied() && made != nil {
		response.Csr = made.CSR
	}
	return response, err
}

// ForecastRotation implements AdminService.
func (s *Service) ForecastRotation(ctx context.Context, request *pb.ForecastRotationRequest) (*pb.ForecastRotationResponse, error) {
	keys, _, err := s.Keeper.Refresh(ctx)
	if err != nil {
		return nil, refusal.New(refusal.KeysetUnavailable, "%v", err)
	}
	return s.Rotation.Forecast(ctx, keys, request.GetReissueWithin().AsDuration()), nil
}
