package awssim

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// Service names a simulated service. Methods that take one panic on any value
// but these four.
type Service string

// The simulated services, spelt as in a credential scope.
const (
	STS  Service = "sts"
	EC2  Service = "ec2"
	KMS  Service = "kms"
	IMDS Service = "imds"
)

// Fault is a way for a service to fail.
type Fault int

// The faults.
const (
	Healthy  Fault = iota
	Down           // 503, in the service's error shape
	Throttle       // the service's throttling error
	Reset          // a TCP reset
	Garbage        // 200, with a body that is neither XML nor JSON
	Hang           // no answer until the client leaves or the fault is changed
)

// Behavior is how a service treats calls. The zero value is healthy, instant
// and unlimited.
type Behavior struct {
	Latency time.Duration

	// Rate and Burst make a token bucket. Rate 0 means no quota; Burst 0 means
	// one second's worth.
	Rate  float64
	Burst int

	Fault      Fault
	FaultShare float64 // the share of calls that meet Fault; 0 means all
	Seed       uint64  // picks which calls those are

	// PageSize makes EC2 page early, even without MaxResults.
	PageSize int
	// PageFirst makes EC2 cut its pages from all instances, and filter each page, so that some are empty.
	PageFirst bool
	// DisruptedZone makes EC2 fail each call that names no instance IDs, or names one in that zone.
	DisruptedZone string

	// Only, if set, limits Fault to the calls that come through one Endpoint.
	Only *Endpoint
}

// Quota returns AWS's default request quota for STS or EC2. Other services
// get none.
func Quota(s Service) Behavior {
	switch s {
	case STS:
		return Behavior{Rate: 600, Burst: 600}
	case EC2:
		return Behavior{Rate: 20, Burst: 100}
	default:
		return Behavior{}
	}
}

// Stats count what a service has seen since New.
type Stats struct {
	Calls       int // every request, counted on arrival
	Throttled   int // by the quota or the Throttle fault
	Rejected    int // for their signature, credentials, permissions or parameters
	Connections int // distinct client connections that carried the calls
}

// Set replaces a service's behavior and refills its token bucket. Calls that
// are hanging meet the new behavior.
func (c *Cloud) Set(s Service, b Behavior) { c.gates[s].set(b) }

// Stats returns a service's counters.
func (c *Cloud) Stats(s Service) Stats {
	g := c.gates[s]
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.stats
}

// gate stands before one service, counting calls and deciding their fate.
type gate struct {
	mu       sync.Mutex
	behavior Behavior
	bucket   *rate.Limiter // nil without a quota
	dice     *rand.Rand
	changed  chan struct{} // closed when behavior is replaced
	stats    Stats
	seen     map[connection]struct{}
}

func newGate() *gate {
	return &gate{changed: make(chan struct{}), seen: map[connection]struct{}{}}
}

func (g *gate) set(b Behavior) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.behavior = b
	g.dice = rand.New(rand.NewPCG(b.Seed, 0))
	g.bucket = nil
	if b.Rate > 0 {
		if b.Burst <= 0 {
			b.Burst = int(math.Ceil(b.Rate))
		}
		g.bucket = rate.NewLimiter(rate.Limit(b.Rate), b.Burst)
	}
	close(g.changed)
	g.changed = make(chan struct{})
}

// admit counts a call and holds it for its latency or hang. It returns the
// behavior to apply, with Fault set to this call's fate, or ctx's error.
func (g *gate) admit(ctx context.Context, conn connection, now func() time.Time) (Behavior, error) {
	g.mu.Lock()
	g.seen[conn] = struct{}{}
	g.stats.Calls++
	g.stats.Connections = len(g.seen)
	g.mu.Unlock()

	b, changed := g.decide(conn, now)
	for b.Fault == Hang {
		select {
		case <-changed:
			b, changed = g.decide(conn, now)
		case <-ctx.Done():
			return b, ctx.Err()
		}
	}
	if b.Latency > 0 {
		select {
		case <-time.After(b.Latency):
		case <-ctx.Done():
			return b, ctx.Err()
		}
	}
	return b, nil
}

func (g *gate) decide(conn connection, now func() time.Time) (Behavior, <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	b := g.behavior
	if (b.Only != nil && b.Only != conn.endpoint) || (b.FaultShare > 0 && g.dice.Float64() >= b.FaultShare) {
		b.Fault = Healthy
	}
	// The clock is read under the lock: times out of order would mint tokens.
	if b.Fault == Healthy && g.bucket != nil && !g.bucket.AllowN(now(), 1) {
		b.Fault = Throttle
	}
	if b.Fault == Throttle {
		g.stats.Throttled++
	}
	return b, g.changed
}

func (g *gate) countRejection() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stats.Rejected++
}
