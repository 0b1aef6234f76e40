package server_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/cli/rotate"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// rotate runs the loop of `ca rotate` until it ends or has to wait, and returns all that it said.
func (c *cluster) rotate(r rotate.Rotation, source *pb.StageCARequest) (said string, waitsFor *pb.Plan, err error) {
	ctx, stop := context.WithCancel(c.t.Context())
	defer stop()
	r.Admin, r.Poll = c.rpc, time.Hour
	r.StageRequest = func(options *pb.ChangeOptions) (*pb.StageCARequest, error) {
		source.Options = options
		return source, nil
	}
	r.Notef = func(format string, args ...any) { said += fmt.Sprintf(format+"\n", args...) }
	r.Waiting = func(plan *pb.Plan) {
		waitsFor = plan
		stop()
	}
	_, err = r.Run(ctx)
	return said, waitsFor, err
}

func TestARotationSaysWhatItWillWaitForBeforeItStarts(t *testing.T) {
	c := newCluster(t).start()
	c.addNode("agentless", time.Hour, served(c.MustIssue(c.Launch())))
	c.addNode("with-agent", time.Hour, served(c.MustIssue(c.Launch())))
	c.addNode("self-signed", time.Hour, new(testpki.Pair{}.Leaf().TLS()))
	c.addNode("silent", time.Hour, nil)
	c.report(replica.Status{Name: "other", Revision: 99, Agents: replica.Agents{"with-agent": {Seen: 1}}})

	_, _, err := c.rotate(rotate.Rotation{ReissueWithin: time.Minute}, &pb.StageCARequest{})
	expect.Error(t, err, "nothing was changed", "--restart-kubelets")
	expect.Equal(t, c.status().GetRevision(), 1)

	said, _, _ := c.rotate(rotate.Rotation{ReissueWithin: time.Minute, RestartKubelets: true}, &pb.StageCARequest{})
	before, _, _ := strings.Cut(said, "Done: stage")
	expect.OK(t, expect.Contains(before, "2 kubelets must move", "(in 26d)", "1 node with no running agent: agentless.", "1 kubelet cannot be reached", ": silent."))

	// While it waits, only the node with an agent is promised soon.
	c.promote(&pb.PromoteCARequest{Options: forced()})
	_, waitsFor, _ := c.rotate(rotate.Rotation{ReissueWithin: time.Minute, RestartKubelets: true}, nil)
	soon := map[string]bool{}
	for _, b := range waitsFor.GetBlockers() {
		soon[b.GetName()] = b.GetClearsBy() != nil && time.Until(b.GetClearsBy().AsTime()) < time.Hour
	}
	expect.Equal(t, soon, map[string]bool{"agentless": false, "silent": false, "with-agent": true})
}

func TestARotationSaysThatItsCACannotCrossSign(t *testing.T) {
	c := newCluster(t)
	c.UseCA(testpki.CA("kubernetes", testpki.PathLimit(0)))
	said, _, err := c.start().rotate(rotate.Rotation{DryRun: true}, &pb.StageCARequest{})
	expect.OK(t, err)
	expect.OK(t, expect.Contains(said, "cannot be cross-signed", "--agents-ready"))
}

func TestARotationBackToARetiredCAFinishes(t *testing.T) {
	for _, interrupted := range []bool{false, true} {
		c := newCluster(t).start().rotated()
		c.retire(&pb.RetireCARequest{})
		back := importing(c.CA.CertPEM(), c.Config.CAKey)
		if interrupted {
			c.stage(back)
			c.promote(&pb.PromoteCARequest{})
		}
		_, _, err := c.rotate(rotate.Rotation{}, back)
		expect.OK(t, err)
		expect.Equal(t, len(c.bundle()) == 1 && c.bundle()[0].Equal(c.CA.Cert), true)
	}
}

func TestARotationThatWasRolledBackIsNotFinished(t *testing.T) {
	c := newCluster(t).start().rotated()
	c.promote(&pb.PromoteCARequest{CaId: c.status().GetCas()[0].GetId()})
	_, _, err := c.rotate(rotate.Rotation{}, nil)
	expect.Error(t, err, "was rolled back")
}

func TestARotationToACAWithNoKeyTrustsNothing(t *testing.T) {
	c := newCluster(t).start().rotated()
	c.retire(&pb.RetireCARequest{})
	_, _, err := c.rotate(rotate.Rotation{}, importing(c.CA.CertPEM(), ""))
	expect.Error(t, err, "has no key for that certificate")
	expect.Equal(t, len(c.bundle()), 1)
}
