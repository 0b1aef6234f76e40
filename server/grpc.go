package server

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/admin"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
)

const (
	maxMessage        = 64 << 10
	maxStreamMessages = 32
)

// publicServer is what the TLS port serves. With limits.connections, these options bound its memory.
func (s *Server) publicServer(healthServer *health.Server) *grpc.Server {
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(s.identity.config())),
		grpc.ConnectionTimeout(10*time.Second),
		grpc.MaxRecvMsgSize(maxMessage),
		grpc.MaxHeaderListSize(16<<10),
		// Reflection keeps one stream open beside the call.
		grpc.MaxConcurrentStreams(2),
		// Workers keep their stacks, which a new goroutine would have to grow for each request.
		grpc.NumStreamWorkers(64),
		grpc.ReadBufferSize(0), // TLS buffers already
		grpc.WriteBufferSize(8<<10),
		// A fixed window spares each connection gRPC's bandwidth probes.
		grpc.StaticStreamWindowSize(maxMessage), grpc.StaticConnWindowSize(2*maxMessage),
		grpc.KeepaliveParams(keepalive.ServerParameters{
			MaxConnectionIdle: 15 * time.Second, MaxConnectionAge: time.Minute, MaxConnectionAgeGrace: 5 * time.Minute,
		}),
		grpc.ChainUnaryInterceptor(s.recoverPanic, s.limitUnary, s.admin.Intercept, s.refuseWithoutCA),
		grpc.ChainStreamInterceptor(s.limitStream, s.admin.InterceptStream),
	)
	pb.RegisterNodeServiceServer(server, &nodeService{
		cluster: s.config.ClusterName, pipeline: s.pipeline, recorder: s.recorder, keeper: s.keeper, roster: &s.roster,
		trials: s.trials, metrics: s.metrics, canIssue: s.canIssue, now: s.env.Now,
		joiner: s.joiner, apiServer: s.config.Join.APIServer, apiServerCAs: s.apiServerCAs,
	})
	s.registerShared(server, healthServer)
	return server
}

func (s *Server) socketServer(healthServer *health.Server) *grpc.Server {
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(s.recoverPanic, s.admin.Intercept, s.refuseWithoutCA), grpc.StreamInterceptor(s.admin.InterceptStream))
	s.registerShared(server, healthServer)
	return server
}

func (s *Server) registerShared(server *grpc.Server, healthServer *health.Server) {
	pb.RegisterAdminServiceServer(server, s.admin)
	healthpb.RegisterHealthServer(server, healthServer)
	reflection.Register(server)
}

func (s *Server) limit(ctx context.Context, method string, request any) error {
	callers := s.callers
	if admin.Owns(method) {
		callers = s.admins
	}
	err := callers.Request(guard.Address(ctx))
	if err == nil {
		return nil
	}
	record := begin(ctx, doorOf(method))
	record.Claim(claimIn(request))
	return rpc.RefusalStatus(s.recorder.Refuse(ctx, record, err), record.RequestID)
}

func doorOf(method string) audit.Door {
	switch {
	case method == pb.NodeService_Issue_FullMethodName:
		return audit.IssueRPC
	case method == pb.NodeService_Join_FullMethodName:
		return audit.JoinRPC
	case admin.Owns(method):
		return audit.Admin
	}
	return audit.CheckIn
}

// limitUnary runs once the whole message is in, so a slow sender holds nothing.
func (s *Server) limitUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := s.limit(ctx, info.FullMethod, request); err != nil {
		return nil, err
	}
	defer guard.Hold(ctx)()
	return handler(ctx, request)
}

func (s *Server) limitStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := s.limit(stream.Context(), info.FullMethod, nil); err != nil {
		return err
	}
	if admin.Owns(info.FullMethod) {
		return handler(service, stream) // only an admin is read from, and the method has its own limit
	}
	return handler(service, &boundedStream{ServerStream: stream})
}

// A boundedStream keeps one admitted stream from carrying any number of requests.
type boundedStream struct {
	grpc.ServerStream
	received int
}

func (b *boundedStream) RecvMsg(message any) error {
	b.received++
	if b.received > maxStreamMessages {
		return status.Errorf(codes.ResourceExhausted, "a stream may carry %d requests", maxStreamMessages)
	}
	return b.ServerStream.RecvMsg(message)
}

func (s *Server) recoverPanic(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	defer func() {
		if panicked := recover(); panicked != nil {
			id := audit.Begin(audit.Server).RequestID
			s.log.Error("panic", "requestID", id, "method", info.FullMethod, "panic", fmt.Sprint(panicked), "stack", string(debug.Stack()))
			response, err = nil, rpc.RefusalStatus(refusal.New(refusal.Internal, "the server failed"), id)
		}
	}()
	return handler(ctx, request)
}
