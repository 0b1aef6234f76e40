package fleet

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
)

// A Route is how a verifier picks the address at which it dials a Node. The zero Route is that of metrics-server's manifests.
type Route struct {
	// Preference is ByIP if it is nil.
	Preference Preference
	// Port, if set, is for a Node that names none or, with FixedPort, for every Node.
	Port      int
	FixedPort bool
}

// Locate returns the result of a probe that has yet to be made.
func (r Route) Locate(node *Node) ProbeResult {
	if r.Preference == nil {
		r.Preference = ByIP()
	}
	seen, port := ProbeResult{Node: *node, Host: node.Host(r.Preference)}, node.Port
	if r.Port != 0 && (r.FixedPort || node.NamesNoPort) {
		port = r.Port
	}
	if seen.Host == "" {
		seen.Err = fmt.Errorf("the Node has no address of the types %v", r.Preference)
	} else {
		seen.Address = net.JoinHostPort(seen.Host, strconv.Itoa(port))
	}
	return seen
}

// A Survey probes many kubelets at once. The zero Survey is ready to use.
type Survey struct {
	Route
	// Timeout is for each kubelet: 3 seconds by default.
	Timeout time.Duration
	// Concurrency is 128 by default.
	Concurrency int
	// Dial is probe.Chain by default.
	Dial func(ctx context.Context, address string) ([]*x509.Certificate, error)
	// Progress, if set, is called concurrently.
	Progress func(done, total int)
}

// A ProbeResult is what one kubelet served.
type ProbeResult struct {
	Node Node
	// Host and Address are empty if the Node has no address of a preferred type.
	Host, Address string
	Chain         []*x509.Certificate
	// Err is set if Chain is not.
	Err error
}

// Run returns one result for each node, in their order.
func (s Survey) Run(ctx context.Context, nodes []Node) []ProbeResult {
	if s.Timeout <= 0 {
		s.Timeout = 3 * time.Second
	}
	if s.Concurrency <= 0 {
		s.Concurrency = 128
	}
	if s.Dial == nil {
		s.Dial = probe.Chain
	}
	results := make([]ProbeResult, len(nodes))
	var next, done atomic.Int64
	var workers sync.WaitGroup
	for range min(s.Concurrency, len(nodes)) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(nodes)); i = next.Add(1) - 1 {
				results[i] = s.look(ctx, &nodes[i])
				if s.Progress != nil {
					s.Progress(int(done.Add(1)), len(nodes))
				}
			}
		})
	}
	workers.Wait()
	return results
}

func (s Survey) look(ctx context.Context, node *Node) ProbeResult {
	seen := s.Locate(node)
	if seen.Err != nil {
		return seen
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	seen.Chain, seen.Err = s.Dial(ctx, seen.Address)
	if errors.Is(seen.Err, context.DeadlineExceeded) {
		seen.Err = fmt.Errorf("no answer within %s", s.Timeout)
	}
	return seen
}

// Unreachable reports whether nothing was learnt of the kubelet.
func (s *ProbeResult) Unreachable() bool {
	return s.Err != nil && !errors.Is(s.Err, probe.ErrNoCertificate)
}

// Judge returns what a verifier that trusts roots would make of the kubelet, and why.
func (s *ProbeResult) Judge(roots []*x509.Certificate, now time.Time) (probe.Verdict, string) {
	switch {
	case s.Unreachable():
		return probe.Unreachable, s.Err.Error()
	case s.Err != nil:
		return probe.NoCertificate, s.Err.Error()
	}
	return probe.Judge(s.Chain, roots, s.Host, now)
}
