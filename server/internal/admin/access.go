package admin

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/rpc/introduce"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
)

// What RBAC rules name. No API serves this resource.
const (
	rbacGroup    = "kubelet-ca.internal"
	rbacResource = "keysets"
)

const anonymous = "system:anonymous"

// verbFor is the table of who may call what. A backup holds keys, so it is no read.
func verbFor(method string) string {
	switch method {
	case pb.AdminService_GetStatus_FullMethodName, pb.AdminService_ListNodes_FullMethodName, pb.AdminService_ProbeKubelets_FullMethodName,
		pb.AdminService_DescribeNode_FullMethodName, pb.AdminService_ListAuditLogs_FullMethodName, pb.AdminService_ReadAudit_FullMethodName,
		pb.AdminService_VerifyAudit_FullMethodName:
		return "get"
	}
	return "update"
}

type recordKey struct{}

// recordOf returns the audit record that Intercept began, which names the caller.
func recordOf(ctx context.Context) *audit.Record {
	record, _ := ctx.Value(recordKey{}).(*audit.Record)
	return record
}

// asServer begins the audit record of a change that the server makes by itself.
func asServer(ctx context.Context) context.Context {
	record := audit.Begin(audit.Admin)
	record.Caller = "kubelet-ca-server"
	return context.WithValue(ctx, recordKey{}, record)
}

// Owns reports whether a method is one of AdminService's, present or future.
func Owns(method string) bool {
	return strings.HasPrefix(method, "/"+pb.AdminService_ServiceDesc.ServiceName+"/")
}

// Intercept guards AdminService's unary methods, and passes other services' through.
func (s *Service) Intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	if !Owns(info.FullMethod) {
		return handler(ctx, request)
	}
	if err := s.guard(ctx, info.FullMethod, func(ctx context.Context) error {
		response, err = handler(ctx, request)
		return err
	}); err != nil {
		return nil, err
	}
	return response, nil
}

// InterceptStream is Intercept for streams. Nothing is read from a caller who is not an admin.
func (s *Service) InterceptStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if !Owns(info.FullMethod) {
		return handler(service, stream)
	}
	return s.guard(stream.Context(), info.FullMethod, func(ctx context.Context) error {
		defer guard.Hold(ctx)()
		return handler(service, guardedStream{ServerStream: stream, ctx: ctx})
	})
}

type guardedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (g guardedStream) Context() context.Context { return g.ctx }

func (s *Service) guard(ctx context.Context, method string, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, rpc.AdminTimeout)
	defer cancel()
	record := audit.Begin(audit.Admin)
	err := s.authorize(ctx, verbFor(method), record)
	if err == nil {
		err = call(context.WithValue(ctx, recordKey{}, record))
	}
	if err != nil {
		return rpc.RefusalStatus(s.Recorder.Refuse(ctx, record, err), record.RequestID)
	}
	return nil
}

func (s *Service) authorize(ctx context.Context, verb string, record *audit.Record) error {
	caller, ok := peer.FromContext(ctx)
	if !ok {
		return refusal.New(refusal.Unauthenticated, "the caller is unknown")
	}
	if local, ok := caller.Addr.(socketPeer); ok {
		record.Caller, record.Source = local.user, "socket"
		return nil
	}
	record.Source = guard.Address(ctx).String()
	user, err := s.authenticate(ctx, caller)
	if err != nil {
		return err
	}
	record.Caller = user.Username
	// Whatever RBAC says: a node's credentials lie on a machine that runs other people's code.
	if strings.HasPrefix(user.Username, policy.NodePrefix) || slices.Contains(user.Groups, policy.NodeGroup) {
		return refusal.New(refusal.NotAdmin, "%s is a node", user.Username)
	}
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Group: rbacGroup, Resource: rbacResource, Verb: verb},
	}}
	for key, values := range user.Extra {
		review.Spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	if review, err = s.API.Client.AuthorizationV1().SubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{}); err != nil {
		return cannotAsk(err)
	}
	if !review.Status.Allowed {
		return refusal.New(refusal.NotAdmin, "%s may not %s %s.%s", user.Username, verb, rbacResource, rbacGroup)
	}
	return nil
}

func cannotAsk(cause error) error {
	return refusal.New(refusal.ClusterUnavailable, "the server could not ask Kubernetes about the caller; the admin socket works without it").Because(cause)
}

func (s *Service) authenticate(ctx context.Context, caller *peer.Peer) (authenticationv1.UserInfo, error) {
	var nobody authenticationv1.UserInfo
	unknown := refusal.New(refusal.Unauthenticated, "the call has no token or client certificate that the cluster accepts")
	if s.API == nil {
		return nobody, unknown
	}
	if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
		// Only the API server's client CA counts. Our own bundle holds CAs that must not make administrators.
		chain := info.State.PeerCertificates
		unknown.Cause = pkiutil.Verify(chain, s.Cluster.ClientCAs(), x509.ExtKeyUsageClientAuth, s.Now())
		if subject := chain[0].Subject; unknown.Cause == nil && subject.CommonName != "" {
			return authenticationv1.UserInfo{Username: subject.CommonName, Groups: append(slices.Clone(subject.Organization), "system:authenticated")}, nil
		}
		if s.Config.Keyless() {
			return s.introduced(ctx, chain[0], unknown)
		}
	}
	headers := metadata.ValueFromIncomingContext(ctx, "authorization")
	if s.Config.Keyless() {
		return nobody, unknown.Advise("A server with no CA takes no token, since it may run on a worker. Use this release's `kubelet-ca`, or a client certificate.")
	}
	if len(headers) != 1 || !strings.HasPrefix(headers[0], "Bearer ") {
		return nobody, unknown
	}
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: strings.TrimPrefix(headers[0], "Bearer ")}}
	review, err := s.API.Client.AuthenticationV1().TokenReviews().Create(ctx, review, metav1.CreateOptions{})
	if err != nil {
		return nobody, cannotAsk(err)
	}
	if !review.Status.Authenticated || review.Status.User.Username == anonymous {
		return nobody, unknown
	}
	return review.Status.User, nil
}

func (s *Service) introduced(ctx context.Context, presented *x509.Certificate, unknown error) (authenticationv1.UserInfo, error) {
	user, err := introduce.UserOf(ctx, s.API.Client, presented, s.Now())
	switch {
	case errors.Is(err, introduce.ErrUnknown), user.Username == anonymous:
		return user, unknown
	case err != nil:
		return user, cannotAsk(err)
	}
	return user, nil
}
