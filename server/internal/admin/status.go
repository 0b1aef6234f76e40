package admin

import (
	"context"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
)

// GetStatus implements AdminService. It answers from the last good keyset if the store does not.
func (s *Service) GetStatus(ctx context.Context, _ *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	status := &pb.GetStatusResponse{ClusterName: s.Config.ClusterName, Store: s.Keeper.Store.String(), Keyless: s.Config.Keyless()}
	keys, _, err := s.Keeper.Refresh(ctx)
	if err != nil {
		status.StoreError = plans.Text(err.Error())
	}
	replicas, err := s.Replicas(ctx)
	if err != nil {
		status.ReplicasError = plans.Text(err.Error())
	}
	for i := range replicas {
		r := &replicas[i]
		status.Replicas = append(status.Replicas, &pb.Replica{
			Name: r.Name, Address: r.Address, Version: r.Version, Revision: r.Revision, UsableCaIds: r.UsableCAs, Problems: r.Problems.Notable().Lines(), CanIssue: &r.CanIssue,
		})
	}
	if keys == nil {
		return status, nil
	}
	status.Revision, status.TrustBundle = keys.Revision, rpc.TrustBundle(keys.Bundle(), keys.BundleChangedAt)
	for _, ca := range keys.CAs {
		status.Cas = append(status.Cas, describeCA(ca))
	}
	status.Allowed, status.Denied = s.ordersIn(keys.Orders)
	if keys.Reissue != nil {
		status.Reissue = s.describeReissue(keys.Reissue, replicas)
	}
	if r := keys.Request; r != nil {
		status.PendingRequest = &pb.PendingRequest{Csr: r.CSR, Key: r.Key.String(), CreatedAt: timestamppb.New(r.CreatedAt)}
	}
	status.Warnings = rotation.Warnings(keys.Keyset, s.Now())
	return status, nil
}

// ordersIn returns the orders that stand.
func (s *Service) ordersIn(orders policy.Orders) (allowed, denied []*pb.NodeOrder) {
	for _, order := range orders.Allowed {
		if order.Until.After(s.Now()) {
			allowed = append(allowed, &pb.NodeOrder{Node: order.Node, By: order.By, Until: timestamppb.New(order.Until)})
		}
	}
	for _, order := range orders.Denied {
		denied = append(denied, &pb.NodeOrder{Node: order.Node, By: order.By})
	}
	return allowed, denied
}

func describeCA(ca *keyset.CA) *pb.CA {
	out := &pb.CA{
		Id: string(ca.ID), State: pb.CAState(pb.CAState_value["CA_STATE_"+strings.ToUpper(string(ca.State))]),
		Certificate: ca.Cert().Raw, Key: ca.Key.String(), StateChangedAt: timestamppb.New(ca.StateChangedAt), NotAfter: timestamppb.New(ca.NotAfter()),
		TrustedSince: timestamppb.New(ca.TrustedSince),
	}
	for _, cross := range ca.Cross {
		out.CrossSignedBy = append(out.CrossSignedBy, string(cross.By))
	}
	return out
}

func (s *Service) describeReissue(order *keyset.Reissue, replicas []replica.Status) *pb.ReissueStatus {
	done, failed := s.progress(order, replicas)
	return &pb.ReissueStatus{
		Id: order.ID, Nodes: order.Nodes, StartedAt: timestamppb.New(order.StartedAt), Within: durationpb.New(order.Within),
		RestartKubelets: order.RestartKubelets, Done: plans.Count(done), Failed: failed, Halted: order.Halted,
	}
}
