package rotation

import (
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

// GateOnRestore keeps a restore from being a promotion or a retirement that passed no gate.
func GateOnRestore(current, next *keyset.Keyset, plan *pb.Plan) {
	const remedy = "use a newer backup, or pass --force if this one is right"
	for _, ca := range current.CAs {
		switch restored := next.Get(ca.ID); {
		case restored == nil && ca.State != keyset.Retired:
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "CA "+string(ca.ID), "it is "+string(ca.State)+" now, and is not in the backup", remedy)
		case restored != nil && restored.State != ca.State:
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "CA "+string(ca.ID), "it is "+string(ca.State)+" now, and "+string(restored.State)+" in the backup", remedy)
		case restored != nil && restored.CrossDropped && !ca.CrossDropped:
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "CA "+string(ca.ID), "its cross certificates are sent now, and are dropped in the backup", remedy)
		}
	}
	for _, ca := range next.Trusted() {
		if current.Get(ca.ID) == nil {
			plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "CA "+string(ca.ID), "it is unknown now, and trusted in the backup", remedy)
		}
	}
}
