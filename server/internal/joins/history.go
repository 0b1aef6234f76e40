package joins

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	readTimeout = 4 * time.Second
	// concurrentReads keeps a storm of requests from being a storm for the API server.
	concurrentReads = 32
	// recordsPerRead is about how many records the API server lists for the price of getting one.
	recordsPerRead = 16
)

// A Historian finds out from the Kubernetes API itself whether machines have been Nodes. A watch is no
// evidence that one has not, since it can stall unnoticed. Requests that wait together share their reads.
type Historian struct {
	Records joined.Store
	cluster *cluster.View
	shared  loop.Shared[*machine.Machine, reading]
	// stored is how many records there were at the last count. Only the read under way uses it.
	stored int
}

// A reading is the histories of some machines, by their IDs.
type reading struct {
	nodes map[string][]policy.NodeTrace
	entry func(machineID string) (joined.Entry, error)
}

// NewHistorian returns a Historian.
func NewHistorian(records joined.Store, view *cluster.View) *Historian {
	h := &Historian{Records: records, cluster: view}
	h.shared.Read = h.read
	return h
}

// Afresh returns a machine's history from reads that began after the call did, and the entry to Put a new record against.
func (h *Historian) Afresh(ctx context.Context, m *machine.Machine) (policy.History, joined.Entry, error) {
	r, err := h.shared.Ask(ctx, m)
	if err != nil {
		return policy.History{}, joined.Entry{}, err
	}
	entry, err := r.entry(m.ID)
	return policy.History{Record: entry.Record, Nodes: r.nodes[m.ID]}, entry, err
}

// read takes the Nodes first, so that one which is deleted meanwhile has had more time to be recorded.
func (h *Historian) read(ctx context.Context, machines []*machine.Machine) (reading, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	nodes, err := h.cluster.TracesAfresh(ctx, machines)
	if err != nil {
		return reading{}, err
	}
	if len(machines) == 1 || len(machines)*recordsPerRead < h.stored {
		return reading{nodes: nodes, entry: h.getEach(ctx, machines)}, nil
	}
	listing, err := h.Records.List(ctx)
	h.stored = len(listing.Entries)
	return reading{nodes: nodes, entry: listing.Get}, err
}

func (h *Historian) getEach(ctx context.Context, machines machine.List) func(string) (joined.Entry, error) {
	type result struct {
		entry joined.Entry
		err   error
	}
	results := map[string]*result{}
	var reads errgroup.Group
	reads.SetLimit(concurrentReads)
	for _, m := range machines {
		r := &result{}
		results[m.ID] = r
		reads.Go(func() error {
			r.entry, r.err = h.Records.Get(ctx, m.ID)
			return nil
		})
	}
	_ = reads.Wait() // each keeps its own error
	return func(id string) (joined.Entry, error) { return results[id].entry, results[id].err }
}
