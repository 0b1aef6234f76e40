package server_test

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func (c *cluster) deny(nodes ...string) {
	testpki.Must(c.rpc.DenyNodes(c.t.Context(), &pb.DenyNodesRequest{Nodes: nodes}))
}

// wantOrders reads the stored keyset, since the status hides some orders.
func (c *cluster) wantOrders(want string) {
	c.t.Helper()
	nodesOf := func(orders []policy.Order) (nodes []string) {
		for _, order := range orders {
			nodes = append(nodes, order.Node)
		}
		return nodes
	}
	orders := c.backup().Orders
	expect.Equal(c.t, fmt.Sprintf("denied %v, waived %v", nodesOf(orders.Denied), nodesOf(orders.Allowed)), want)
}

func manyNodes(count int) (nodes []string) {
	for i := range count {
		nodes = append(nodes, fmt.Sprint("n", i))
	}
	return nodes
}

func TestAnOrderThatIsTooWideIsRefused(t *testing.T) {
	c := newCluster(t).start()
	hour := durationpb.New(time.Hour)
	for what, request := range map[string]*pb.AllowNodesRequest{
		"for over a week":         {All: true, Duration: durationpb.New(8 * 24 * time.Hour)},
		"for a negative time":     {All: true, Duration: durationpb.New(-time.Hour)},
		"for no node":             {Duration: hour},
		"for some nodes, and all": {Nodes: []string{"a"}, All: true, Duration: hour},
		"for a wildcard":          {Nodes: []string{policy.AllNodes}, Duration: hour},
		"for too many nodes":      {Nodes: manyNodes(1001), Duration: hour},
	} {
		_, err := c.rpc.AllowNodes(t.Context(), request)
		wantOutcome(t, "a waiver "+what, err, refusal.BadRequest)
	}
	// It would match no node, and the operator would believe that it did.
	_, err := c.rpc.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{"Node-A"}})
	wantOutcome(t, "a denial in upper case", err, refusal.BadRequest)
	c.deny(manyNodes(1000)...)
	_, err = c.rpc.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{"one-more"}})
	wantOutcome(t, "too many denials in all", err, refusal.StepNotPossible)
}

func TestAnOrderChangesOnlyTheNodesThatItNames(t *testing.T) {
	c := newCluster(t).start()
	allow := func(duration time.Duration, nodes ...string) {
		testpki.Must(c.rpc.AllowNodes(t.Context(), &pb.AllowNodesRequest{Nodes: nodes, All: len(nodes) == 0, Duration: durationpb.New(duration)}))
	}
	c.deny("a", "b")
	allow(time.Hour, "a", "c", "d")
	c.wantOrders("denied [b], waived [a c d]")
	c.deny("c")
	allow(0, "d")
	c.wantOrders("denied [b c], waived [a]")
	c.Advance(2 * time.Hour)
	allow(time.Hour)
	c.wantOrders("denied [b c], waived [*]")
}
