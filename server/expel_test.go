package server_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestAnExpelledNodeLosesItsHoldsAndIsToldWhy(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.list("rack2", "192.0.2.2")
	c.want("issued", "rack2", "192.0.2.2")
	request := &pb.ExpelNodeRequest{Options: dryRun(), Node: "rack1", Exposed: []*pb.Exposure{{Kind: "secret", Name: "shop/database"}}}
	testpki.Must(c.rpc.ExpelNode(t.Context(), request))
	expect.Equal(t, c.holder("192.0.2.1"), "rack1")

	request.Options = &pb.ChangeOptions{Reason: "stolen"}
	testpki.Must(c.rpc.ExpelNode(t.Context(), request))
	expect.Equal(t, []string{c.holder("192.0.2.1"), c.holder("192.0.2.2")}, []string{"", "rack2"})
	expect.Equal(t, len(c.recordOf("rack1").Certified), 1)
	c.want("denied NODE_DENIED | has expelled the node rack1", "rack1", "192.0.2.1")
	expect.OK(t, expect.Contains(c.Audit(), `"action":"expel"`, `"reason":"stolen","exposed":[{"kind":"secret","name":"shop/database"}]`))

	_, err := c.rpc.ExpelNode(t.Context(), &pb.ExpelNodeRequest{Node: "*"})
	wantRefusal(t, err, refusal.BadRequest, "not a node's name")
	_, err = c.rpc.ExpelNode(t.Context(), &pb.ExpelNodeRequest{Node: "rack2", Exposed: make([]*pb.Exposure, audit.MaxExposed+1)})
	wantRefusal(t, err, refusal.BadRequest, "exposures")
}

func TestOnlyACallerThatLiftsTheBanCanAllowAnExpelledNode(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	testpki.Must(c.rpc.ExpelNode(t.Context(), &pb.ExpelNodeRequest{Node: "rack1"}))
	c.deny("rack1")
	request := &pb.AllowNodesRequest{Nodes: []string{"rack1"}, Duration: durationpb.New(time.Hour)}
	_, err := c.rpc.AllowNodes(t.Context(), request)
	wantRefusal(t, err, refusal.StepNotPossible, "rack1 was expelled")

	request.LiftsBans = true
	testpki.Must(c.rpc.AllowNodes(t.Context(), request))
	c.want("issued", "rack1", "192.0.2.1")
}
