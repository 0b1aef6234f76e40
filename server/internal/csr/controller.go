// Package csr answers kubernetes.io/kubelet-serving requests through the same pipeline as Issue.
package csr

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider/sources"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/events"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
	"github.com/kubeletca/kubelet-ca/server/internal/metrics"
)

const (
	firstRetry, longestRetry = 250 * time.Millisecond, 15 * time.Second
	answerTimeout            = 30 * time.Second
	never                    = 100 * 365 * 24 * time.Hour
	// lookAhead is how many requests are taken up for each that may be answered. The rest fill the inventory's next call.
	lookAhead = 3
)

// Pipeline is the part of issuance that the controller uses.
type Pipeline interface {
	Facts(context.Context) (*keyset.Snapshot, *policy.Facts, error)
	Sign(policy.Grant, *audit.Record) (issuance.Issued, error)
	Approve(policy.Grant, *audit.Record) error
	Refuse(context.Context, *audit.Record, error) *refusal.Error
}

// A Controller serves for one term of leadership.
type Controller struct {
	serverconfig.CSR
	// Keyless leaves the signing to kube-controller-manager.
	Keyless   bool
	Client    kubernetes.Interface
	Pipeline  Pipeline
	Policy    *policy.Policy
	Witness   *Witness
	Takeovers *Takeovers
	Machines  *sources.Set
	Nodes     *cluster.View
	Rewound   *loop.Signal
	Events    *events.Writer
	Metrics   *metrics.Metrics
	Log       *slog.Logger
	Now       func() time.Time

	waiting  waiting
	unsigned unsigned
	listed   atomic.Bool
	// answering has a slot for each request that is being signed or written.
	answering chan struct{}
	// queue has requesters. Those who were waiting when the requests were listed join it from backlog only when it is empty, so a new node goes ahead of them.
	queue   workqueue.TypedDelayingInterface[string]
	mu      sync.Mutex
	backlog []string
}

// Run answers requests until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	c.queue, c.answering = workqueue.NewTypedDelayingQueue[string](), make(chan struct{}, c.Workers)
	context.AfterFunc(ctx, c.queue.ShutDown)
	loop.Run(ctx, c.Log, []loop.Task{
		{Name: "following the requests", Run: watcher{c}.run},
		{Name: "answering the requests", Run: c.answerAll},
		{Name: "counting the requests", Every: 2 * time.Second, Do: c.takeStock},
		{Name: "denying the names that a token took over", Every: time.Minute, Wake: &c.Takeovers.found, Do: c.Takeovers.settleAll},
		{Name: "withdrawing approvals that nobody signs", Every: 5 * time.Second, Do: c.withdrawApprovals, Off: !c.Keyless || c.Mode == serverconfig.Observe},
		{Name: "pruning the notes of takeovers", Every: time.Hour, Do: c.Takeovers.prune},
		{Name: "recording other signers' certificates", After: c.listed.Load, Every: time.Second, Do: c.Witness.record},
	}...)
	c.Metrics.CSRPending.Set(0)
	c.Metrics.CSROldest.Set(0)
}

func (c *Controller) answerAll(ctx context.Context) {
	var running sync.WaitGroup
	takers := lookAhead * c.Workers
	if c.Workers == 1 {
		takers = 1 // so that requests can still be answered strictly in order
	}
	for range takers {
		running.Go(func() {
			for c.next(ctx) {
			}
		})
	}
	running.Wait()
}

// concerns reports whether a request is from a requester that the server knows.
func (c *Controller) concerns(request *certsv1.CertificateSigningRequest) bool {
	_, virtual := c.Policy.VirtualKubeletFor(request.Spec.Username)
	return request.Spec.SignerName == certsv1.KubeletServingSignerName && (virtual || apiRequestOf(request).ByNode())
}

func (c *Controller) setBacklog(requesters []string) {
	c.mu.Lock()
	c.backlog = requesters
	c.mu.Unlock()
	c.topUp()
}

func (c *Controller) topUp() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; len(c.backlog) > 0 && c.queue.Len() == 0; c.backlog = c.backlog[1:] {
		c.queue.Add(c.backlog[0])
	}
}

func (c *Controller) next(ctx context.Context) bool {
	requester, shutDown := c.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer c.queue.Done(requester)
	c.topUp()
	for _, t := range c.waiting.take(requester) {
		c.waiting.postpone(t, time.Now().Add(c.attempt(ctx, t)))
	}
	if due, open := c.waiting.nextDue(requester); open && time.Until(due) < never/2 {
		c.queue.AddAfter(requester, time.Until(due))
	}
	return true
}

// attempt returns how long to wait before the next one, unless the request changes.
func (c *Controller) attempt(ctx context.Context, t task) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	again, err := c.answer(ctx, t.taken.DeepCopy(), &t.note)
	if err == nil {
		return cmp.Or(again, never)
	}
	t.failures++
	return min(firstRetry<<min(t.failures-1, 16), longestRetry)
}

func (c *Controller) takeStock(context.Context) error {
	c.waiting.sweep()
	pending, oldest := c.waiting.count(c.Now(), c.isAwaited)
	c.Metrics.CSRPending.Set(float64(pending))
	c.Metrics.CSROldest.Set(oldest.Seconds())
	return nil
}

// isAwaited is false of a request whose Node has been deleted.
func (c *Controller) isAwaited(request *certsv1.CertificateSigningRequest) bool {
	name, byNode := strings.CutPrefix(request.Spec.Username, policy.NodePrefix)
	_, exists := c.Nodes.Node(name)
	return exists || !byNode || !c.Nodes.Synced()
}
