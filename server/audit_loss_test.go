package server_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/describe"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// wantValidList checks what `audit list --valid` would say of itself.
func (c *cluster) wantValidList(complete bool, says ...string) {
	c.t.Helper()
	logs := c.logs()
	read(c.t, logs, &pb.ReadAuditRequest{Valid: true})
	expect.OK(c.t, expect.Contains(strings.Join(logs.Caveats(), "\n"), says...))
	expect.Equal(c.t, logs.Complete(), complete)
}

func (c *cluster) acceptLoss(replica string, options *pb.ChangeOptions) error {
	_, err := c.rpc.AcceptAuditLoss(c.t.Context(), &pb.AcceptAuditLossRequest{Replica: replica, Options: options})
	return err
}

func TestAHostThatWasReimagedNeedsOneCommand(t *testing.T) {
	t.Parallel()
	c := newCluster(t).named("cp1").start()
	c.MustIssue(c.Launch())
	wantRefusal(t, c.acceptLoss("cp1", nil), refusal.StepNotPossible, "no loss to accept")
	c.Stop()
	expect.OK(t, os.Remove(c.Config.AuditFile()))

	// Until the server has read the head in the cluster, its log shows no gap.
	down := c.failWhile("get", "leases")
	down.Store(true)
	c.restart().wantValidList(false, "could not be compared")
	wantRefusal(t, c.acceptLoss("cp1", nil), refusal.ClusterUnavailable, "Leases")
	down.Store(false)
	c.wantValidList(false, "may be incomplete", "`kubelet-ca audit accept-loss cp1`")
	expect.OK(t, c.acceptLoss("cp1", dryRun()))
	expect.Equal(t, c.verifyAudit().Result, history.Broken)

	expect.OK(t, c.acceptLoss("cp1", &pb.ChangeOptions{Reason: "new disk"}))
	expect.Eventually(t, func() error { return expect.Contains(c.Audit(), `"event":"lost"`) })
	c.wantValidList(true, "an admin accepted the loss")
	expect.Equal(t, c.verifyAudit().Result, history.Intact)
	change := c.records(audit.Changing)[0]
	expect.Equal(t, []string{change.Change.Action, change.Change.Reason}, []string{"accept-loss", "new disk"})
	expect.OK(t, expect.Contains(change.Caller, "unix:"))
}

func TestAGapThatIsOlderThanAnyCertificateFailsNoQuestionAboutNow(t *testing.T) {
	t.Parallel()
	c := newCluster(t).named("cp1")
	longAgo := func() time.Time { return time.Now().Add(-c.Config.Lifetime - time.Hour) }
	log := testpki.Must(audit.Open(t.Context(), audit.Options{Path: c.Config.AuditFile(), Now: longAgo}))
	expect.OK(t, log.Write(audit.Record{Event: audit.Lost, Lost: audit.Head{Log: "ANOTHERLOG", Seq: 1}}))
	expect.OK(t, log.Close())
	node := c.start().Launch()
	c.MustIssue(node)
	c.wantValidList(true)

	logs := c.logs()
	read(t, logs, &pb.ReadAuditRequest{})
	expect.Equal(t, logs.Complete(), false)
	testpki.Must(describe.Describe(t.Context(), c.rpc, logs, nil, node.ID, time.Now()))
	expect.Equal(t, logs.Complete(), true)
}

func TestAReplicaThatIsGoneNeedsOneCommand(t *testing.T) {
	t.Parallel()
	first := newCluster(t).named("cp1").start()
	second := &cluster{Bed: testbed.New(t), t: t, api: first.api}
	second.Env.Kubernetes = first.api
	second.named("cp2").start()
	expect.Eventually(t, func() error {
		logs := first.logs(second)
		return expect.True(len(logs) == 2 && logs.Complete(), "both replicas")
	})
	wantRefusal(t, first.acceptLoss("cp2", nil), refusal.StepNotPossible, "is running")
	wantRefusal(t, first.acceptLoss("cp3", nil), refusal.BadRequest, "no audit log is known")
	_, err := first.logs()[1].AcceptLoss(t.Context(), first.rpc, nil)
	expect.Error(t, err, "no route")

	second.Stop()
	first.wantValidList(false, "`kubelet-ca audit accept-loss cp2`")
	testpki.Must(first.logs()[1].AcceptLoss(t.Context(), first.rpc, nil))
	first.wantValidList(true, "accepted the loss of the whole log of cp2")
	expect.Equal(t, first.verifyAudit().Result, history.Intact)
}
