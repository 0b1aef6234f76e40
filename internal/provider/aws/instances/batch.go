// Package instances asks EC2 about instances. It batches look-ups and caches
// nothing, so every answer is from a call that began after the question.
package instances

import (
	"context"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"golang.org/x/time/rate"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/awsconf"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

const (
	// callBurst lets a lone request go at once. It is a fifth of the account's burst.
	callBurst   = 20
	maxInFlight = 8
	maxWaiting  = 10_000
	// throttlePause leaves the quota to the account's other controllers for a while.
	throttlePause = time.Second
)

// Options tune a Finder. The zero value is fine.
type Options struct {
	// Rate is calls per second: 8 by default, of the account's 20.
	Rate int
	// Batch is the most values in a call: membership.MaxBatch by default.
	Batch int
	// Observe sees the outcome of every call.
	Observe func(error)
}

// A Finder is safe for concurrent use. A question goes out at once if the
// pacer allows; those that arrive while it does not share the next call.
type Finder struct {
	client   *ec2.Client
	pacer    *rate.Limiter
	batch    int
	observe  func(error)
	inFlight chan struct{}

	mu          sync.Mutex
	waiting     []*question
	dispatching bool
	pausedUntil time.Time
}

type question struct {
	membership.Query
	gone     <-chan struct{} // closed if the asker left
	answered chan struct{}
	found    []membership.Instance
	err      error
}

// New returns a finder for the account and region of config.
func New(config aws.Config, o Options) *Finder {
	if o.Rate <= 0 {
		o.Rate = 8
	}
	if o.Batch <= 0 {
		o.Batch = membership.MaxBatch
	}
	if o.Observe == nil {
		o.Observe = func(error) {}
	}
	return &Finder{
		client: newClient(config), pacer: rate.NewLimiter(rate.Limit(o.Rate), callBurst),
		batch: o.Batch, observe: o.Observe, inFlight: make(chan struct{}, maxInFlight),
	}
}

// Find returns the instances that match any query, in any state. Its errors are retryable refusals.
func (f *Finder) Find(ctx context.Context, queries ...membership.Query) ([]membership.Instance, error) {
	questions := make([]*question, len(queries))
	for i, query := range queries {
		questions[i] = &question{Query: query, gone: ctx.Done(), answered: make(chan struct{})}
	}
	if !f.enqueue(questions) {
		return nil, refusal.New(refusal.Overloaded, "too many requests are waiting for EC2")
	}
	var found []membership.Instance
	for _, q := range questions {
		select {
		case <-ctx.Done():
			return nil, refusal.New(refusal.EC2Unavailable, "EC2 did not answer in time").Because(ctx.Err())
		case <-q.answered:
		}
		if q.err != nil {
			return nil, refusal.New(refusal.EC2Unavailable, "the server could not read EC2").Because(q.err)
		}
		found = append(found, q.found...)
	}
	return found, nil
}

func (f *Finder) enqueue(questions []*question) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.waiting) >= maxWaiting {
		return false
	}
	f.waiting = append(f.waiting, questions...)
	if !f.dispatching && len(f.waiting) > 0 {
		f.dispatching = true
		go f.dispatch()
	}
	return true
}

// dispatch runs while questions wait. A call serves many askers, so no one asker's context may end it.
func (f *Finder) dispatch() {
	for more := true; more; {
		f.inFlight <- struct{}{}
		f.mu.Lock()
		pause := time.Until(f.pausedUntil)
		f.mu.Unlock()
		time.Sleep(pause)
		time.Sleep(f.pacer.Reserve().Delay())

		var batch []*question
		batch, more = f.take()
		go func() {
			defer func() { <-f.inFlight }()
			if len(batch) > 0 {
				f.answer(context.Background(), batch)
			}
		}()
	}
}

// take removes the oldest question, and others that can share its call.
func (f *Finder) take() (batch []*question, more bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var rest []*question
	for _, q := range f.waiting {
		select {
		case <-q.gone:
			continue
		default:
		}
		if len(batch) == 0 || (len(batch) < f.batch && q.Filter == batch[0].Filter) {
			batch = append(batch, q)
		} else {
			rest = append(rest, q)
		}
	}
	f.waiting, f.dispatching = rest, len(rest) > 0
	return batch, f.dispatching
}

func (f *Finder) answer(ctx context.Context, batch []*question) {
	askers := make(map[string][]*question, len(batch))
	var values []string
	for _, q := range batch {
		if askers[q.Value] == nil {
			values = append(values, q.Value)
		}
		askers[q.Value] = append(askers[q.Value], q)
	}
	filter := batch[0].Filter
	found, err := f.describe(ctx, filter, values)
	if awsconf.Throttled(err) {
		f.mu.Lock()
		f.pausedUntil = time.Now().Add(throttlePause)
		f.mu.Unlock()
	}
	// Matching again here means that an asker gets only what it asked for, whatever EC2 sent.
	for i := range found {
		for _, q := range askers[filter.ValueOf(&found[i])] {
			q.found = append(q.found, found[i])
		}
	}
	for _, q := range batch {
		q.err = err
		close(q.answered)
	}
}
