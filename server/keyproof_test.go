package server_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func (c *cluster) wantKeyAskedFor(node testbed.Member) {
	c.t.Helper()
	_, err := c.Issue(node.Credentials, client.Request{})
	expect.Error(c.t, err, "KEY_PROOF_REQUIRED")
}

func TestAnInstanceThatHasBeenANodeNeedsAKeyForGood(t *testing.T) {
	t.Parallel()
	c := newCluster(t).start()
	notReady, underDHCP, deleted := c.Launch(), c.Launch(), c.Launch()
	keys := map[string]client.KeyPair{}
	for _, node := range []testbed.Member{notReady, underDHCP, deleted} {
		keys[node.ID] = c.MustIssue(node).KeyPair
	}
	c.register(notReady.PrivateDNSName, corev1.ConditionFalse, 0, 0)
	c.register(machine.FirstLabel(underDHCP.PrivateDNSName)+".dhcp.example", corev1.ConditionTrue, 0, 0, providedBy(underDHCP))
	c.register(deleted.PrivateDNSName, corev1.ConditionTrue, 0, 0)
	expect.Eventually(t, func() error { return expect.True(c.hasRecord(deleted.ID), "a record, though joining is off") })
	c.deleteNode(deleted.PrivateDNSName)
	c.lead()
	for _, node := range []testbed.Member{notReady, underDHCP, deleted} {
		c.wantKeyAskedFor(node)
		testpki.Must(c.Issue(node.Credentials, client.Request{Held: []client.KeyPair{keys[node.ID]}}))
	}
	c.deny(machine.FirstLabel(underDHCP.PrivateDNSName) + ".dhcp.example")
	_, err := c.Issue(underDHCP.Credentials, client.Request{Held: []client.KeyPair{keys[underDHCP.ID]}})
	expect.Error(t, err, "NODE_DENIED")
}

func TestRequestsThatWaitTogetherShareTheirReadsAndEachGetsItsOwnAnswer(t *testing.T) {
	t.Parallel()
	c := newCluster(t).neverLead()
	c.api.PrependWatchReactor("nodes", k8stesting.DefaultWatchReactor(watch.NewFake(), nil))
	var reads atomic.Int32
	c.api.PrependReactor("list", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) {
		reads.Add(1)
		time.Sleep(50 * time.Millisecond) // a slow API server, behind which requests gather
		return false, nil, nil
	})
	c.start()
	const count = 60
	nodes, want := make([]testbed.Member, count), make([]string, count)
	for i := range nodes {
		nodes[i] = c.Launch()
		switch i % 4 {
		case 1:
			c.makeReady(nodes[i])
			want[i] = "KEY_PROOF_REQUIRED"
		case 2:
			expect.OK(t, c.joinRecords().Put(t.Context(), joined.Entry{Machine: nodes[i].ID}, &policy.JoinRecord{Node: "gone", At: time.Now()}))
			want[i] = "KEY_PROOF_REQUIRED"
		case 3:
			expect.OK(t, c.api.Tracker().Add(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
				Namespace: "kube-system", Name: "kubelet-ca-join-" + nodes[i].ID, Labels: map[string]string{"kubelet-ca.internal/join": "2"},
			}}))
			want[i] = "KUBERNETES_UNAVAILABLE"
		}
	}
	reads.Store(0)
	got := make([]string, count)
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() {
			_, err := c.Issue(node.Credentials, client.Request{})
			if refused, is := errors.AsType[*client.Refusal](err); is {
				got[i] = refused.Reason
			} else if err != nil {
				got[i] = err.Error()
			}
		})
	}
	asking.Wait()
	expect.Equal(t, got, want)
	// Alone, each would read a Node under each of its three names.
	expect.OK(t, expect.True(reads.Load() < 3*count, "fewer reads than the requests would make alone"))
}

func TestAWaiverGivesEachMachineOneCertificate(t *testing.T) {
	t.Parallel()
	c := newCluster(t).start()
	first, second := c.Launch(), c.Launch()
	c.makeReady(first)
	c.makeReady(second)
	for _, node := range []testbed.Member{first, second} {
		expect.Eventually(t, func() error { return expect.True(c.hasRecord(node.ID), "a record") })
	}
	c.allow(time.Hour)
	c.allow(2*time.Hour, first.ID)
	key := testpki.Key()
	for range 2 { // as if the first reply were lost
		testpki.Must(c.Issue(first.Credentials, client.Request{Key: key}))
	}
	c.lead().wantKeyAskedFor(first)
	c.MustIssue(second)
	c.wantKeyAskedFor(second)
	c.allow(time.Minute, first.ID)
	c.MustIssue(first)
	c.wantKeyAskedFor(first)
}

func TestAWaiverThatCannotBeSpentGivesNothing(t *testing.T) {
	t.Parallel()
	c := newCluster(t).neverLead()
	full := c.failWhile("create", "leases")
	node := c.Launch()
	c.makeReady(node)
	c.start().allow(time.Hour, node.ID)
	full.Store(true)
	_, err := c.Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KUBERNETES_UNAVAILABLE")
}

func TestAnotherInstancesNodeCannotMakeANewOneSeemToHaveBeenANode(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	rogue, fresh := c.Launch(), c.Launch()
	c.register(rogue.PrivateDNSName, corev1.ConditionTrue, 0, 0, at(fresh))
	c.lead().MustIssue(fresh)
}

func TestAnInstanceThatTookANodeOverUnderDHCPsNameHasBeenANode(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	ended, heir := c.Launch(func(in *awssim.Instance) { in.State = "terminated" }), c.Launch()
	c.register(machine.FirstLabel(heir.PrivateDNSName)+".dhcp.example", corev1.ConditionTrue, 2*time.Hour, 0, at(heir), providedBy(ended))
	c.lead().wantKeyAskedFor(heir)
	expect.Eventually(t, func() error { return expect.True(c.hasRecord(heir.ID), "a record") })
}
