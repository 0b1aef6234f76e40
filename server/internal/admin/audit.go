package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

const (
	// maxReaders keeps viewers from taking the CPU and the disk that nodes need.
	maxReaders = 4
	batchSize  = 64 << 10
	apiTimeout = 3 * time.Second
)

func (s *Service) leases() replica.Leases {
	return replica.Leases{Client: s.API.Client, Namespace: s.Config.Namespace}
}

// ListAuditLogs implements AdminService.
func (s *Service) ListAuditLogs(ctx context.Context, _ *pb.ListAuditLogsRequest) (*pb.ListAuditLogsResponse, error) {
	addresses := map[string]string{}
	live, err := s.Replicas(ctx)
	if s.API != nil && err == nil {
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		var names []string
		names, err = s.leases().WithLogs(ctx)
		for _, name := range names {
			addresses[name] = ""
		}
	}
	for i := range live {
		addresses[live[i].Name] = live[i].Address
	}
	response := &pb.ListAuditLogsResponse{Replica: s.Config.Replica}
	if err != nil {
		response.Error = plans.Text(err.Error())
	}
	for _, name := range slices.Sorted(maps.Keys(addresses)) {
		response.Logs = append(response.Logs, &pb.AuditLog{Replica: name, Address: addresses[name]})
	}
	return response, nil
}

// withLog calls read with the files of the log, if this is the replica that the caller wants.
func (s *Service) withLog(ctx context.Context, wanted string, read func(*audit.Files) error) error {
	if wanted != "" && wanted != s.Config.Replica {
		return refusal.New(refusal.BadRequest, "this is the replica %s, and not %q", s.Config.Replica, wanted).Advise("Check the replicas' advertise settings.")
	}
	defer s.readers.Add(-1)
	if s.readers.Add(1) > maxReaders {
		return refusal.New(refusal.Overloaded, "%d calls are reading the audit log already", maxReaders).Advise("Try again when one has ended.")
	}
	files, err := s.Audit.Files(ctx)
	if err == nil {
		defer files.Close()
		err = read(files)
	}
	if _, refused := errors.AsType[*refusal.Error](err); err == nil || refused {
		return err
	}
	return refusal.New(refusal.AuditUnavailable, "the audit log was not read to its end: %v", err).Advise("Look at its files on the replica's host.")
}

func timeOrZero(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

// subjectOf returns a node's name, a machine's ID or an address, as records write it.
func subjectOf(given string) (string, error) {
	if addr, err := netip.ParseAddr(given); err == nil {
		return addr.Unmap().WithZone("").String(), nil
	}
	if name := strings.ToLower(given); machine.ValidName(name) {
		return name, nil
	}
	return "", refusal.New(refusal.BadRequest, "%q is not a node's name, a machine's ID or an IP address", given).Advise("Give one in full.")
}

func (s *Service) queryOf(request *pb.ReadAuditRequest) (*audit.Query, error) {
	if len(request.GetNodes()) > rpc.MaxAuditTerms || len(request.GetEvents()) > rpc.MaxAuditTerms {
		return nil, refusal.New(refusal.BadRequest, "a query may name %d nodes, and as many events", rpc.MaxAuditTerms)
	}
	query := &audit.Query{Since: timeOrZero(request.GetSince()), Until: timeOrZero(request.GetUntil())}
	for _, node := range request.GetNodes() {
		subject, err := subjectOf(node)
		if err != nil {
			return nil, err
		}
		query.About = append(query.About, subject)
	}
	for _, event := range request.GetEvents() {
		query.Events = append(query.Events, audit.Event(event))
	}
	if request.GetValid() {
		// A clock that is ahead would leave out certificates that are still valid.
		if err := s.CheckClock(); err != nil {
			return nil, refusal.New(refusal.ClockSkew, "the replica %s cannot tell which certificates are valid: %v", s.Config.Replica, err).
				Advise("Set that host's clock, or leave out --valid.")
		}
		query.ValidAt = s.Now()
	}
	return query, nil
}

// ReadAudit implements AdminService.
func (s *Service) ReadAudit(request *pb.ReadAuditRequest, stream pb.AdminService_ReadAuditServer) error {
	query, err := s.queryOf(request)
	if err != nil {
		return err
	}
	kept, keptErr := s.keptHead(stream.Context())
	return s.withLog(stream.Context(), request.GetReplica(), func(files *audit.Files) error {
		files.Kept = kept
		// Send encodes a batch before it returns, so one buffer serves them all.
		batch, buffer := &pb.ReadAuditResponse{}, make([]byte, 0, 2*batchSize)
		err := files.Select(stream.Context(), query, func(line []byte) error {
			buffer = append(buffer, line...)
			batch.Lines = append(batch.Lines, buffer[len(buffer)-len(line):])
			if len(buffer) < batchSize {
				return nil
			}
			full := batch
			batch, buffer = &pb.ReadAuditResponse{}, buffer[:0]
			return stream.Send(full)
		})
		if err == nil {
			batch.Gaps, err = s.gaps(stream.Context(), files, query)
		}
		if keptErr != nil {
			batch.KeptHeadError = plans.Text(keptErr.Error())
		}
		err = cmp.Or(stream.Send(batch), err)
		if errors.Is(stream.Context().Err(), context.Canceled) {
			return nil // the caller has left, as `| head` makes it do
		}
		return err
	})
}

// gaps returns, as JSON, those that could matter to a query.
func (s *Service) gaps(ctx context.Context, files *audit.Files, query *audit.Query) ([]byte, error) {
	lifetime := max(s.Config.CertificateLifetime(), s.Config.Join.Lifetime)
	for i := range s.Config.CSR.VirtualKubelets {
		lifetime = max(lifetime, s.Config.CSR.VirtualKubelets[i].Lifetime)
	}
	gaps, err := files.Gaps(ctx, query, lifetime)
	if err != nil || len(gaps) == 0 {
		return nil, err
	}
	return json.Marshal(gaps)
}

// VerifyAudit implements AdminService.
func (s *Service) VerifyAudit(ctx context.Context, request *pb.VerifyAuditRequest) (*pb.VerifyAuditResponse, error) {
	if len(request.GetHeads()) > rpc.MaxAuditTerms {
		return nil, refusal.New(refusal.BadRequest, "a call may name %d heads", rpc.MaxAuditTerms)
	}
	heads := make([]audit.Head, len(request.GetHeads()))
	for i, head := range request.GetHeads() {
		if err := heads[i].UnmarshalText([]byte(head)); err != nil {
			return nil, refusal.New(refusal.BadRequest, "%v", err)
		}
	}
	// The head is read before the files are opened, so that it cannot be ahead of them.
	response := &pb.VerifyAuditResponse{}
	kept, err := s.keptHead(ctx)
	if err != nil {
		response.KeptHeadError = plans.Text(err.Error())
	} else if kept.Seq > 0 {
		response.KeptHead = kept.String()
	}
	return response, s.withLog(ctx, request.GetReplica(), func(files *audit.Files) error {
		files.Kept = kept
		verification, err := files.Verify(ctx, timeOrZero(request.GetSince()), heads...)
		if err == nil {
			response.Verification, err = json.Marshal(verification)
		}
		return err
	})
}

func (s *Service) keptHead(ctx context.Context) (audit.Head, error) {
	if s.API == nil {
		return audit.Head{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	return s.leases().Head(ctx, s.Config.Replica)
}
