package rotation

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// visibleWithin is how long an inventory may take to list a new machine. Until then, its absence proves nothing.
const visibleWithin = 10 * time.Minute

// A trustLoss is a change of the bundle.
type trustLoss struct {
	ca            *keyset.CA
	before, after []*x509.Certificate
	now           time.Time
}

// breaks reports whether a chain verifies before the change, and not after.
func (l trustLoss) breaks(chain []*x509.Certificate) bool {
	if len(chain) == 0 {
		return false
	}
	// The chain may have been issued while the probes ran.
	at := slices.MaxFunc([]time.Time{l.now, chain[0].NotBefore}, time.Time.Compare)
	return pkiutil.Verify(chain, l.after, x509.ExtKeyUsageServerAuth, at) != nil && pkiutil.Verify(chain, l.before, x509.ExtKeyUsageServerAuth, at) == nil
}

// gateOnKubelets probes every kubelet. One that cannot be reached is unknown, not safe.
func (s *Steps) gateOnKubelets(ctx context.Context, loss trustLoss, promoted time.Time, plan *pb.Plan) {
	if s.API == nil {
		plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "nodes", "the server has no Kubernetes API to list them from", "give it --kubeconfig")
		return
	}
	nodes, err := fleet.List(ctx, s.API.Client)
	if err != nil {
		plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "nodes", err.Error(), "wait for the Kubernetes API")
		return
	}
	plan.Kubelets = &pb.KubeletCount{Total: plans.Count(len(nodes))}
	var silent []fleet.ProbeResult
	for range 2 {
		silent = nil
		for _, seen := range (fleet.Survey{}).Run(ctx, nodes) {
			if seen.Unreachable() {
				silent = append(silent, seen)
			} else if loss.breaks(seen.Chain) {
				plan.Kubelets.NeedCa++
				leaf := seen.Chain[0]
				// A kubelet renews by nine tenths of the way, and an agent sooner.
				renewal := leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 10)
				plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_NODE, seen.Node.Name, fmt.Sprintf("its certificate needs CA %s", loss.ca.ID),
					"wait for its renewal, due by "+text.Time(renewal)+", or run `kubelet-ca nodes reissue --all --restart-kubelets`").ClearsBy = timestamppb.New(renewal)
			}
		}
		nodes = nil
		for i := range silent {
			nodes = append(nodes, silent[i].Node)
		}
	}
	statuses := make([]machine.Status, len(nodes))
	var asking sync.WaitGroup // all at once, so that the inventory can batch them
	for i := range nodes {
		asking.Go(func() { statuses[i] = s.Inventory.StatusOf(ctx, nodes[i].Name, nodes[i].InstanceID) })
	}
	asking.Wait()
	for i := range nodes {
		if mayHoldOldCertificate(statuses[i], s.Now().Sub(nodes[i].Created), promoted) {
			plan.Kubelets.Unknown++
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_NODE, nodes[i].Name, "its kubelet cannot be reached, so its CA is unknown: "+silent[i].Err.Error(),
				"bring it back, let the servers reach its port, or terminate its instance")
		}
	}
}

// mayHoldOldCertificate is false only if a Node's machine is gone, or first started after every replica had heard of the promotion.
func mayHoldOldCertificate(status machine.Status, nodeAge time.Duration, promoted time.Time) bool {
	switch status.Presence {
	case machine.Gone:
		return false
	case machine.Unlisted:
		return nodeAge <= visibleWithin
	case machine.Exists:
		return !status.FirstStart.After(promoted.Add(catchUp))
	default:
		return true
	}
}

func (s *Steps) gateOnAddons(ctx context.Context, loss trustLoss, plan *pb.Plan) {
	for _, addon := range s.Config.Addons {
		if chain, err := s.Addons.Chain(ctx, addon); err != nil {
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_ADDON, addon.Service.String(), err.Error(), "let the server read its Secret")
		} else if loss.breaks(chain) {
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_ADDON, addon.Service.String(), fmt.Sprintf("its Secret needs CA %s", loss.ca.ID),
				"wait a few seconds, or see the leader's log")
		}
	}
}
