// Package instances asks EC2 about instances. It batches look-ups and caches
// nothing, so every answer is from a call that began after the question.
package instances

import (
	"context"
	"slices"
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
	maxInFlight = 8
	maxWaiting  = 10_000
	// throttlePause leaves the quota to the account's other controllers for a while.
	throttlePause = time.Second
	// lull is how long after the last question the rest of a storm counts as having arrived.
	lull = 50 * time.Millisecond
)

// Options tune a Finder. The zero value is fine.
type Options struct {
	// Pacer allows 8 calls a second by default, of the account's 20.
	Pacer *rate.Limiter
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
	// byID has batches that wait to be asked for by instance ID. The last goes first, and ahead of all that are waiting.
	byID [][]*question
	// Until filtersFailUntil, a question about an ID does not try a filter first.
	filtersFailUntil    time.Time
	answeredAt, askedAt time.Time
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
	if o.Pacer == nil {
		o.Pacer = rate.NewLimiter(8, 20)
	}
	if o.Batch <= 0 {
		o.Batch = membership.MaxBatch
	}
	if o.Observe == nil {
		o.Observe = func(error) {}
	}
	return &Finder{
		client: newClient(config), pacer: o.Pacer,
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

// Check returns why EC2 cannot be read, if it cannot. In a storm it takes the others' answers as its evidence.
func (f *Finder) Check(ctx context.Context) error {
	began := time.Now().Add(-time.Second)
	answered := func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.answeredAt.After(began)
	}
	if answered() {
		return nil
	}
	if _, err := f.Find(ctx, membership.ByID("i-00000000000000000")); !answered() {
		return err
	}
	return nil
}

func (f *Finder) enqueue(questions []*question) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.waiting) >= maxWaiting {
		return false
	}
	f.waiting, f.askedAt = append(f.waiting, questions...), time.Now()
	f.wake()
	return true
}

// wake needs f.mu.
func (f *Finder) wake() {
	if !f.dispatching && len(f.waiting)+len(f.byID) > 0 {
		f.dispatching = true
		go f.dispatch()
	}
}

// dispatch runs while questions wait. A call serves many askers, so no one asker's context may end it.
func (f *Finder) dispatch() {
	for more := true; more; {
		f.inFlight <- struct{}{}
		f.mu.Lock()
		pause := time.Until(f.pausedUntil)
		f.mu.Unlock()
		time.Sleep(pause)
		for f.mayGather() {
			time.Sleep(lull / 2)
		}
		time.Sleep(f.pacer.Reserve().Delay())

		var ask func(context.Context)
		ask, more = f.take()
		go func() {
			defer func() { <-f.inFlight }()
			ctx, cancel := context.WithTimeout(context.Background(), allPagesTimeout)
			defer cancel()
			ask(ctx)
		}()
	}
}

// mayGather keeps half of the burst back while questions keep coming. The last of a storm then need not wait for a turn.
func (f *Finder) mayGather() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pacer.Tokens() < float64(f.pacer.Burst()/2+1) && time.Since(f.askedAt) < lull && len(f.waiting) < f.batch && len(f.byID) == 0
}

func (q *question) abandoned() bool {
	select {
	case <-q.gone:
		return true
	default:
		return false
	}
}

// take returns the next call to make: a batch that is being asked again, or else the oldest question and others that can share its call.
func (f *Finder) take() (ask func(context.Context), more bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var batch []*question
	for len(batch) == 0 && len(f.byID) > 0 {
		last := len(f.byID) - 1
		batch, f.byID = slices.DeleteFunc(f.byID[last], (*question).abandoned), f.byID[:last]
	}
	byID := len(batch) > 0
	f.waiting = slices.DeleteFunc(f.waiting, (*question).abandoned)
	if !byID && len(f.waiting) > 0 {
		avoidFilters, first := time.Now().Before(f.filtersFailUntil), f.waiting[0]
		byID = avoidFilters && first.Conclusive()
		f.waiting = slices.DeleteFunc(f.waiting, func(q *question) bool {
			shares := len(batch) < f.batch && q.Filter == first.Filter
			if shares {
				batch = append(batch, q)
			}
			return shares
		})
	}
	f.dispatching = len(f.waiting)+len(f.byID) > 0
	return func(ctx context.Context) {
		if byID {
			f.askByID(ctx, batch)
		} else if len(batch) > 0 {
			f.askByFilter(ctx, batch)
		}
	}, f.dispatching
}

func (f *Finder) askByFilter(ctx context.Context, batch []*question) {
	values := distinct(batch, func(q *question) string { return q.Value })
	if batch[0].Conclusive() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, filterTimeout)
		defer cancel()
	}
	found, err := f.describe(ctx, filtered(batch[0].Filter, values), batch[0].Conclusive())
	if err == nil || awsconf.Throttled(err) {
		f.answer(batch, found, err)
	} else {
		f.fallBack(batch, err)
	}
}

func distinct(batch []*question, field func(*question) string) []string {
	values := make([]string, len(batch))
	for i, q := range batch {
		values[i] = field(q)
	}
	slices.Sort(values)
	return slices.Compact(values)
}

// answer matches again, so that an asker gets only what it asked for, whatever EC2 sent.
func (f *Finder) answer(batch []*question, found []membership.Instance, err error) {
	f.mu.Lock()
	if awsconf.Throttled(err) {
		f.pausedUntil = time.Now().Add(throttlePause)
	} else if err == nil {
		f.answeredAt = time.Now()
	}
	f.mu.Unlock()
	byValue := map[string][]membership.Instance{}
	for i := range found {
		for _, value := range batch[0].Filter.ValuesOf(&found[i]) {
			byValue[value] = append(byValue[value], found[i])
		}
	}
	for _, q := range batch {
		// That the expected instance does not match says nothing of the others, so the filter's failure stands.
		if q.found = byValue[q.Value]; len(q.found) > 0 || q.Conclusive() || err != nil {
			q.err = err
		}
		close(q.answered)
	}
}
