package cluster

import (
	"fmt"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestADeletedNodeIsRememberedForAWholePeriod(t *testing.T) {
	var d departures
	d.add(&fleet.Node{Name: "a"})
	for _, want := range []int{1, 0} {
		d.turned = d.turned.Add(-rememberDeleted - 1)
		expect.Equal(t, len(d.all()), want)
	}
}

func TestEveryWayOfReadingFindsANodeThatTheWatchHasNotSeen(t *testing.T) {
	const domain = ".ec2.internal"
	for what, tc := range map[string]struct{ known, machines, reads int }{
		"one machine":                {known: 10, machines: 1, reads: 2},
		"a few, in a large cluster":  {known: 500, machines: 3, reads: 6},
		"many, in a small cluster":   {known: 10, machines: stormAt, reads: 1},
		"a storm in a large cluster": {known: 500, machines: stormAt, reads: stormAt},
	} {
		api := fakeAPI(nil, readyNode("ip-10-1-0-0"+domain))
		v := newView(api, cacheFile(t))
		for i := range tc.known {
			expect.OK(t, v.nodes.Add(readyNode(fmt.Sprint("ip-10-0-0-", i, domain))))
		}
		var machines machine.List
		for i := range tc.machines {
			id := fmt.Sprint("i-", i)
			machines = append(machines, &machine.Machine{ID: id, AssignedNames: []string{id, fmt.Sprint("ip-10-1-0-", i, domain)}})
		}
		traces := testpki.Must(v.TracesAfresh(t.Context(), machines))
		if len(traces["i-0"]) != 1 || len(traces["i-1"]) != 0 || len(api.Actions()) != tc.reads {
			t.Errorf("%s: got %v from %d reads; want one Node from %d", what, traces, len(api.Actions()), tc.reads)
		}
	}
}
