package admin

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/agents"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// ReissueNodes implements AdminService.
func (s *Service) ReissueNodes(ctx context.Context, request *pb.ReissueNodesRequest) (*pb.ReissueNodesResponse, error) {
	response := &pb.ReissueNodesResponse{}
	within := request.GetWithin().AsDuration()
	if err := checkTargets(request.GetNodes(), request.GetAll()); err != nil && !request.GetCancel() {
		return nil, err
	}
	if within < 0 {
		return nil, refusal.New(refusal.BadRequest, "the window is negative")
	}
	var err error
	response.Plan, err = s.change(ctx, audit.Change{Action: "reissue", Nodes: request.GetNodes()}, request.GetOptions(), func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
		if request.GetCancel() {
			if next.Reissue == nil {
				return refusal.New(refusal.StepNotPossible, "there is no reissue order")
			}
			plan.Summary, next.Reissue = "cancel the reissue order "+next.Reissue.ID, nil
			return nil
		}
		if err := s.countAgents(ctx, request.GetNodes(), response, plan); err != nil {
			return err
		}
		who := strings.Join(request.GetNodes(), ", ")
		if request.GetAll() {
			who = "all nodes"
		}
		plan.Summary = fmt.Sprintf("reissue %s within %s", who, within)
		if request.GetRestartKubelets() {
			plan.Summary += ", restarting kubelets"
		} else if restarts := int(response.GetRestarts()); restarts > 0 {
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "restarts", text.Count(restarts, "kubelet")+" would serve a new certificate only after a restart",
				"pass --restart-kubelets, or wait for ordinary renewal")
		}
		if old := next.Reissue; s.wouldCutShort(ctx, old, request.GetNodes()) {
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "order "+old.ID, "it is still under way for other nodes, and there is one order at a time",
				"name its nodes too, or wait until "+text.Time(old.StartedAt.Add(old.Within+keyset.LastTurn))+", or --cancel it")
		}
		next.Reissue = &keyset.Reissue{
			ID: strings.ToLower(rand.Text()[:8]), Nodes: request.GetNodes(), StartedAt: s.Now().UTC(), Within: within,
			RestartKubelets: request.GetRestartKubelets(), MaxFailures: max(1, int(request.GetMaxFailures())),
		}
		return nil
	})
	return response, err
}

// wouldCutShort reports whether an order for nodes, or for all if none, would leave some of old's nodes without their turn.
func (s *Service) wouldCutShort(ctx context.Context, old *keyset.Reissue, nodes []string) bool {
	if len(nodes) == 0 || !old.Open(s.Now()) || s.Now().After(old.StartedAt.Add(old.Within+keyset.LastTurn)) {
		return false
	}
	replicas, _ := s.Replicas(ctx) // an agent that cannot be seen counts as waiting
	roster, _ := replica.MergeAgents(replicas)
	return len(old.Nodes) == 0 || slices.ContainsFunc(old.Nodes, func(node string) bool {
		return roster[node].Order != old.ID && !slices.Contains(nodes, node)
	})
}

func (s *Service) countAgents(ctx context.Context, nodes []string, response *pb.ReissueNodesResponse, plan *pb.Plan) error {
	replicas, err := s.Replicas(ctx)
	roster, complete := replica.MergeAgents(replicas)
	if err != nil || !complete {
		plans.Note(plan, "Not every replica's list of agents could be read, so these counts may be low.")
	}
	known := slices.Collect(maps.Keys(roster))
	if s.Cluster.Synced() {
		known = nil
		for _, node := range s.Cluster.Nodes() {
			known = append(known, node.Name)
		}
	}
	if len(nodes) == 0 {
		nodes = known
	} else if i := slices.IndexFunc(nodes, func(node string) bool { return !slices.Contains(known, node) }); i >= 0 && s.Cluster.Synced() {
		return refusal.New(refusal.BadRequest, "there is no Node named %q", nodes[i])
	}
	for _, name := range slices.Sorted(slices.Values(nodes)) {
		agent, ok := roster[name]
		if !ok {
			response.NodesWithoutAgent = append(response.NodesWithoutAgent, name)
			continue
		}
		response.Agents++
		if node, _ := s.Cluster.Node(name); agent.Mode != pb.AgentMode_AGENT_MODE_FILE || !reloadsFiles(node.KubeletVersion) {
			response.Restarts++
		}
	}
	return nil
}

// reloadsFiles reports whether a kubelet shows a replaced tlsCertFile to clients that dial by IP.
func reloadsFiles(kubeletVersion string) bool {
	v, err := version.ParseGeneric(kubeletVersion)
	return err == nil && v.AtLeast(version.MajorMinor(1, 36))
}

func (s *Service) progress(order *keyset.Reissue, replicas []replica.Status) (done int, failed []string) {
	roster, _ := replica.MergeAgents(replicas)
	return agents.Progress(order, roster, func(node string) bool {
		_, present := s.Cluster.Node(node)
		return present || !s.Cluster.Synced()
	}, s.Now())
}

// SuperviseReissue halts the current order if too many kubelets have not come back.
func (s *Service) SuperviseReissue(ctx context.Context) error {
	keys := s.Keeper.Current()
	if keys == nil || !keys.Reissue.Open(s.Now()) {
		return nil
	}
	// Whatever could be read is enough to halt on.
	replicas, listErr := s.Replicas(ctx)
	_, failed := s.progress(keys.Reissue, replicas)
	if len(failed) < keys.Reissue.MaxFailures {
		return listErr
	}
	_, err := s.change(asServer(ctx), audit.Change{Action: "halt-reissue"}, &pb.ChangeOptions{ExpectedRevision: keys.Revision},
		func(_ *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
			next.Reissue.Halted = "the kubelet did not come back on " + text.List(failed, 5)
			plan.Summary = "halt the reissue order " + next.Reissue.ID + ": " + next.Reissue.Halted
			return nil
		})
	if refusal.ReasonOf(err) == refusal.KeysetConflict {
		return nil // the next round sees the new revision
	}
	return err
}
