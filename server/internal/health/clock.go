package health

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

const (
	// trustFor bounds how long a reading is carried forward, since a host that is suspended loses count.
	trustFor = time.Minute
	// readingError covers a reading's whole seconds, and the time that its call took.
	readingError = 10 * time.Second
)

// A Reference is another party's time, carried forward by a clock that nobody can set. It is safe for concurrent use.
type Reference struct {
	// Local is the clock that it judges.
	Local func() time.Time
	last  atomic.Pointer[reading]
}

type reading struct{ said, at time.Time }

// Set takes the time that the other party has just given. It ignores the zero time.
func (r *Reference) Set(said time.Time) {
	if !said.IsZero() {
		r.last.Store(&reading{said: said.Round(0), at: time.Now()})
	}
}

// Now returns the local time, unless that is known to be wrong.
func (r *Reference) Now() time.Time {
	local, last := r.Local(), r.last.Load()
	if last != nil && time.Since(last.at) < trustFor {
		if right := last.said.Add(time.Since(last.at)); right.Sub(local).Abs() > readingError {
			return right
		}
	}
	return local
}

// Problem says how wrong the local clock is, if nodes would be refused for it.
func (r *Reference) Problem() error {
	switch ahead := r.Local().Round(0).Sub(r.Now()); {
	case ahead > policy.MaxSkew:
		return fmt.Errorf("this host's clock is %s ahead of the cloud's", text.Duration(ahead.Round(time.Minute)))
	case ahead < -policy.MaxSkew:
		return fmt.Errorf("this host's clock is %s behind the cloud's", text.Duration(ahead.Round(time.Minute)))
	}
	return nil
}
