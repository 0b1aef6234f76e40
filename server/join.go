package server

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"sync"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/server/internal/health"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
	"github.com/kubeletca/kubelet-ca/server/internal/joins"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
	"github.com/kubeletca/kubelet-ca/server/internal/metrics"
)

func (s *Server) newJoiner() *issuance.Joiner {
	joiner := &issuance.Joiner{Pipeline: s.pipeline}
	if s.config.Join.IsOn() {
		joiner.Machines = s.provider
		joiner.CA = &issuance.ClientCA{Cluster: s.view, Now: s.env.Now}
		joiner.CA.CertFile, joiner.CA.KeyFile = s.config.JoinCA()
	}
	return joiner
}

// followJoinCA tries the join CA until ctx ends. A failure stops joins, and nothing else.
func (s *Server) followJoinCA(ctx context.Context) {
	loop.Reconcile(ctx, s.log, "trying the join CA", 10*time.Second, nil, func(ctx context.Context) error {
		_ = s.view.Wait(ctx) // the health check reports a view that does not settle
		was, err := s.joiner.CA.Problem(), s.joiner.CA.Try(ctx)
		now := s.joiner.CA.Problem()
		if s.metrics.JoinBlocked.Set(metrics.Bool(now != nil)); (was == nil) != (now == nil) {
			s.statusChanged.Fire()
		}
		return err
	})
}

func (s *Server) joinStatus() *replica.Join {
	if !s.config.Join.IsOn() {
		return nil
	}
	status := &replica.Join{APIServer: s.config.Join.APIServer, AnySource: s.config.Policy.SourceAddress == policy.IgnoreSource}
	if err := s.joiner.CA.Problem(); errors.Is(err, issuance.ErrUntried) {
		status.Untried = true
	} else if err != nil {
		status.Problem = health.Describe(err)
	}
	return status
}

// apiServerCAs returns what a joining node should verify the API server with: what this server does, or else the client CAs.
func (s *Server) apiServerCAs() []*x509.Certificate {
	if s.api.Roots != nil {
		return s.api.Roots
	}
	return s.view.ClientCAs()
}

// keepJoinRecords runs until ctx ends.
func (s *Server) keepJoinRecords(ctx context.Context) {
	ledger := &joins.Ledger{Records: s.pipeline.History.Records, Machines: s.provider, Cluster: s.view, Log: s.log, Now: s.env.Now}
	_ = s.view.Wait(ctx) // or else a later round finds the Nodes
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		loop.Reconcile(ctx, s.log, "removing the records of ended instances", cmp.Or(s.env.JoinSweep, 5*time.Minute), nil, ledger.Sweep)
	})
	loop.Reconcile(ctx, s.log, "recording the instances that have joined", 10*time.Second, s.view.Moved(), func(ctx context.Context) error {
		defer loop.Pause(ctx, cmp.Or(s.env.SweepPause, time.Second)) // some Nodes' addresses change all the time
		return ledger.RecordNodes(ctx)
	})
}
