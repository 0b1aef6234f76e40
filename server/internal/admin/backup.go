package admin

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// BackupKeyset implements AdminService. It returns the last good keyset even if the store has lost it.
func (s *Service) BackupKeyset(ctx context.Context, _ *pb.BackupKeysetRequest) (*pb.BackupKeysetResponse, error) {
	keys, _, err := s.Keeper.Refresh(ctx)
	if keys == nil {
		return nil, refusal.New(refusal.KeysetUnavailable, "%v", err)
	}
	response := &pb.BackupKeysetResponse{}
	// It changes nothing, but keys leave, so it is audited like a change.
	_, err = s.finish(ctx, audit.Change{Action: "backup"}, nil, &pb.Plan{Summary: "back up the keyset"}, keys.Revision, func() (err error) {
		response.Keyset, err = keys.MarshalWithKeys()
		return err
	})
	return response, err
}

// restore stores a backup as the next revision.
func (s *Service) restore(ctx context.Context, backup []byte, options *pb.ChangeOptions) (*pb.Plan, error) {
	next, err := keyset.Parse(backup)
	if err != nil {
		return nil, refusal.New(refusal.BadRequest, "the backup %v", err)
	}
	if s.Config.Keyless() && next.HoldsKeys() {
		return nil, refusal.New(refusal.NoCA, "the backup has a CA's key in it, and these servers only approve")
	}
	plan := &pb.Plan{Summary: fmt.Sprintf("restore the backup of revision %d", next.Revision)}
	// The store is read directly, since the keeper will not follow one that has gone back in time.
	stored, version, err := keyset.Read(ctx, s.Keeper.Store)
	var storedRevision uint64
	switch {
	case err == nil:
		storedRevision = stored.Revision
	case errors.Is(err, keyset.ErrUnreadable):
		return nil, refusal.New(refusal.StepNotPossible, "the keyset in %s %v; move it aside first", s.Keeper.Store, err)
	case !errors.Is(err, keyset.ErrAbsent):
		return nil, refusal.New(refusal.KeysetUnavailable, "reading %s: %v", s.Keeper.Store, err)
	}
	current, _, _ := s.Keeper.Refresh(ctx)
	if current != nil {
		if want := options.GetExpectedRevision(); want != 0 && want != current.Revision {
			return nil, refusal.New(refusal.KeysetConflict, "the keyset is at revision %d, not %d", current.Revision, want)
		}
		plan.Revision = current.Revision
	}
	s.Rotation.Restore(current, next, options.GetForce(), plan)
	makeRoom(next, plan)
	next.Revision = max(next.Revision, storedRevision, plan.GetRevision())
	// Replicas take only a higher revision than they hold. One that cannot be listed will say so in its status.
	replicas, _ := s.Replicas(ctx)
	for i := range replicas {
		next.Revision = max(next.Revision, replicas[i].Revision)
	}
	next.Revision++
	next.TouchBundle(s.Now())
	return s.finish(ctx, audit.Change{Action: "restore"}, options, plan, next.Revision, func() error { return s.Keeper.Commit(ctx, next, version) })
}

// UploadKeyset implements AdminService.
func (s *Service) UploadKeyset(stream pb.AdminService_UploadKeysetServer) error {
	var backup []byte
	var options *pb.ChangeOptions
	for first := true; ; first = false {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return refusal.New(refusal.BadRequest, "the backup did not arrive whole").Because(err)
		}
		if first {
			options = message.GetOptions()
		}
		backup = append(backup, message.GetPart()...)
		if len(backup) > int(bounded.Small) {
			return refusal.New(refusal.BadRequest, "the backup is over %d MiB", bounded.Small>>20)
		}
	}
	plan, err := s.restore(stream.Context(), backup, options)
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.UploadKeysetResponse{Plan: plan})
}

// MigrateKeyset implements AdminService. It works before or after keyset.store is switched.
func (s *Service) MigrateKeyset(ctx context.Context, request *pb.MigrateKeysetRequest) (*pb.MigrateKeysetResponse, error) {
	if s.API == nil {
		return nil, refusal.New(refusal.StepNotPossible, "the server has no Kubernetes API to keep a Secret in; give it --kubeconfig")
	}
	from, to := keyset.Directory(s.Config.StateDir), keyset.Secret{Client: s.API.Client.CoreV1(), Namespace: s.Config.Namespace}
	k, _, err := keyset.Read(ctx, from)
	if err != nil {
		return nil, refusal.New(refusal.StepNotPossible, "the keyset in %s %v", from, err)
	}
	if current := s.Keeper.Current(); current != nil && current.Revision > k.Revision {
		return nil, refusal.New(refusal.StepNotPossible, "%s holds revision %d, and the server has since moved to %d; use `keyset backup` and `keyset restore`", from, k.Revision, current.Revision)
	}
	if _, _, err := keyset.Read(ctx, to); err == nil || errors.Is(err, keyset.ErrUnreadable) {
		return nil, refusal.New(refusal.StepNotPossible, "%s exists already", to)
	} else if !errors.Is(err, keyset.ErrAbsent) {
		return nil, refusal.New(refusal.KeysetUnavailable, "reading %s: %v", to, err)
	}
	plan := &pb.Plan{Summary: fmt.Sprintf("copy the keyset from %s to %s", from, to), Revision: k.Revision}
	if s.Config.Keyset.Store == serverconfig.Directory {
		plans.Note(plan, "Set keyset.store to secret and restart this server before you change anything else.")
	}
	plans.Note(plan, "Once the server uses the Secret, delete %s: it holds any generated keys.", from)
	plan, err = s.finish(ctx, audit.Change{Action: "migrate"}, request.GetOptions(), plan, k.Revision, func() error {
		if err := keyset.Create(ctx, to, k); err != nil {
			return refusal.New(refusal.KeysetUnavailable, "writing %s: %v", to, err)
		}
		return nil
	})
	return &pb.MigrateKeysetResponse{Plan: plan}, err
}
