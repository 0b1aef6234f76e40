package admin

import (
	"context"
	"crypto/x509"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
)

// FollowClusterCA puts the cluster's new CA in a keyset that has no key.
func (s *Service) FollowClusterCA(ctx context.Context, signer *x509.Certificate) error {
	_, err := s.change(asServer(ctx), audit.Change{Action: "follow"}, nil, func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		plan.CaId = string(keyset.IDOf(signer))
		plan.Summary = "trust the cluster's new CA, " + plan.GetCaId()
		return next.Follow(signer, s.Now())
	})
	return err
}

// AdoptKey gives the config's key file to a keyset that has had no key.
func (s *Service) AdoptKey(ctx context.Context) error {
	configured, err := rotation.FirstKeyset(ctx, s.Config, s.Keeper.Keys, s.Now())
	if err != nil {
		return err
	}
	ca := configured.Active()
	_, err = s.change(asServer(ctx), audit.Change{Action: "adopt"}, nil, func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		plan.CaId = string(next.Active().ID)
		plan.Summary = "sign as CA " + plan.GetCaId() + ", with " + ca.Key.String()
		return next.GiveKey(ca.Cert(), ca.Key)
	})
	return err
}

// DropKey has the keyset forget where the cluster CA's key is.
func (s *Service) DropKey(ctx context.Context, signer *x509.Certificate) error {
	_, err := s.change(asServer(ctx), audit.Change{Action: "drop-key"}, nil, func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		plan.CaId = string(next.Active().ID)
		plan.Summary = "leave signing as CA " + plan.GetCaId() + " to kube-controller-manager"
		return next.DropKeyFile(signer)
	})
	return err
}
