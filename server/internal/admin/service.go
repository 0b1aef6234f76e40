// Package admin is AdminService: who may call it, and how a change of the keyset is audited and committed.
package admin

import (
	"context"
	"crypto/x509"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider/sources"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
)

// maxAttached bounds the blockers in an error's details, which travel in HTTP/2 trailers.
const maxAttached = 200

// Service implements AdminService.
type Service struct {
	pb.UnimplementedAdminServiceServer

	Config *serverconfig.Config
	// API is nil where the server runs with no Kubernetes API.
	API      *cluster.API
	Cluster  *cluster.View
	Machines *sources.Set
	Keeper   *keyset.Keeper
	Rotation *rotation.Steps
	Audit    *audit.Log
	Recorder *issuance.Recorder
	Log      *slog.Logger
	Now      func() time.Time
	// CheckClock says why Now cannot be trusted, if it cannot.
	CheckClock func() error
	// Replicas returns the live replicas. It always includes this one, even with an error.
	Replicas func(context.Context) ([]replica.Status, error)
	// ProbeMachine dials the kubelet of a machine that has no Node.
	ProbeMachine func(ctx context.Context, address string) ([]*x509.Certificate, error)
	// SimulatedKubelets listen on loopback, each on a port of its own.
	SimulatedKubelets bool

	// readers counts the calls that are reading the audit log.
	readers atomic.Int32
}

// A step edits next, a copy of base, and fills in the plan. It changes nothing else.
type step func(base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error

// change runs a step on the stored keyset. The gates see the very revision that the result replaces.
func (s *Service) change(ctx context.Context, entry audit.Change, options *pb.ChangeOptions, apply step) (*pb.Plan, error) {
	base, version, err := s.readKeyset(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := s.checkStoreIsNewest(ctx, base); err != nil {
		return nil, err
	}
	next, plan := base.Clone(), &pb.Plan{Revision: base.Revision}
	next.Revision++
	if err := apply(base, next, plan); err != nil {
		return nil, err
	}
	next.Orders.Allowed = slices.DeleteFunc(next.Orders.Allowed, func(o policy.Order) bool { return s.Now().After(o.Until) })
	makeRoom(next, plan)
	if err := next.CheckGrowth(base.Keyset); err != nil {
		return nil, err
	}
	return s.finish(ctx, entry, options, plan, next.Revision, func() error {
		if err := s.Rotation.SignCrosses(base, next, recordOf(ctx)); err != nil {
			return err
		}
		return s.Keeper.Commit(ctx, next, version)
	})
}

// readKeyset returns the stored keyset, if it is at the revision that the caller expects.
func (s *Service) readKeyset(ctx context.Context, options *pb.ChangeOptions) (*keyset.Snapshot, keyset.Version, error) {
	base, version, err := s.Keeper.Refresh(ctx)
	if err != nil {
		return nil, version, refusal.New(refusal.KeysetUnavailable, "%v", err)
	}
	if want := options.GetExpectedRevision(); want != 0 && want != base.Revision {
		return nil, version, refusal.New(refusal.KeysetConflict, "the keyset is at revision %d, not %d: someone else changed it, so this changed nothing", base.Revision, want)
	}
	return base, version, nil
}

func makeRoom(next *keyset.Keyset, plan *pb.Plan) {
	if ended := next.MakeRoom(); ended > 0 {
		plan.Summary += ", and end " + text.Count(ended, "waiver") + " to make room in the keyset"
	}
}

// checkStoreIsNewest keeps a replica with no memory of its own from building on a store that went back in time.
func (s *Service) checkStoreIsNewest(ctx context.Context, base *keyset.Snapshot) error {
	if s.Config.Keyset.Store != serverconfig.Secret {
		return nil
	}
	replicas, _ := s.Replicas(ctx) // the gates that need all of them say so
	i := slices.IndexFunc(replicas, func(r replica.Status) bool { return r.Revision > base.Revision })
	if i < 0 {
		return nil
	}
	if again, _, err := s.Keeper.Refresh(ctx); err == nil && again.Revision >= replicas[i].Revision {
		return refusal.New(refusal.KeysetConflict, "someone else changed the keyset first, so this changed nothing")
	}
	return refusal.New(refusal.KeysetUnavailable, "the replica %s has revision %d, and %s only %d; back up there, and restore that",
		replicas[i].Name, replicas[i].Revision, s.Keeper.Store, base.Revision)
}

// finish applies the options to a plan, then audits it, then commits it.
func (s *Service) finish(ctx context.Context, entry audit.Change, options *pb.ChangeOptions, plan *pb.Plan, revision uint64, commit func() error) (*pb.Plan, error) {
	if len(options.GetReason()) > rpc.MaxReason {
		return nil, refusal.New(refusal.BadRequest, "the reason is over %d bytes", rpc.MaxReason)
	}
	if err := s.gateOnClock(entry.Action); err != nil {
		return nil, err
	}
	entry.Reason = text.Printable(options.GetReason())
	plan.Cluster = s.Config.ClusterName
	plan.Reason = entry.Reason
	if options.GetDryRun() {
		return plan, nil
	}
	if len(plan.GetBlockers()) > 0 && !options.GetForce() {
		return nil, gateClosed(plan)
	}
	entry.Summary = plan.GetSummary()
	entry.CA = plan.GetCaId()
	entry.Revision = revision
	entry.Forced = options.GetForce()
	for _, blocker := range plan.GetBlockers() {
		entry.Overrode = append(entry.Overrode, label(blocker))
	}
	record := *recordOf(ctx)
	record.Event, record.Change = audit.Changing, &entry
	if err := s.Audit.Write(record); err != nil {
		return nil, audit.Unavailable(err)
	}
	if err := commit(); err != nil {
		refused := refusal.From(err)
		record.Event = audit.ChangeFailed
		record.Reason = refused.Reason
		record.Detail = refused.Detail
		if err := s.Audit.Write(record); err != nil {
			s.Log.Error("cannot audit a failed change", "requestID", record.RequestID, "error", err)
		}
		return nil, refused
	}
	s.Log.Info("made a change", "by", record.Caller, "change", entry.Summary, "revision", revision, "forced", entry.Forced)
	plan.Applied, plan.Revision = true, revision
	return plan, nil
}

// gateOnClock cannot be forced, since the other gates and the dates in the keyset go by the clock.
// A backup and a denial depend on no time, and may be urgent.
func (s *Service) gateOnClock(action string) error {
	if action == "backup" || action == "deny" || action == "expel" {
		return nil
	}
	if err := s.CheckClock(); err != nil {
		return refusal.New(refusal.ClockSkew, "the replica %s changes nothing: %v", s.Config.Replica, err).Advise("Set that host's clock, or use another replica.")
	}
	return nil
}

func gateClosed(plan *pb.Plan) error {
	var names []string
	for _, blocker := range plan.GetBlockers() {
		names = append(names, label(blocker))
	}
	if extra := len(names) - maxAttached; extra > 0 {
		plan.Blockers = plan.GetBlockers()[:maxAttached]
		plans.Note(plan, "%d more are not shown; --dry-run lists all.", extra)
	}
	refused := refusal.New(refusal.GateClosed, "refused to %s, because of %s", plan.GetSummary(), text.List(names, 5))
	refused.Attachment = plan
	return refused
}

func label(blocker *pb.Blocker) string {
	return strings.ToLower(strings.TrimPrefix(blocker.GetKind().String(), "BLOCKER_KIND_")) + " " + blocker.GetName()
}
