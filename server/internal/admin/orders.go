package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// maxWaiver keeps a typing error from switching the key proof off for good.
const maxWaiver = 7 * 24 * time.Hour

// maxTakeovers leaves most of the room for denials to the operator, since a token can cause any number.
const maxTakeovers = 200

func checkTargets(nodes []string, all bool) error {
	if all == (len(nodes) > 0) {
		return refusal.New(refusal.BadRequest, "name some nodes, or all, but not both")
	}
	if len(nodes) > keyset.MaxOrders {
		return refusal.New(refusal.BadRequest, "more than %d nodes are named", keyset.MaxOrders)
	}
	for _, node := range nodes {
		if !machine.ValidName(node) {
			return refusal.New(refusal.BadRequest, "%q is not a node's name or a machine's ID", node)
		}
	}
	return nil
}

// without drops the orders for nodes.
func without(orders []policy.Order, nodes []string) []policy.Order {
	return slices.DeleteFunc(orders, func(o policy.Order) bool { return slices.Contains(nodes, o.Node) })
}

func who(nodes []string) string {
	if slices.Contains(nodes, policy.AllNodes) {
		return "all nodes"
	}
	return strings.Join(nodes, ", ")
}

// AllowNodes implements AdminService.
func (s *Service) AllowNodes(ctx context.Context, request *pb.AllowNodesRequest) (*pb.AllowNodesResponse, error) {
	nodes, duration := request.GetNodes(), request.GetDuration().AsDuration()
	if err := checkTargets(nodes, request.GetAll()); err != nil {
		return nil, err
	}
	if duration < 0 || duration > maxWaiver {
		return nil, refusal.New(refusal.BadRequest, "a waiver lasts from 0 to %s", maxWaiver)
	}
	if request.GetAll() {
		nodes = []string{policy.AllNodes}
	}
	plan, err := s.change(ctx, audit.Change{Action: "allow", Nodes: nodes}, request.GetOptions(), func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		if i := slices.IndexFunc(nodes, next.Orders.Expels); i >= 0 && !request.GetLiftsBans() {
			return refusal.New(refusal.StepNotPossible, "%s was expelled, so Kubernetes has a ban on it too", nodes[i]).
				Advise("Run `kubelet-ca nodes allow` with --kubeconfig, as someone who may list and delete admission policies.")
		}
		// To lift a denial must not also open the node to its Pods.
		waived := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return duration == 0 || next.Orders.CheckDenied([]string{node}) != nil })
		usual := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return slices.Contains(waived, node) })
		next.Orders.Denied = without(next.Orders.Denied, nodes)
		next.Orders.Allowed = without(next.Orders.Allowed, nodes)
		var parts []string
		if len(usual) > 0 {
			parts = append(parts, "allow "+who(usual)+", with the usual key proof")
		}
		if len(waived) > 0 {
			until := s.Now().Add(duration).UTC()
			parts = append(parts, "allow "+who(waived)+" without a key proof until "+text.Time(until))
			plans.Note(plan, "Each gets one certificate that way. Until it has, a pod that can reach its AWS credentials could get that one.")
			for _, node := range waived {
				next.Orders.Allowed = append(next.Orders.Allowed, policy.Order{Node: node, By: recordOf(ctx).Caller, Until: until})
			}
		}
		plan.Summary = strings.Join(parts, ", and ")
		return nil
	})
	return &pb.AllowNodesResponse{Plan: plan}, err
}

// deny puts an operator's denial in place of the node's waiver, and of any earlier denial that is no expulsion.
func deny(orders *policy.Orders, denial policy.Order) {
	orders.Allowed = without(orders.Allowed, []string{denial.Node})
	if orders.Expels(denial.Node) {
		return
	}
	// A takeover stays beside the denial, since it keeps the node's addresses from the thief.
	orders.Denied = slices.DeleteFunc(orders.Denied, func(o policy.Order) bool { return o.Node == denial.Node && !o.IsTakeover() })
	orders.Denied = append(orders.Denied, denial)
}

// DenyNodes implements AdminService.
func (s *Service) DenyNodes(ctx context.Context, request *pb.DenyNodesRequest) (*pb.DenyNodesResponse, error) {
	nodes := request.GetNodes()
	if err := checkTargets(nodes, false); err != nil {
		return nil, err
	}
	plan, err := s.change(ctx, audit.Change{Action: "deny", Nodes: nodes}, request.GetOptions(), func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		for _, node := range nodes {
			deny(&next.Orders, policy.Order{Node: node, By: recordOf(ctx).Caller})
		}
		plan.Summary = "deny " + strings.Join(nodes, ", ")
		plans.Note(plan, "A certificate that was already issued stays valid until it expires.")
		s.noteSources(ctx, nodes, plan)
		return nil
	})
	return &pb.DenyNodesResponse{Plan: plan}, err
}

// DenyTakenOver denies a name for which requester got a client certificate while its node was in use.
func (s *Service) DenyTakenOver(ctx context.Context, node, requester string) error {
	_, err := s.change(asServer(ctx), audit.Change{Action: "deny", Nodes: []string{node}}, nil, func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		next.Orders.Allowed = without(next.Orders.Allowed, []string{node})
		others := slices.DeleteFunc(slices.Clone(next.Orders.Denied), func(o policy.Order) bool { return !o.IsTakeover() || o.Node == node })
		if len(others) >= maxTakeovers {
			return refusal.New(refusal.StepNotPossible, "%d names are denied for takeovers already", maxTakeovers).Advise("Delete the token, and lift those that are no real node's.")
		}
		next.Orders.Denied = slices.DeleteFunc(next.Orders.Denied, func(o policy.Order) bool { return o.Node == node && o.IsTakeover() })
		next.Orders.Denied = append(next.Orders.Denied, policy.Takeover(node, requester))
		plan.Summary = plans.Text("deny " + node + ", since " + requester + " got a client certificate for that name while its node was in use")
		return nil
	})
	return err
}
