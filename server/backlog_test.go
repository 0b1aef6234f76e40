package server_test

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func madeAgo(age time.Duration) func(*signingRequest) {
	return func(r *signingRequest) { r.CreationTimestamp = metav1.NewTime(time.Now().Add(-age)) }
}

func TestANewNodeGoesAheadOfABacklogAndNoAbandonedRequestIsSigned(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.Config.CSR.Workers = 2
	const nodes = 30
	for i := range nodes {
		node := c.Launch()
		for n := range 3 {
			expect.OK(t, c.api.Tracker().Add(kubeletCSR(fmt.Sprint(i, "-", n), node, madeAgo(time.Duration(1+15*n)*time.Minute))))
		}
	}
	// The new node asks once the first of the backlog has been answered.
	newcomer := kubeletCSR("new", c.Launch(), madeAgo(0))
	ask := sync.OnceValue(func() error { return c.api.Tracker().Add(newcomer) })
	c.api.PrependReactor("update", "certificatesigningrequests", func(k8stesting.Action) (bool, runtime.Object, error) { return ask() != nil, nil, ask() })
	c.AWS.Set(awssim.EC2, awssim.Behavior{Latency: 100 * time.Millisecond})
	c.restart()
	for i := range nodes {
		c.awaitIssued(fmt.Sprint(i, "-0"))
	}
	c.awaitIssued("new")
	c.Stop()
	before, _, _ := strings.Cut(c.Audit(), `"object":"new"`)
	expect.OK(t, expect.True(strings.Count(before, `"door":"csr"`) < nodes/2, "the new node to go ahead of most"))
	expect.Equal(t, strings.Count(c.Audit(), `"door":"csr"`), nodes+1)
}

func TestNoMoreRequestsAreAnsweredAtOnceThanThereAreWorkers(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.Config.CSR.Workers = 2
	const nodes = 12
	for i := range nodes {
		expect.OK(t, c.api.Tracker().Add(kubeletCSR(fmt.Sprint("csr", i), c.Launch(), madeAgo(time.Minute))))
	}
	// A certificate is audited before it is written, so the log shows how many are under way.
	var written, ahead atomic.Int64
	c.api.PrependReactor("update", "certificatesigningrequests", func(action k8stesting.Action) (bool, runtime.Object, error) {
		if action.GetSubresource() == "approval" {
			time.Sleep(20 * time.Millisecond) // a slow API server, which gives the others time to get ahead
			ahead.Store(max(ahead.Load(), int64(strings.Count(c.Audit(), `"door":"csr"`))-written.Add(1)+1))
		}
		return false, nil, nil
	})
	c.AWS.Set(awssim.EC2, awssim.Behavior{Latency: 100 * time.Millisecond})
	c.restart()
	for i := range nodes {
		c.awaitIssued(fmt.Sprint("csr", i))
	}
	expect.OK(t, expect.True(ahead.Load() <= 2, "no more requests to be answered at once than there are workers"))
}
