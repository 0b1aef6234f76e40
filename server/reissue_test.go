package server_test

import (
	"crypto/x509"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/proof"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// withKubelets adds Nodes that have no address, by name and version.
func (c *cluster) withKubelets(versions map[string]string) *cluster {
	for name, version := range versions {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		node.Status.NodeInfo.KubeletVersion = version
		expect.OK(c.t, c.api.Tracker().Add(node))
	}
	return c
}

func (c *cluster) reissue(request *pb.ReissueNodesRequest) *pb.Plan {
	return testpki.Must(c.rpc.ReissueNodes(c.t.Context(), request)).GetPlan()
}

func (c *cluster) failedNodes() []string {
	return testpki.Must(c.rpc.GetStatus(c.t.Context(), &pb.GetStatusRequest{})).GetReissue().GetFailed()
}

func TestAReissueRestartsNoKubeletUnlessTold(t *testing.T) {
	c := newCluster(t).withKubelets(map[string]string{"reloads": "v1.36.0", "too-old": "v1.35.9", "unknown": "", "store": "v1.36.0", "agentless": "v1.35.0"}).start()
	file := replica.Agent{Seen: 1, Mode: pb.AgentMode_AGENT_MODE_FILE}
	c.report(replica.Status{Name: "other", Agents: replica.Agents{
		"reloads": file, "too-old": file, "unknown": file, "store": {Seen: 1, Mode: pb.AgentMode_AGENT_MODE_STORE},
	}})
	wantBlockers(t, c.reissue(&pb.ReissueNodesRequest{All: true, Options: dryRun()}), map[string]string{"restarts": "3 kubelets"})
	wantBlockers(t, c.reissue(&pb.ReissueNodesRequest{All: true, RestartKubelets: true, Options: dryRun()}), nil)
	wantBlockers(t, c.reissue(&pb.ReissueNodesRequest{Nodes: []string{"reloads", "agentless"}, Options: dryRun()}), nil)

	for what, request := range map[string]*pb.ReissueNodesRequest{
		"that names no node":     {RestartKubelets: true},
		"for an unknown node":    {Nodes: []string{"typo"}},
		"with a negative window": {All: true, Within: durationpb.New(-time.Hour)},
	} {
		_, err := c.rpc.ReissueNodes(t.Context(), request)
		wantOutcome(t, "an order "+what, err, refusal.BadRequest)
	}
}

func TestAReissueDoesNotCutAnotherShort(t *testing.T) {
	c := newCluster(t).withKubelets(map[string]string{"a": "", "b": ""}).start()
	order := func(options *pb.ChangeOptions, nodes ...string) *pb.Plan {
		return c.reissue(&pb.ReissueNodesRequest{Nodes: nodes, All: len(nodes) == 0, Within: durationpb.New(time.Hour), Options: options})
	}
	waitsFor := func(id string) map[string]string { return map[string]string{"order " + id: "still under way"} }
	order(nil, "a")
	id := c.backup().Reissue.ID
	wantBlockers(t, order(dryRun(), "b"), waitsFor(id))
	wantBlockers(t, order(dryRun(), "a", "b"), nil)
	wantBlockers(t, order(dryRun()), nil)
	c.report(replica.Status{Name: "other", Agents: replica.Agents{"a": {Seen: 1, Order: id, Progress: pb.OrderProgress_ORDER_PROGRESS_DONE}}})
	wantBlockers(t, order(dryRun(), "b"), nil)

	c.reissue(&pb.ReissueNodesRequest{All: true, RestartKubelets: true, Within: durationpb.New(time.Hour)})
	wantBlockers(t, order(dryRun(), "b"), waitsFor(c.backup().Reissue.ID))
	c.Advance(2 * time.Hour)
	wantBlockers(t, order(dryRun(), "b"), nil)

	c.reissue(&pb.ReissueNodesRequest{Cancel: true})
	_, err := c.rpc.ReissueNodes(t.Context(), &pb.ReissueNodesRequest{Cancel: true})
	wantRefusal(t, err, refusal.StepNotPossible, "no reissue order")
}

func TestAReissueHaltsWhenKubeletsDoNotComeBack(t *testing.T) {
	t.Parallel()
	c := newCluster(t).withKubelets(map[string]string{"done": "", "working": "", "failed": "", "silent": "", "earlier": ""}).start()
	c.reissue(&pb.ReissueNodesRequest{All: true, MaxFailures: 2})
	id, now := c.backup().Reissue.ID, time.Now().Unix()
	const done, failed = pb.OrderProgress_ORDER_PROGRESS_DONE, pb.OrderProgress_ORDER_PROGRESS_FAILED
	c.report(replica.Status{Name: "other", Agents: replica.Agents{
		"failed": {Seen: now, Order: id, Progress: failed}, "silent": {Seen: 1, Order: id},
		// None of these counts.
		"done": {Seen: 1, Order: id, Progress: done}, "working": {Seen: now, Order: id},
		"earlier": {Seen: now, Order: "earlier", Progress: failed}, "no-such-node": {Seen: now, Order: id, Progress: failed},
	}})
	expect.Equal(t, c.failedNodes(), []string{"failed", "silent"})
	expect.Eventually(t, func() error {
		return expect.Contains(c.backup().Reissue.Halted, "did not come back", "failed", "silent")
	})
}

// checkIn reports for a node whose certificate is an hour old, and returns the ID of any order for it.
func (c *cluster) checkIn(node string, report *pb.AgentReport) string {
	pair := c.CA.Leaf(testpki.Valid(-time.Hour, time.Hour), func(cert *x509.Certificate) {
		cert.Subject.CommonName, cert.Subject.Organization = policy.NodePrefix+node, []string{policy.NodeGroup}
	})
	report.SignedAt = timestamppb.Now()
	signed := testpki.Must(proto.Marshal(report))
	keyProof := testpki.Must(proof.SignKey([]*x509.Certificate{pair.Cert}, pair.Key, proof.ForCheckIn, sandbox.Cluster, signed))
	response := testpki.Must(pb.NewNodeServiceClient(dial(c.t, c.Bed)).CheckIn(c.t.Context(), &pb.CheckInRequest{Report: signed, KeyProof: keyProof}))
	return response.GetReissue().GetId()
}

func TestAnOrderReachesOnlyItsNodesAndOnlyOnce(t *testing.T) {
	c := newCluster(t).withKubelets(map[string]string{"a": "", "b": ""}).start()
	c.reissue(&pb.ReissueNodesRequest{Nodes: []string{"a"}})
	id := c.backup().Reissue.ID
	for _, tc := range []struct{ node, carriedOut, want string }{{"a", "", id}, {"a", id, ""}, {"b", "", ""}} {
		if got := c.checkIn(tc.node, &pb.AgentReport{OrderId: tc.carriedOut}); got != tc.want {
			t.Errorf("the node %s, having carried out %q, got the order %q, want %q", tc.node, tc.carriedOut, got, tc.want)
		}
	}
}

func TestWithNoListOfNodesEveryFailureCounts(t *testing.T) {
	c := (&cluster{Bed: testbed.New(t), t: t}).start()
	c.reissue(&pb.ReissueNodesRequest{All: true})
	id := c.backup().Reissue.ID
	for _, node := range []string{"a", "b"} {
		c.checkIn(node, &pb.AgentReport{OrderId: id, OrderProgress: pb.OrderProgress_ORDER_PROGRESS_FAILED})
	}
	expect.Equal(t, c.failedNodes(), []string{"a", "b"})
}
