package server_test

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestAChangeIsMadeOnlyOnTheStoredRevisionThatWasMeant(t *testing.T) {
	c := newCluster(t).inSecret()
	unreadable, unwritable := c.failWhile("get", "secrets"), c.failWhile("update", "secrets")
	c.start()
	deny := func(options *pb.ChangeOptions) error {
		_, err := c.rpc.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{"a"}, Options: options})
		return err
	}
	expect.OK(t, deny(&pb.ChangeOptions{DryRun: true, Force: true}))
	wantRefusal(t, deny(&pb.ChangeOptions{ExpectedRevision: 7, Force: true}), refusal.KeysetConflict)
	unreadable.Store(true)
	wantRefusal(t, deny(dryRun()), refusal.KeysetUnavailable)
	unreadable.Store(false)
	unwritable.Store(true)
	wantRefusal(t, deny(nil), refusal.KeysetUnavailable)
	expect.OK(t, expect.Contains(c.Audit(), `"event":"change-failed"`))
	c.wantOrders("denied [], waived []")

	unwritable.Store(false)
	expect.OK(t, deny(&pb.ChangeOptions{ExpectedRevision: 1}))
	c.wantOrders("denied [a], waived []")
}

func TestAStepDoesNotGuessWhichCAIsMeant(t *testing.T) {
	c := newCluster(t).start()
	c.stage(&pb.StageCARequest{})
	active := c.promote(&pb.PromoteCARequest{}).GetCaId()
	c.stage(&pb.StageCARequest{})
	_, err := c.rpc.RetireCA(t.Context(), &pb.RetireCARequest{})
	wantRefusal(t, err, refusal.StepNotPossible, "name one")
	force := &pb.ChangeOptions{Force: true}
	_, err = c.rpc.RetireCA(t.Context(), &pb.RetireCARequest{CaId: active, Options: force})
	wantRefusal(t, err, refusal.StepNotPossible, "is active")
	_, err = c.rpc.PromoteCA(t.Context(), &pb.PromoteCARequest{CaId: active, Options: force})
	wantRefusal(t, err, refusal.StepNotPossible, "is active")
	expect.Equal(t, len(testpki.Must(c.rpc.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetTrustBundle().GetCertificates()), 3)
}
