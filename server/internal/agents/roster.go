// Package agents hears from node agents, and hands them reissue orders.
package agents

import (
	"crypto/x509"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/proof"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/identity"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

const (
	// forgetAfter is many times an agent's default interval.
	forgetAfter = 15 * time.Minute
	maxAgents   = 100_000
)

// A Roster is the agents that have checked in with this replica. The zero Roster is ready to use.
type Roster struct {
	mu     sync.Mutex
	agents replica.Agents
}

// CheckIn authenticates an agent by its serving certificate, which costs no AWS call, and notes its report.
// It returns that certificate if the proof held, even with an error.
func (r *Roster) CheckIn(call *pb.CheckInRequest, cluster string, k *keyset.Keyset, now time.Time) (_ *pb.CheckInResponse, held *x509.Certificate, _ error) {
	var report pb.AgentReport
	if err := proto.Unmarshal(call.GetReport(), &report); err != nil {
		return nil, nil, refusal.New(refusal.BadRequest, "the report cannot be decoded")
	}
	if err := proof.CheckDate(report.GetSignedAt().AsTime(), now); err != nil {
		return nil, nil, err
	}
	chain, err := proof.VerifyKey(call.GetKeyProof(), proof.ForCheckIn, cluster, call.GetReport())
	if err != nil {
		return nil, nil, refusal.New(refusal.BadRequest, "the key proof is refused: %v", err)
	}
	// This takes no AWS credentials, so a retired CA's key, which may have leaked, must count for nothing.
	key, genuine := identity.Anchors{CAs: k.Trusted()}.HeldKey(chain, now)
	if !genuine || now.After(chain[0].NotAfter) {
		return nil, nil, refusal.New(refusal.BadRequest, "the key proof is not of a live serving certificate of this cluster")
	}
	if err := k.Orders.CheckDenied(append(slices.Clone(key.Names.DNS), key.Node)); err != nil {
		return nil, chain[0], err
	}
	r.note(key.Node, replica.Agent{Seen: now.Unix(), Mode: report.GetMode(), Order: text.Clip(report.GetOrderId(), 16), Progress: report.GetOrderProgress()})

	response := &pb.CheckInResponse{TrustBundle: rpc.TrustBundle(k.Bundle(), k.BundleChangedAt)}
	if order := k.Reissue; order.Due(key.Node, key.IssuedAt, now) && order.ID != report.GetOrderId() {
		response.Reissue = &pb.ReissueOrder{Id: order.ID, RestartKubelet: order.RestartKubelets}
	}
	return response, chain[0], nil
}

func (r *Roster) note(node string, agent replica.Agent) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.agents == nil {
		r.agents = replica.Agents{}
	}
	if _, known := r.agents[node]; known || len(r.agents) < maxAgents {
		r.agents[node] = agent
	}
}

// Agents returns those heard from lately, and forgets the rest. It is never nil.
func (r *Roster) Agents(now time.Time) replica.Agents {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.agents, func(_ string, a replica.Agent) bool { return now.Sub(time.Unix(a.Seen, 0)) > forgetAfter })
	recent := make(replica.Agents, len(r.agents))
	maps.Copy(recent, r.agents)
	return recent
}
