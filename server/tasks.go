package server

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/provider/sources"
	"github.com/kubeletca/kubelet-ca/server/internal/drift"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// tasks is all of a replica's background work. What its tasks remember starts afresh with each call, and so with each term of leadership.
func (s *Server) tasks() []loop.Task {
	c := &s.config
	newKeyset := &s.keeper.Changed
	pruner := &auditPruner{Server: s, pruner: audit.Pruner{Log: s.audit, Retention: c.Audit.Retention}}
	tasks := []loop.Task{
		{Name: "following the keyset", Run: s.keeper.Run},
		{Name: "trying the CAs", Run: s.trials.Run, Off: c.Keyless()},
		{Name: "bringing a keyset with no key in step with the config", Every: time.Second, Wake: newKeyset, Do: s.withKeyset(s.settleKeyless)},
		{Name: "following the cluster", Run: s.view.Run},
		{Name: "checking its health", Run: s.monitor.Run},
		{Name: "acting on its health", Every: time.Second, Wake: &s.monitor.Changed, Do: s.newHealthFollower().follow},
		{Name: "renewing the server's certificate", Every: 5 * time.Second, Wake: newKeyset, Do: s.renewIdentity},
		{Name: "writing the bundle's file", Every: 10 * time.Second, Wake: newKeyset, Do: s.withKeyset(s.writeBundle)},
		{Name: "pruning the audit log", Every: time.Second, Long: true, Do: pruner.pruneIfDue, Off: c.Audit.Retention <= 0},

		{Name: "supervising the reissue order", Leader: true, Every: 2 * time.Second, Do: s.admin.SuperviseReissue},
	}
	if s.api == nil {
		return append(tasks, loop.Task{Name: "leading", Run: s.lead})
	}

	head := &headKeeper{Server: s}
	peers := &peerMemory{Server: s}
	upkeep := &sources.Upkeep{Set: s.machines, Changes: s.view.TakeChanges}
	relapses := &drift.Relapses{ConfigMaps: s.api.Client.CoreV1().ConfigMaps(c.Namespace), Nodes: s.view.Nodes, Events: s.events}
	surveyor := &surveyor{Server: s, relapses: relapses, upkeep: upkeep}
	verifiers := s.newVerifierWatch()
	ledger := s.newJoinLedger()
	noJoins := len(c.NodeRoles) == 0 && !c.Join.IsOn()
	noHolds := s.machines.Ranges == nil || c.CSR.Mode == serverconfig.Observe
	return append(tasks, []loop.Task{
		{Name: "writing Events", Run: s.events.Run},
		{Name: "reporting in the replica's Lease", Every: replica.RenewEvery, Wake: &s.statusChanged, Do: s.report, Last: s.withdraw},
		{Name: "keeping the audit log's head in the cluster", Every: replica.RenewEvery, Do: head.keep, Last: head.keepLast},
		{Name: "publishing the server's own certificate", Every: replica.RenewEvery, Wake: &s.identityChanged, Do: s.withKeyset(s.publishIdentity), Off: !c.Keyless()},
		{Name: "remembering the other replicas", Every: replica.RenewEvery, Do: peers.remember},
		{Name: "comparing clocks", Every: replica.RenewEvery, Wake: &s.view.ContactChanged, Do: s.hearWitnesses, Off: !s.comparesClocks()},
		{Name: "remembering who has each name", Every: 5 * time.Second, Do: s.rememberBackers, Off: s.provider == nil},
		{Name: "trying the join CA", Every: 10 * time.Second, Do: s.tryJoinCA, Off: !c.Join.IsOn()},
		{Name: "standing for leader", Every: mayLeadEvery, Long: true, Do: s.standUnlessOutdone},

		{Name: "answering CSRs", Leader: true, Run: s.answerCSRs},
		{Name: "publishing the bundle's ConfigMap", Leader: true, Every: 10 * time.Second, Wake: newKeyset, Do: s.withKeyset(s.publishBundle)},
		{Name: "keeping add-ons' certificates", Leader: true, Every: min(10*time.Second, c.Lifetime/10), Wake: newKeyset, Do: s.withKeyset(s.addons.Sync)},
		{Name: "pruning old Leases", Leader: true, Every: time.Hour, Do: s.pruneLeases},
		{Name: "surveying the kubelets", Leader: true, Every: time.Second, Long: true, Do: surveyor.lookIfDue, Last: surveyor.withdrawMetrics},
		{Name: "remembering which kubelets verified", Leader: true, Every: time.Minute, Wake: &relapses.Surveyed, Do: surveyor.reportRelapses},
		{Name: "reading the verifiers", Leader: true, Every: time.Second, Do: verifiers.lookIfDue, Last: verifiers.withdrawMetrics},
		{Name: "recording the instances that have joined", Leader: true, Every: 10 * time.Second, Wake: s.view.Moved(), Do: ledger.record, Off: noJoins},
		{Name: "removing the records of ended instances", Leader: true, Every: cmp.Or(s.env.JoinSweep, 5*time.Minute), Do: ledger.sweep, Off: noJoins},
		{Name: "ending holds on addresses", Leader: true, Every: 10 * time.Second, Wake: s.view.Moved(), Do: s.sweepRanges(upkeep), Off: noHolds},
	}...)
}

// work runs the tasks of every replica until ctx ends.
func (s *Server) work(ctx context.Context) {
	loop.Run(ctx, s.log, slices.DeleteFunc(s.tasks(), func(t loop.Task) bool { return t.Leader })...)
}

// lead runs the leader's tasks until ctx ends.
func (s *Server) lead(ctx context.Context) {
	s.log.Info("leading")
	s.metrics.Leader.Set(1)
	defer s.metrics.Leader.Set(0)
	loop.Run(ctx, s.log, slices.DeleteFunc(s.tasks(), func(t loop.Task) bool { return !t.Leader })...)
}
