package admin

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/hold"
	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// ReleaseNodes implements AdminService.
func (s *Service) ReleaseNodes(ctx context.Context, request *pb.ReleaseNodesRequest) (*pb.ReleaseNodesResponse, error) {
	if err := s.needNodes(); err != nil {
		return nil, err
	}
	keys, _, err := s.readKeyset(ctx, request.GetOptions())
	if err != nil {
		return nil, err
	}
	ending, forgetting, err := s.toRelease(ctx, request.GetNodes())
	if err != nil {
		return nil, err
	}
	plan := &pb.Plan{Revision: keys.Revision}
	entry := audit.Change{Action: "release"}
	var each []string
	for _, h := range ending {
		entry.Nodes = append(entry.Nodes, h.Node, h.Address.String())
		each = append(each, fmt.Sprintf("%s from %s", h.Address, h.Node))
		node, _ := s.Cluster.Node(h.Node)
		if _, listed := node.Listed(); slices.Contains(listed, h.Address) && !keys.Orders.Denies(h.Node) {
			plans.Note(plan, "The Node %s still lists %s, so no other node gets it. Delete that Node, or run `kubelet-ca nodes deny %[1]s`.", h.Node, h.Address)
		}
	}
	for _, record := range forgetting {
		if !slices.Contains(entry.Nodes, record.Node) {
			entry.Nodes = append(entry.Nodes, record.Node)
			each = append(each, record.Node+" from its past")
		}
		notePast(plan, record)
	}
	plan.Summary = plans.Text("release " + strings.Join(each, ", "))
	plans.Note(plan, "A certificate that was already issued stays valid until it expires.")
	plan, err = s.finish(ctx, entry, request.GetOptions(), plan, keys.Revision, func() error { return s.release(ctx, ending, forgetting) })
	return &pb.ReleaseNodesResponse{Plan: plan}, err
}

func notePast(plan *pb.Plan, record *noderecord.Record) {
	if len(record.Certified) > 0 {
		plans.Note(plan, "Its certificates for %s no longer count against %s.", text.List(sortedAddresses(record.Certified), 5), record.Node)
	}
	if len(record.Barred) > 0 {
		plans.Note(plan, "%s may then inherit %s, which it listed while another node held it.", record.Node, text.List(sortedAddresses(record.Barred), 5))
	}
	if record.Former != nil {
		plans.Note(plan, "A range may then answer for %s, which was the machine %s.", record.Node, record.Former.ID)
	}
}

func sortedAddresses[V any](byAddress map[netip.Addr]V) []string {
	return policy.Names{IPs: slices.SortedFunc(maps.Keys(byAddress), netip.Addr.Compare)}.Strings()
}

func (s *Service) nodeRecords() noderecord.Store {
	return noderecord.Store{Client: s.API.Client, Namespace: s.Config.Namespace}
}

func (s *Service) release(ctx context.Context, ending []hold.Hold, forgetting []*noderecord.Record) error {
	for _, h := range ending {
		if err := s.holds().End(ctx, h); err != nil {
			return hold.Unavailable(err)
		}
	}
	for _, record := range forgetting {
		clear(record.Certified)
		clear(record.Barred)
		record.Former = nil
		if err := s.nodeRecords().Put(ctx, record); err != nil {
			return noderecord.Unavailable(err)
		}
	}
	return nil
}

// toRelease returns the holds of nodes, or on addresses, and the records of the nodes. Each of targets must have one or the other.
func (s *Service) toRelease(ctx context.Context, targets []string) (chosen []hold.Hold, records []*noderecord.Record, _ error) {
	if len(targets) == 0 {
		return nil, nil, refusal.New(refusal.BadRequest, "name some nodes or addresses")
	}
	holds, err := s.holds().List(ctx)
	if err != nil {
		return nil, nil, hold.Unavailable(err)
	}
	all, err := s.nodeRecords().List(ctx)
	if err != nil {
		return nil, nil, noderecord.Unavailable(err)
	}
	for _, target := range targets {
		addr, _ := netip.ParseAddr(target) // or else it is a name
		matches := slices.DeleteFunc(slices.Clone(holds), func(h hold.Hold) bool { return h.Node != target && h.Address != addr.Unmap() })
		record := all[target]
		if len(matches) == 0 && record == nil {
			return nil, nil, refusal.New(refusal.BadRequest, "%q is neither a held address nor a node that holds or has had one", target).
				Advise("`kubelet-ca nodes list --output json` shows what each node holds.")
		}
		chosen = append(chosen, slices.DeleteFunc(matches, func(h hold.Hold) bool { return slices.Contains(chosen, h) })...)
		if record != nil && !slices.Contains(records, record) {
			records = append(records, record)
		}
	}
	return chosen, records, nil
}
