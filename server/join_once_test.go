package server_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func (c *cluster) joinRecords() joined.Store {
	return joined.Store{Client: c.api, Namespace: "kube-system"}
}

func (c *cluster) hasRecord(id string) bool {
	return testpki.Must(c.joinRecords().Get(c.t.Context(), id)).Record != nil
}

func (c *cluster) allowRejoin(duration time.Duration, nodes ...string) error {
	_, err := c.rpc.AllowRejoin(c.t.Context(), &pb.AllowRejoinRequest{Nodes: nodes, Duration: durationpb.New(duration)})
	return err
}

func TestAnInstanceJoinsOnceAndItsKeyMayAskAgain(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	c.Config.Join.MaxAge = 2 * time.Minute
	node, key := c.Launch(testbed.JustStarted), testpki.Key()
	expect.Equal(t, c.restart().join(node, key, ""), "joined")
	c.restart().wantJoin(node, "ALREADY_JOINED retry=false", "--rejoin")
	expect.OK(t, expect.Contains(c.join(node, key, node.ID), "ALREADY_JOINED"))

	c.Advance(90 * time.Second) // the instance is now too old
	expect.Equal(t, c.join(node, key, ""), "joined")
	expect.OK(t, expect.Contains(c.Audit(), `"join":"repeated"`))
	c.Advance(90 * time.Second)
	expect.OK(t, expect.Contains(c.join(node, key, ""), "INSTANCE_TOO_OLD"))
	c.register(node.PrivateDNSName, corev1.ConditionFalse, 0, 0)
	expect.OK(t, expect.Contains(c.join(node, key, ""), "ALREADY_JOINED", "has been in use"))
}

func TestANodeThatJoinedByTokenCannotJoinOnceItsNodeIsDeleted(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	node, heir := c.Launch(), c.Launch(testbed.JustStarted)
	c.register(node.PrivateDNSName, corev1.ConditionTrue, 0, 0)
	c.register(heir.PrivateDNSName, corev1.ConditionUnknown, time.Hour, time.Hour)
	c.Start()
	expect.Eventually(t, func() error { return expect.True(c.hasRecord(node.ID), "the leader to record the node") })
	c.Stop()
	c.deleteNode(node.PrivateDNSName)
	c.AWS.Update(node.ID, testbed.JustStarted)
	c.restart().wantJoin(node, "ALREADY_JOINED", "joins once")
	c.wantJoin(heir, "joined")
}

func TestTheLeaderRecordsANodeHoweverItCameAndWent(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	byAddress, byID, brief, heir := c.Launch(), c.Launch(), c.Launch(), c.Launch(testbed.JustStarted)
	c.register("worker-1", corev1.ConditionTrue, 0, 0, at(byAddress))
	c.register("worker-2", corev1.ConditionTrue, 0, 0, providedBy(byID))
	c.register(brief.PrivateDNSName, corev1.ConditionTrue, 0, 0)
	c.register(heir.PrivateDNSName, corev1.ConditionUnknown, time.Hour, time.Hour)
	c.AWS.Set(awssim.EC2, awssim.Behavior{Fault: awssim.Garbage})
	c.restart().awaitNodes()
	c.deleteNode(brief.PrivateDNSName)
	c.awaitNodes()
	c.AWS.Set(awssim.EC2, awssim.Behavior{})
	for _, node := range []testbed.Member{byAddress, byID, brief} {
		expect.Eventually(t, func() error { return expect.True(c.hasRecord(node.ID), "a record of "+node.ID) })
	}
	expect.Equal(t, c.hasRecord(heir.ID), false)
	c.editNode(heir.PrivateDNSName, func(node *corev1.Node) {
		at(heir)(node)
		node.Status.Conditions[0].Status, node.Status.Conditions[0].LastHeartbeatTime = corev1.ConditionTrue, metav1.Now()
	})
	expect.Eventually(t, func() error {
		return expect.True(c.hasRecord(heir.ID), "a record of the instance that took a Node over")
	})
}

func TestTheLeaderKeepsTryingToRecordANodeAndReplacesNoRecord(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	byToken, byProof, key := c.Launch(), c.Launch(testbed.JustStarted), testpki.Key()
	var writes atomic.Int32
	c.api.PrependReactor("create", "leases", func(action k8stesting.Action) (bool, runtime.Object, error) {
		lease := action.(k8stesting.CreateAction).GetObject().(*coordinationv1.Lease)
		return lease.Name == "kubelet-ca-join-"+byToken.ID && writes.Add(1) == 1, nil, errors.New("etcd is full")
	})
	expect.Equal(t, c.start().join(byProof, key, ""), "joined")
	c.register(byProof.PrivateDNSName, corev1.ConditionFalse, 0, 0)
	c.register(byToken.PrivateDNSName, corev1.ConditionTrue, 0, 0)
	expect.Eventually(t, func() error { return expect.True(c.hasRecord(byToken.ID), "a record after a write that failed") })
	expect.Equal(t, c.join(byProof, key, ""), "joined")
}

func TestARejoinThatCannotBeStoredSaysSo(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"get", "create"} {
		c := newJoinable(t)
		down := c.failWhile(verb, "leases")
		c.start()
		down.Store(true)
		wantRefusal(t, c.allowRejoin(time.Hour, c.Launch().ID), refusal.ClusterUnavailable)
	}
}

func TestARejoinWaitsWhileTheNodeIsReady(t *testing.T) {
	t.Parallel()
	c := newJoinable(t).start()
	node := c.Launch(testbed.JustStarted)
	c.wantJoin(node, "joined")
	c.register(node.PrivateDNSName, corev1.ConditionTrue, 0, 0)
	expect.OK(t, c.allowRejoin(time.Hour, node.ID))
	c.wantJoin(node, "NODE_NAME_IN_USE retry=true", "still Ready")
	c.deleteNode(node.PrivateDNSName)
	c.wantJoin(node, "joined")
}

func TestJoiningNeedsTheKubernetesAPI(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	c.Env.Kubernetes = nil
	_, err := sandbox.StartServer(t.Context(), c.Config, c.Env)
	expect.Error(t, err, "join.roles needs the Kubernetes API")
}

func TestOnlyARejoinOpensTheDoorAgainAndOnlyOnce(t *testing.T) {
	t.Parallel()
	c := newJoinable(t).start()
	node, key := c.Launch(testbed.JustStarted), testpki.Key()
	c.wantJoin(node, "joined")
	c.register(node.PrivateDNSName, corev1.ConditionFalse, 0, 0)
	c.allow(time.Hour, node.ID)
	c.wantJoin(node, "ALREADY_JOINED")

	testpki.Must(c.rpc.AllowRejoin(t.Context(), &pb.AllowRejoinRequest{Options: dryRun(), Nodes: []string{node.ID}, Duration: durationpb.New(time.Hour)}))
	c.wantJoin(node, "ALREADY_JOINED")
	expect.OK(t, c.allowRejoin(time.Hour, node.ID))
	expect.OK(t, c.allowRejoin(0, node.ID))
	c.wantJoin(node, "ALREADY_JOINED")
	expect.OK(t, c.allowRejoin(time.Minute, node.ID))
	c.Advance(2 * time.Minute)
	c.wantJoin(node, "ALREADY_JOINED")

	expect.OK(t, c.allowRejoin(time.Hour, node.PrivateDNSName, node.ID))
	expect.Equal(t, c.join(node, key, ""), "joined")
	expect.Equal(t, c.join(node, key, ""), "joined")
	c.wantJoin(node, "ALREADY_JOINED")
	expect.OK(t, expect.Contains(c.Audit(), `"action":"rejoin","summary":"let `+node.ID+` join once more`, `"join":"rejoin"`))

	old := c.Launch()
	expect.OK(t, c.allowRejoin(time.Hour, old.ID))
	c.deny(old.ID)
	c.wantJoin(old, "NODE_DENIED")
	wantRefusal(t, c.allowRejoin(time.Hour, old.ID), refusal.NodeDenied, "nodes allow NODE")
	c.allow(0, old.ID)
	c.wantJoin(old, "joined")

	wantRefusal(t, c.allowRejoin(time.Hour, "rack1"), refusal.BadRequest, "not the name or the ID")
	wantRefusal(t, c.allowRejoin(time.Hour, "i-0123456789abcdef0"), refusal.BadRequest, "no running instance")
	wantRefusal(t, c.allowRejoin(8*24*time.Hour, old.ID), refusal.BadRequest)
	wantRefusal(t, c.allowRejoin(-time.Hour, old.ID), refusal.BadRequest)
	wantRefusal(t, c.allowRejoin(time.Hour), refusal.BadRequest)
	wantRefusal(t, newCluster(t).start().allowRejoin(time.Hour, old.ID), refusal.StepNotPossible, "join.roles")
}

// inStep makes two writers of a join's record both read it before either writes.
type inStep struct {
	kubernetes.Interface
	read *sync.WaitGroup
}

type coordinationInStep struct {
	typedcoordinationv1.CoordinationV1Interface
	read *sync.WaitGroup
}

type leasesInStep struct {
	typedcoordinationv1.LeaseInterface
	read *sync.WaitGroup
}

// IsWatchListSemanticsUnSupported tells client-go that this is still a stand-in.
func (inStep) IsWatchListSemanticsUnSupported() bool { return true }

func (s inStep) CoordinationV1() typedcoordinationv1.CoordinationV1Interface {
	return coordinationInStep{s.Interface.CoordinationV1(), s.read}
}

func (s coordinationInStep) Leases(namespace string) typedcoordinationv1.LeaseInterface {
	return leasesInStep{s.CoordinationV1Interface.Leases(namespace), s.read}
}

func (s leasesInStep) wait(lease *coordinationv1.Lease) {
	if strings.HasPrefix(lease.Name, "kubelet-ca-join-") {
		s.read.Done()
		s.read.Wait()
	}
}

func (s leasesInStep) Create(ctx context.Context, lease *coordinationv1.Lease, o metav1.CreateOptions) (*coordinationv1.Lease, error) {
	s.wait(lease)
	return s.LeaseInterface.Create(ctx, lease, o)
}

func (s leasesInStep) Update(ctx context.Context, lease *coordinationv1.Lease, o metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	s.wait(lease)
	return s.LeaseInterface.Update(ctx, lease, o)
}

func TestOfTwoKeysThatAskAtOnceOneJoins(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	var read sync.WaitGroup
	c.api.CheckVersions()
	c.Env.Kubernetes = inStep{c.api, &read}
	c.start()
	node := c.Launch(testbed.JustStarted)
	for _, rejoin := range []bool{false, true} {
		if rejoin {
			entry := testpki.Must(c.joinRecords().Get(t.Context(), node.ID))
			entry.Record.RejoinUntil = time.Now().Add(time.Hour)
			expect.OK(t, c.joinRecords().Put(t.Context(), entry, entry.Record))
		}
		read.Add(2)
		outcomes := make([]string, 2)
		var asking sync.WaitGroup
		for i := range outcomes {
			asking.Go(func() { outcomes[i], _, _ = strings.Cut(c.join(node, testpki.Key(), ""), " ") })
		}
		asking.Wait()
		slices.Sort(outcomes)
		expect.Equal(t, outcomes, []string{"KUBERNETES_UNAVAILABLE", "joined"})
	}
	expect.Equal(t, strings.Count(c.Audit(), `"usage":"client"`), 2)
}

func TestARecordThatCannotBeReadKeepsItsInstanceOut(t *testing.T) {
	t.Parallel()
	c := newJoinable(t).start()
	leases := c.api.CoordinationV1().Leases("kube-system")
	for _, damage := range []func(*coordinationv1.Lease){
		func(l *coordinationv1.Lease) { l.Labels["kubelet-ca.internal/join"] = "2" },
		func(l *coordinationv1.Lease) { l.Annotations["kubelet-ca.internal/rejoin-until"] = "always" },
		func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = nil },
		func(l *coordinationv1.Lease) { l.Spec.AcquireTime = nil },
	} {
		node, key := c.Launch(testbed.JustStarted), testpki.Key()
		expect.Equal(t, c.join(node, key, ""), "joined")
		lease := testpki.Must(leases.Get(t.Context(), "kubelet-ca-join-"+node.ID, metav1.GetOptions{}))
		damage(lease)
		testpki.Must(leases.Update(t.Context(), lease, metav1.UpdateOptions{}))
		expect.OK(t, expect.Contains(c.join(node, key, ""), "KUBERNETES_UNAVAILABLE"))
	}
	expect.OK(t, expect.Contains(c.Log.String(), "is damaged, or from a newer release"))
}

func TestOnlyTheRecordsOfEndedInstancesAreRemoved(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	kept := map[string]bool{}
	for _, tc := range []struct {
		state string
		age   time.Duration
		kept  bool
	}{{"running", 1000 * time.Hour, true}, {"stopped", 1000 * time.Hour, true}, {"unlisted", time.Hour, true}, {"unlisted", 25 * time.Hour, false}, {"terminated", 0, false}} {
		node := c.Launch(func(in *awssim.Instance) { in.State = tc.state })
		if tc.state == "unlisted" {
			c.AWS.Remove(node.ID)
		}
		kept[node.ID] = tc.kept
		expect.OK(t, c.joinRecords().Put(t.Context(), joined.Entry{Machine: node.ID}, &policy.JoinRecord{Node: node.ID, At: time.Now().Add(-tc.age)}))
	}
	c.Start()
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "removed the records of ended instances") })
	for id, want := range kept {
		expect.Equal(t, fmt.Sprint(id, c.hasRecord(id)), fmt.Sprint(id, want))
	}
}

func TestARecordGoesWhenItsInstanceEndsUnderARunningLeader(t *testing.T) {
	t.Parallel()
	c := newJoinable(t)
	c.Env.JoinSweep = 200 * time.Millisecond
	c.start()
	// The first may be removed by the sweep at the start, but not the second.
	for range 2 {
		node := c.Launch(testbed.JustStarted)
		c.wantJoin(node, "joined")
		expect.Equal(t, c.hasRecord(node.ID), true)
		c.AWS.Update(node.ID, func(in *awssim.Instance) { in.State = "terminated" })
		expect.Eventually(t, func() error { return expect.True(!c.hasRecord(node.ID), "its record to go") })
	}
}
