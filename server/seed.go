package server

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
)

func (s *Server) keysetStore() keyset.Store {
	if s.config.Keyset.Store == serverconfig.Secret {
		return keyset.Secret{Client: s.api.Client.CoreV1(), Namespace: s.config.Namespace}
	}
	return keyset.Directory(s.config.StateDir)
}

func (s *Server) openKeyset(ctx context.Context) error {
	s.keeper = &keyset.Keeper{
		Store: s.keysetStore(), CacheFile: filepath.Join(s.config.StateDir, keysetCacheFile),
		Keys: ca.NewKeys(&s.env), Seed: s.seed, Log: s.log, Now: s.env.Now,
	}
	if s.config.Keyless() {
		s.keeper.Keys = ca.NoKeys()
	}
	return s.keeper.Open(ctx)
}

// seed makes the first keyset from the configured CA, unless there is a sign that one exists elsewhere.
func (s *Server) seed(ctx context.Context) (*keyset.Keyset, error) {
	if s.config.Keyset.Store == serverconfig.Secret {
		directory := keyset.Directory(s.config.StateDir)
		if _, _, err := keyset.Read(ctx, directory); !errors.Is(err, keyset.ErrAbsent) {
			return nil, fmt.Errorf("there is a keyset in %s; move it with `kubelet-ca keyset migrate`", directory)
		}
		others, err := s.observer.Look(ctx)
		if err != nil {
			return nil, err
		}
		for i := range others {
			if others[i].Revision > 0 {
				return nil, fmt.Errorf("the Secret is absent, but the replica %s has a keyset; see `kubelet-ca keyset --help`", others[i].Name)
			}
		}
	}
	if s.config.Keyless() {
		return keyset.New([]*x509.Certificate{s.clusterCA}, keyset.Key{}, s.env.Now()), nil
	}
	return rotation.FirstKeyset(ctx, &s.config, s.keeper.Keys, s.env.Now())
}
