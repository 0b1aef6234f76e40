package server

import (
	"context"
	"errors"

	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
)

// withKeyset returns a round that does nothing until there is a keyset. The keeper says why there is none.
func (s *Server) withKeyset(work func(context.Context, *keyset.Snapshot) error) func(context.Context) error {
	return func(ctx context.Context) error {
		if keys := s.keeper.Current(); keys != nil {
			return work(ctx, keys)
		}
		return nil
	}
}

func (s *Server) writeBundle(_ context.Context, keys *keyset.Snapshot) error {
	s.updateKeysetMetrics()
	defer s.statusChanged.Fire()
	if s.config.BundleFile() == "" {
		return nil
	}
	return publish.File(s.config.BundleFile(), keys.Keyset)
}

func (s *Server) publishBundle(ctx context.Context, keys *keyset.Snapshot) error {
	namespaces := append([]string{s.config.Namespace}, s.config.Bundle.Namespaces...)
	err := publish.ConfigMaps(ctx, s.api.Client, namespaces, keys.Keyset, s.env.Now())
	if s.config.Keyless() {
		return err
	}
	return errors.Join(err, publish.WithdrawIdentities(ctx, s.api.Client, s.config.Namespace))
}
