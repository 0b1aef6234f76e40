// Package health has the one answer to "could this replica issue now?", and what the replica does about it.
package health

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	// A part that works is tried every interval, and one that does not every retry.
	interval, retry = 5 * time.Second, time.Second
	// timeout is when a part that has not answered counts as failed.
	timeout = 5 * time.Second
)

// A Part is something that issuing needs. Its values are a metric's labels.
type Part string

// The parts.
const (
	Signer    Part = "signer"
	Keyset    Part = "keyset"
	Audit     Part = "audit"
	TLS       Part = "tls"
	Clock     Part = "clock"
	Cluster   Part = "cluster"
	Identity  Part = "identity"
	Inventory Part = "inventory"
)

// A Check is the evidence on one part. Either function may be nil.
type Check struct {
	Part Part
	// Known returns what is known to be wrong already. It must not block.
	Known func() error
	// Try uses the part as a request would.
	Try func(context.Context) error
	// Wake, if set, brings the next Try forward.
	Wake *loop.Signal
	// Outside, if set, says whether an error of Try is an outage of a service that all replicas depend on.
	Outside func(error) bool
}

// A Problem is a reason why the replica cannot issue.
type Problem struct {
	Part    Part
	Err     error
	Outside bool
}

// ErrUntried is the problem of a part on which there is no evidence yet.
var ErrUntried = errors.New("not tried yet")

// A Monitor is safe for concurrent use.
type Monitor struct {
	checks  []Check
	results []atomic.Pointer[error]
	// Changed fires when a part starts or stops working.
	Changed loop.Signal
}

// NewMonitor returns a monitor that has no evidence yet.
func NewMonitor(checks ...Check) *Monitor {
	return &Monitor{checks: checks, results: make([]atomic.Pointer[error], len(checks))}
}

// Parts returns the parts that it checks.
func (m *Monitor) Parts() []Part {
	parts := make([]Part, len(m.checks))
	for i, check := range m.checks {
		parts[i] = check.Part
	}
	return parts
}

// Problems returns at most one for each part, and none if the replica could issue now. It never blocks.
func (m *Monitor) Problems() (problems []Problem) {
	for i, check := range m.checks {
		problem := Problem{Part: check.Part}
		if check.Known != nil {
			problem.Err = check.Known()
		}
		switch tried := m.results[i].Load(); {
		case problem.Err != nil || check.Try == nil:
		case tried == nil:
			problem.Err = fmt.Errorf("the %s check: %w", check.Part, ErrUntried)
		default:
			problem.Err, problem.Outside = *tried, check.Outside != nil && check.Outside(*tried)
		}
		if problem.Err != nil {
			problems = append(problems, problem)
		}
	}
	return problems
}

// Run gathers evidence until ctx ends. Each part has its own loop, so that one that hangs hides no other.
func (m *Monitor) Run(ctx context.Context) {
	var running sync.WaitGroup
	for i, check := range m.checks {
		if check.Try != nil {
			running.Go(func() { m.follow(ctx, check, &m.results[i]) })
		}
	}
	running.Wait()
}

func (m *Monitor) follow(ctx context.Context, check Check, result *atomic.Pointer[error]) {
	record := func(err error) {
		if old := result.Swap(&err); old == nil || (*old == nil) != (err == nil) || errors.Is(*old, ErrUntried) != errors.Is(err, ErrUntried) {
			m.Changed.Fire()
		}
	}
	for ctx.Err() == nil {
		woken, pause := check.Wake.Wait(), interval
		tryCtx, cancel := context.WithTimeout(ctx, timeout)
		answer := make(chan error, 1)
		go func() { answer <- check.Try(tryCtx) }()
		var err error
		select {
		case err = <-answer:
		case <-ctx.Done():
		// The moment's grace lets a Try that heeds its context give the cause in its own words.
		case <-time.After(timeout + timeout/20):
			err = fmt.Errorf("the %s check got no answer in %s", check.Part, timeout)
			record(err)
			// A late success is still a failure, and tries that hang must not pile up.
			select {
			case <-answer:
			case <-ctx.Done():
			}
		}
		if cancel(); ctx.Err() != nil {
			return
		}
		if record(err); err != nil {
			pause = retry
		}
		select {
		case <-ctx.Done():
		case <-woken:
		case <-time.After(pause):
		}
	}
}
