package server

import (
	"context"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/rpc"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
)

// issueTimeout bounds a call whose caller set no deadline.
const issueTimeout = 15 * time.Second

type nodeService struct {
	pb.UnimplementedNodeServiceServer
	server *Server
}

func begin(ctx context.Context, door audit.Door) *audit.Record {
	record := audit.Begin(door)
	record.Source = guard.Source(ctx).String()
	return record
}

func (n *nodeService) refuse(ctx context.Context, record *audit.Record, err error) error {
	return rpc.RefusalStatus(n.server.recorder.Refuse(ctx, record, err), record.RequestID)
}

func (n *nodeService) Issue(ctx context.Context, request *pb.IssueRequest) (*pb.IssueResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, issueTimeout)
	defer cancel()
	started, record := time.Now(), begin(ctx, audit.IssueRPC)
	issued, err := n.server.pipeline.Issue(ctx, guard.Source(ctx), request, record)
	if err != nil {
		return nil, n.refuse(ctx, record, err)
	}
	n.server.metrics.IssueSeconds.Observe(time.Since(started).Seconds())
	return &pb.IssueResponse{Chain: rpc.EncodeChain(issued.Chain), TrustBundle: rpc.TrustBundle(issued.Keyset.Bundle(), issued.Keyset.BundleChangedAt)}, nil
}

func (n *nodeService) GetTrustBundle(ctx context.Context, _ *pb.GetTrustBundleRequest) (*pb.GetTrustBundleResponse, error) {
	keys, err := n.server.keeper.Require()
	if err != nil {
		return nil, n.refuse(ctx, begin(ctx, audit.CheckIn), err)
	}
	return &pb.GetTrustBundleResponse{TrustBundle: rpc.TrustBundle(keys.Bundle(), keys.BundleChangedAt)}, nil
}

func (n *nodeService) CheckIn(ctx context.Context, request *pb.CheckInRequest) (response *pb.CheckInResponse, err error) {
	keys, err := n.server.keeper.Require()
	if err == nil {
		response, err = n.server.roster.CheckIn(request, n.server.config.ClusterName, keys.Keyset, n.server.env.Now())
	}
	if err != nil {
		return nil, n.refuse(ctx, begin(ctx, audit.CheckIn), err)
	}
	return response, nil
}
