package server

import (
	"context"
	"errors"
	"fmt"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
	"github.com/kubeletca/kubelet-ca/server/internal/health"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// checks is everything that can be wrong with a replica, but for the trials of its CAs.
func (s *Server) checks() []health.Check {
	const unaudited, unseen = "the audit log cannot be written", "the cluster's state cannot be read"
	checks := []health.Check{
		s.signerCheck(),
		{
			Part:  replica.PartAudit,
			Known: func() error { return because(unaudited, s.audit.Failure()) },
			Try:   func(context.Context) error { return because(unaudited, s.audit.Check()) },
		},
		{Part: replica.PartKeyset, Outside: health.Always, Try: func(context.Context) error { return because("the keyset cannot be read", s.keeper.Unseen()) }},
		{Part: replica.PartTLS, Known: func() error { return s.identity.check(s.clock.Judge().Now) }},
		{Part: replica.PartClock, Known: s.clockProblem},
		{
			Part: replica.PartCluster, Outside: health.Always, Wake: &s.view.ContactChanged,
			Known: func() error { return because(unseen, s.view.Settled()) },
			Try:   func(ctx context.Context) error { return because(unseen, s.tryCluster(ctx)) },
		},
		{Part: replica.PartProcess, Known: s.processProblem},
		{Part: replica.PartStore, Effect: health.Hinders, CoveredBy: replica.PartKeyset, Known: s.storeProblem},
		{Part: replica.PartJoin, Effect: health.Hinders, Known: s.joinProblem},
	}
	checks = append(checks, health.SourceChecks(s.machines.Inventories)...)
	if s.provider == nil {
		return checks
	}
	return append(checks, health.Check{Part: replica.PartIdentity, Outside: health.Always, Try: func(ctx context.Context) error {
		now, err := s.provider.CheckAuthenticator(ctx)
		s.clock.HearCloud(now)
		return err
	}})
}

func (s *Server) signerCheck() health.Check {
	if s.config.Keyless() {
		return health.Check{Part: replica.PartSigner, Known: s.keylessProblem}
	}
	isOutage := func(err error) bool { return errors.Is(err, provider.ErrOutage) }
	return health.Check{Part: replica.PartSigner, Outside: isOutage, Wake: &s.keeper.Changed, Try: s.trySigner, Known: func() error {
		_, _, err := s.activeIssuer()
		return err
	}}
}

// canIssue never blocks.
func (s *Server) canIssue() bool { return len(s.monitor.Problems().Blocking()) == 0 }

func (s *Server) processProblem() error {
	if s.draining.Load() {
		return errors.New("shutting down")
	}
	return nil
}

func (s *Server) storeProblem() error {
	if s.keeper.Current() == nil {
		return nil // the signer's check gives the cause
	}
	return s.keeper.StoreError()
}

func because(what string, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, cause)
}

func (s *Server) activeIssuer() (*keyset.Snapshot, *ca.Issuer, error) {
	keys := s.keeper.Current()
	if keys == nil {
		return nil, nil, errors.Join(errors.New("no keyset"), s.keeper.StoreError())
	}
	issuer, err := keys.Issuer(keys.Active(), s.env.Now())
	return keys, issuer, err
}

// trySigner leaves out the names of nodes and add-ons, since one that the CA may not sign for must not stop the rest.
func (s *Server) trySigner(context.Context) error {
	keys, issuer, err := s.activeIssuer()
	if err != nil {
		return err
	}
	return s.trials.TryServerName(keys.Keyset, issuer)
}

func (s *Server) tryCluster(ctx context.Context) error {
	if err := s.view.Wait(ctx); err != nil {
		return errors.Unwrap(err)
	}
	if s.view.BeforeTheCluster() {
		return nil
	}
	return s.view.InContact()
}
