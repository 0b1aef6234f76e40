package agents

import (
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// silence is how long an agent that began an order may say nothing more. A restart can take its whole node down.
const silence = 5 * time.Minute

// Progress returns how many agents have carried an order out, and the nodes whose kubelets did not come back.
// A node that is not present was scaled away, or made up.
func Progress(order *keyset.Reissue, agents replica.Agents, present func(node string) bool, now time.Time) (done int, failed []string) {
	for node, agent := range agents {
		switch {
		case agent.Order != order.ID, !present(node):
		case agent.Progress == pb.OrderProgress_ORDER_PROGRESS_DONE:
			done++
		case agent.Progress == pb.OrderProgress_ORDER_PROGRESS_FAILED, now.Sub(time.Unix(agent.Seen, 0)) > silence:
			failed = append(failed, node)
		}
	}
	slices.Sort(failed)
	return done, failed
}
