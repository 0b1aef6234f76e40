package server

import (
	"cmp"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/pause"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider/sources"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/csr"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
)

// mayLeadEvery is how often a replica asks itself whether it should lead.
const mayLeadEvery = 200 * time.Millisecond

// standUnlessOutdone stands for leader, until this replica cannot issue and another can: one full disk must not stop every CSR.
func (s *Server) standUnlessOutdone(ctx context.Context) error {
	if !s.mayLead() {
		return nil
	}
	ctx, withdraw := context.WithCancel(ctx)
	defer withdraw()
	go wait.UntilWithContext(ctx, func(context.Context) {
		if !s.mayLead() {
			s.log.Warn("making way for a replica that can issue")
			withdraw()
		}
	}, mayLeadEvery)
	return s.api.Lead(ctx, s.config.Namespace, s.config.Replica, s.lead)
}

// csrPipeline gathers the methods of csr.Pipeline.
type csrPipeline struct {
	*issuance.Pipeline
	*issuance.Signer
	*issuance.Recorder
	server *Server
}

// Approve refuses while verifiers might not trust what kube-controller-manager signs.
func (p csrPipeline) Approve(grant policy.Grant, record *audit.Record) error {
	if err := p.server.keylessProblem(); err != nil {
		return refusal.New(refusal.SignerUnavailable, "the server cannot leave the signing to kube-controller-manager").Because(err)
	}
	return p.Signer.Approve(grant, record)
}

// answerCSRs runs until ctx ends.
func (s *Server) answerCSRs(ctx context.Context) {
	witness := &csr.Witness{Log: s.audit, Keeper: s.keeper, Now: s.env.Now, Issued: s.metrics.Issued.WithLabelValues(string(audit.CSRAPI))}
	if s.machines.Ranges != nil && s.config.CSR.Mode != serverconfig.Observe {
		witness.Count = s.machines.Ranges.Count
	}
	controller := csr.Controller{
		CSR: s.config.CSR, Keyless: s.config.Keyless(), Client: s.api.Client, Policy: s.policy, Machines: s.machines, Nodes: s.view, Rewound: &s.api.Rewound,
		Events: s.events, Metrics: s.metrics, Log: s.log, Now: s.env.Now,
		Pipeline: csrPipeline{s.pipeline, s.signer, s.recorder, s}, Witness: witness,
		Takeovers: &csr.Takeovers{Nodes: s.view, Records: noderecord.Store{Client: s.api.Client, Namespace: s.config.Namespace}, Deny: s.admin.DenyTakenOver, Now: s.env.Now},
	}
	controller.Run(ctx)
}

// sweepRanges returns the round that keeps the holds and records in step with the Nodes.
func (s *Server) sweepRanges(upkeep *sources.Upkeep) func(context.Context) error {
	return func(ctx context.Context) error {
		keys, err := s.keeper.Require()
		if err != nil {
			return err
		}
		if err := s.clockProblem(); err != nil {
			return err
		}
		began := time.Now()
		err = upkeep.Sweep(ctx, keys.Orders.Terms(s.env.Now(), s.config.CertificateLifetime()), keys.Revision)
		// Some Nodes' addresses change all the time, so sweeps get a bounded share of it.
		pause.For(ctx, cmp.Or(s.env.SweepPause, max(time.Second, 4*time.Since(began))))
		return err
	}
}
