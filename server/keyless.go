package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/rpc/introduce"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/admin"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
)

// ownIdentityLifetime is how long admins go on trusting a keyless replica that has gone.
const ownIdentityLifetime = 12 * time.Hour

// readClusterCA learns with which CA kube-controller-manager signs. Its issuers, or any others in the file, are not trusted.
func (s *Server) readClusterCA(context.Context) error {
	if !s.config.Keyless() {
		return nil
	}
	certs, err := pkiutil.ReadCertificates(s.config.CACert)
	if err != nil {
		return fmt.Errorf("caSource: none needs the cluster CA's certificate in caCert: %w", err)
	}
	s.clusterCA = certs[0]
	return nil
}

// keylessProblem says why a keyless server must approve nothing.
func (s *Server) keylessProblem() error {
	keys := s.keeper.Current()
	if keys == nil {
		return errors.Join(errors.New("no keyset"), s.keeper.StoreError())
	}
	return keys.CheckKeyless(s.clusterCA)
}

// settleKeyless moves the keyset between the modes, and has it follow the cluster's CA while it has no key.
func (s *Server) settleKeyless(ctx context.Context, keys *keyset.Snapshot) error {
	switch {
	case s.config.Keyless() && keys.NamesKeyFileOf(s.clusterCA):
		// A replica that still signs would put it back.
		if replicas, err := s.replicas(ctx); err != nil || slices.ContainsFunc(replicas, func(r replica.Status) bool { return !r.Keyless }) {
			return err
		}
		return s.admin.DropKey(ctx, s.clusterCA)
	case keys.Active().HasKey():
	case s.config.CASource == serverconfig.FromFiles:
		return s.admin.AdoptKey(ctx)
	case s.config.Keyless() && keys.Get(keyset.IDOf(s.clusterCA)) == nil:
		return s.admin.FollowClusterCA(ctx, s.clusterCA)
	}
	return nil
}

// renewOwnIdentity is renewIdentity with no CA. The certificate vouches for itself, and only the admin command trusts it.
func (s *Server) renewOwnIdentity() error {
	now := s.env.Now()
	if s.identity.check(now) == nil && s.identity.check(now.Add(ownIdentityLifetime/2)) == nil {
		return nil
	}
	cert, err := introduce.Self(s.config.Replica, []string{policy.ServerName}, now, ownIdentityLifetime)
	if err != nil {
		return err
	}
	record := audit.Begin(audit.Server)
	record.Event = audit.Issued
	record.Certificate = audit.Describe(cert.Leaf, "")
	if err := s.audit.Write(*record); err != nil {
		return err
	}
	s.identity.Store(cert)
	s.identityChanged.Fire()
	return nil
}

// publishIdentity tells the admin command how to verify this replica.
func (s *Server) publishIdentity(ctx context.Context, keys *keyset.Snapshot) error {
	own := s.identity.Load()
	if own == nil {
		return errNoIdentity
	}
	return publish.Identity(ctx, s.api.Client, s.config.Namespace, keys.Keyset, own.Leaf, s.env.Now())
}

// needsACA returns what a method is for, if a keyless server cannot do that.
func needsACA(method string) string {
	switch method {
	case pb.NodeService_Issue_FullMethodName, pb.NodeService_CheckIn_FullMethodName, pb.AdminService_ReissueNodes_FullMethodName:
		return "the agent"
	case pb.NodeService_Join_FullMethodName, pb.AdminService_AllowRejoin_FullMethodName:
		return "joining"
	case pb.AdminService_StageCA_FullMethodName, pb.AdminService_PromoteCA_FullMethodName,
		pb.AdminService_RequestCA_FullMethodName, pb.AdminService_ForecastRotation_FullMethodName:
		return "a rotation"
	}
	return ""
}

// refuseWithoutCA comes after the check on admins.
func (s *Server) refuseWithoutCA(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	what := needsACA(info.FullMethod)
	if what == "" || !s.config.Keyless() {
		return handler(ctx, request)
	}
	refused := refusal.New(refusal.NoCA, "%s needs a CA, and these servers only approve", what)
	if admin.Owns(info.FullMethod) {
		return nil, refused // the check on admins records it
	}
	record := begin(ctx, doorOf(info.FullMethod))
	record.Claim(claimIn(request))
	return nil, rpc.RefusalStatus(s.recorder.Refuse(ctx, record, refused), record.RequestID)
}
