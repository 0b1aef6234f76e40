package admin

import (
	"context"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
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
	entry := audit.Change{Action: "promote", VerifiersReady: request.GetVerifiersReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Promote(ctx, request, base, next, plan)
	})
	return &pb.PromoteCAResponse{Plan: plan}, err
}

// RetireCA implements AdminService.
func (s *Service) RetireCA(ctx context.Context, request *pb.RetireCARequest) (*pb.RetireCAResponse, error) {
	entry := audit.Change{Action: "retire", VerifiersReady: request.GetVerifiersReady()}
	plan, err := s.change(ctx, entry, request.GetOptions(), func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		return s.Rotation.Retire(ctx, request, base, next, plan)
	})
	return &pb.RetireCAResponse{Plan: plan}, err
}
