package cluster

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

const (
	// rememberDeleted is ample for the leader to record that a deleted Node's machine has joined.
	rememberDeleted = 10 * time.Minute
	// concurrentReads keeps a storm of requests from being a storm for the API server.
	concurrentReads = 32
	// nodesPerRead is about how many Nodes the API server lists for the price of finding one by its name.
	nodesPerRead = 4
	// stormAt is how many different machines must be waiting to count as a storm.
	stormAt = 32
)

// departures are the Nodes that were deleted lately, by name. The zero value is ready to use.
type departures struct {
	mu sync.Mutex
	// When newer is rememberDeleted old, it replaces older.
	newer, older map[string]policy.NodeTrace
	turned       time.Time
}

// lock returns with d.mu held.
func (d *departures) lock() {
	d.mu.Lock()
	if time.Since(d.turned) > rememberDeleted {
		d.older = d.newer
		d.newer = map[string]policy.NodeTrace{}
		d.turned = time.Now()
	}
}

func (d *departures) add(node *fleet.Node) {
	trace := node.Trace()
	trace.Deleted = true
	d.lock()
	defer d.mu.Unlock()
	d.newer[node.Name] = trace
}

func (d *departures) all() []policy.NodeTrace {
	d.lock()
	defer d.mu.Unlock()
	return slices.AppendSeq(slices.Collect(maps.Values(d.newer)), maps.Values(d.older))
}

// namesFor returns the names under which a machine may be a Node: its own, and those of the Nodes that the watch saw list its ID or an address.
func (v *View) namesFor(m *machine.Machine) []string {
	others := v.nodes.ofInstance(m.ID)
	for _, addr := range slices.Concat(m.Primary, m.Secondary) {
		others = append(others, v.nodes.dialledAt(addr)...)
	}
	names := m.NodeNames()
	for i := range others {
		names = append(names, others[i].Name)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// LastKnown returns the Nodes that may be a machine's, as they were last seen. It may lack some.
func (v *View) LastKnown(m *machine.Machine) (traces []policy.NodeTrace) {
	listed := v.nodes.listed.Load()
	for _, name := range v.namesFor(m) {
		if node, found := v.Node(name); found {
			traces = append(traces, node.Trace())
		} else if node, found := v.remembered[name]; found && !listed {
			remembered := fleet.Node{Name: name, Created: node.Created, ReadySince: node.ReadySince}
			traces = append(traces, remembered.Trace())
		}
	}
	return traces
}

// TracesAfresh is LastKnown from the API itself, by each machine's ID. It adds the Nodes that the API no longer has.
// The API finds a Node only by its name, so one with some other name counts once the watch has told of it.
func (v *View) TracesAfresh(ctx context.Context, machines machine.List) (map[string][]policy.NodeTrace, error) {
	namesOf := map[string][]string{}
	var all []string
	for _, m := range machines {
		namesOf[m.ID] = v.namesFor(m)
		all = append(all, namesOf[m.ID]...)
	}
	all = slices.Compact(slices.Sorted(slices.Values(all)))
	nodes, err := v.read(ctx, all, len(namesOf))
	if err != nil {
		return nil, err
	}
	traces := map[string][]policy.NodeTrace{}
	for _, m := range machines {
		traces[m.ID] = nil
		for _, name := range namesOf[m.ID] {
			if node, found := nodes[name]; found {
				traces[m.ID] = append(traces[m.ID], node.Trace())
			}
			// The watch may not have told of a deletion yet.
			if node, found := v.Node(name); found {
				trace := node.Trace()
				trace.Deleted = true
				traces[m.ID] = append(traces[m.ID], trace)
			}
		}
	}
	for _, gone := range v.nodes.departed.all() {
		for _, m := range machines {
			if gone.UsedBy(m) || slices.Contains(namesOf[m.ID], gone.Name) {
				traces[m.ID] = append(traces[m.ID], gone)
			}
		}
	}
	return traces, nil
}

// read returns at least those Nodes that have any of the names of so many machines, in the cheapest way.
func (v *View) read(ctx context.Context, names []string, machines int) (map[string]fleet.Node, error) {
	if machines == 1 {
		return v.readEach(ctx, names)
	}
	known := v.nodes.all()
	if machines*nodesPerRead > len(known) {
		return v.readAll(ctx)
	}
	// A large cluster's storm leaves the forms of name that none of its Nodes has to the watch, as any other name is left.
	if machines >= stormAt {
		inUse := map[string]bool{}
		for _, node := range known {
			inUse[formOf(node.Name)] = true
		}
		names = slices.DeleteFunc(names, func(name string) bool { return !inUse[formOf(name)] })
	}
	return v.readEach(ctx, names)
}

// formOf returns what the names of different machines have in common: ip-10-0-0-1.example has the form ip.example.
func formOf(name string) string {
	label, domain, _ := strings.Cut(name, ".")
	kind := label[:strings.IndexAny(label+"-", "-0123456789")]
	return kind + "." + domain
}

func (v *View) readEach(ctx context.Context, names []string) (map[string]fleet.Node, error) {
	var mu sync.Mutex
	nodes := map[string]fleet.Node{}
	var reads errgroup.Group
	reads.SetLimit(concurrentReads)
	for _, name := range names {
		reads.Go(func() error {
			node, found, err := fleet.Read(ctx, v.API.Client, name)
			if found {
				mu.Lock()
				defer mu.Unlock()
				nodes[name] = node
			}
			return err
		})
	}
	return nodes, reads.Wait()
}

func (v *View) readAll(ctx context.Context) (map[string]fleet.Node, error) {
	list, err := fleet.List(ctx, v.API.Client)
	nodes := make(map[string]fleet.Node, len(list))
	for _, node := range list {
		nodes[node.Name] = node
	}
	return nodes, err
}

// Traces returns every Node as it was last seen, and those that were deleted lately.
func (v *View) Traces() (traces []policy.NodeTrace) {
	for _, node := range v.nodes.all() {
		traces = append(traces, node.Trace())
	}
	return append(traces, v.nodes.departed.all()...)
}

// HasPods asks the API whether any Pod is bound to a node's name.
func (v *View) HasPods(ctx context.Context, node string) (bool, error) {
	bound := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()}
	pods, err := v.API.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, bound)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Spec.NodeName == node }), nil
}
