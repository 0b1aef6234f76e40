// Package loop has the shapes of the server's background work, and of the reads that requests share.
package loop

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// A Signal wakes all who wait on it. The zero Signal is ready to use.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Wait returns a channel that the next Fire closes. On a nil Signal it never closes.
func (s *Signal) Wait() <-chan struct{} {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Fire wakes the waiters.
func (s *Signal) Fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Every calls work at once, then after each interval or Fire of wake, until ctx ends.
func Every(ctx context.Context, interval time.Duration, wake *Signal, work func()) {
	for ctx.Err() == nil {
		// Taken before the work, so that a Fire during it is not lost.
		woken := wake.Wait()
		work()
		select {
		case <-ctx.Done():
		case <-woken:
		case <-time.After(interval):
		}
	}
}

// Reconcile is Every for work that can fail. It retries sooner after a failure, and logs each new one once.
func Reconcile(ctx context.Context, log *slog.Logger, what string, interval time.Duration, wake *Signal, work func(context.Context) error) {
	const retry, timeout = time.Second, 30 * time.Second
	last := ""
	for ctx.Err() == nil {
		woken, pause := wake.Wait(), interval
		workCtx, cancel := context.WithTimeout(ctx, timeout)
		err := work(workCtx)
		cancel()
		switch {
		case err != nil && ctx.Err() == nil:
			if pause = min(retry, interval); err.Error() != last {
				log.Error("failed at "+what, "error", err)
			}
			last = err.Error()
		case err == nil && last != "":
			log.Info("recovered at " + what)
			last = ""
		}
		select {
		case <-ctx.Done():
		case <-woken:
		case <-time.After(pause):
		}
	}
}

// Pause waits for a while, or until ctx ends.
func Pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
