package server_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/describe"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// describe returns the text, with each run of spaces as one, or the error.
func (c *cluster) describe(given string) string {
	report, err := describe.Describe(c.t.Context(), c.rpc, c.logs(), nil, given, c.Now())
	if err != nil {
		return err.Error()
	}
	var out strings.Builder
	expect.OK(c.t, (&term.Output{Format: term.Table}).Write(&out, report))
	return strings.Join(strings.Fields(out.String()), " ")
}

func (c *cluster) wantDescribed(given string, texts ...string) {
	c.t.Helper()
	expect.OK(c.t, expect.Contains(c.describe(given), texts...))
}

func TestDescribeFindsANodeThatNeverRegisteredWithNoKubernetes(t *testing.T) {
	t.Parallel()
	c := &cluster{Bed: testbed.New(t), t: t}
	node := c.Launch()
	var serves *client.Certificate
	c.Env.ProbeMachine = func(_ context.Context, address string) ([]*x509.Certificate, error) {
		if address != node.IP().String()+":10250" || serves == nil {
			return nil, fmt.Errorf("%s does not answer", address)
		}
		return serves.Chain, nil
	}
	c.restart()
	expect.Eventually(t, func() error { return expect.True(c.ownReport().GetCanIssue(), "a server that can issue") })
	each := func(texts ...string) {
		t.Helper()
		for _, given := range []string{node.PrivateDNSName, strings.ToUpper(node.ID), node.IP().String()} {
			c.wantDescribed(given, append(texts, "Name: "+node.PrivateDNSName, "Source: aws", "Machine: "+node.ID, "Node: unknown: the server has no Kubernetes API")...)
		}
	}
	each("Serves: unreachable", "Certificates: none on record", "Next: No request of it is on record")

	testpki.Must(c.rpc.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{node.ID}, Options: &pb.ChangeOptions{Reason: "case\x1b 7"}}))
	expect.Error(t, func() error { _, err := c.Issue(node.Credentials, client.Request{}); return err }())
	each("denied as "+node.ID, `because "case\\x1b 7"`, "NODE_DENIED", "`kubelet-ca nodes allow "+node.ID+" --for 0`")

	c.allow(0, node.ID)
	each("Orders: none", "Next: No request")
	_, err := c.Issue(node.Credentials, client.Request{NodeName: "other"})
	expect.Error(t, err)
	each("Next: It was refused at", "NODE_NAME_NOT_BACKED")

	serves = c.MustIssue(node)
	each("Serves: ok at", serves.Chain[0].SerialNumber.Text(16), "Next renewal: between", "(in 20d)", "Next: Nothing")
	testpki.Must(c.rpc.ReissueNodes(t.Context(), &pb.ReissueNodesRequest{All: true, Within: durationpb.New(time.Hour)}))
	c.allow(time.Hour, node.ID)
	each("reissue, with its turn at", "no key proof for "+node.ID)
	c.Advance(28 * 24 * time.Hour)
	expect.Eventually(t, func() error { return expect.Contains(c.describe(node.ID), "Next: It should have renewed by now") })

	// Once EC2 has forgotten the instance, the log still knows it.
	c.AWS.Remove(node.ID)
	each("Next: No source has it as a live machine")
	c.wantDescribed("absent", "found no Node, machine or audit record for absent")
}

func TestDescribeBelievesNoClaim(t *testing.T) {
	t.Parallel()
	c := newCluster(t).start()
	expect.Eventually(t, func() error { return expect.True(c.ownReport().GetCanIssue(), "a server that can issue") })
	liar := c.Launch()
	_, err := c.Issue(liar.Credentials, client.Request{NodeName: "victim"})
	expect.Error(t, err)
	c.wantDescribed("victim", "Name: unknown", "Machine: unknown", `claimed "victim"`, "Next: No source has it")

	_, err = c.Issue(c.AWS.NewCredentials(awssim.Principal{Role: "other", Session: liar.ID}), client.Request{NodeName: "another"})
	expect.Error(t, err)
	c.wantDescribed("another", "A caller at 127.0.0.1 that may have been it was refused", "ROLE_NOT_ALLOWED")
	_, err = c.rpc.DescribeNode(t.Context(), &pb.DescribeNodeRequest{Node: "a b"})
	wantRefusal(t, err, refusal.BadRequest)
}

func TestDescribeShowsWhatTheClusterKnows(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {static: [{name: listed, addresses: [198.51.100.1]}], ranges: [{nodeNames: ['rack*'], cidrs: [192.0.2.0/24]}]}").lead()
	c.list("rack1", "192.0.2.1")
	c.want("issued", "rack1", "rack1", "192.0.2.1")
	c.wantDescribed("192.0.2.1", "Name: rack1", "Source: ranges", "Node: NotReady", "Holds: 192.0.2.1", "issued csr rack1")
	c.wantDescribed("198.51.100.1", "Name: listed", "Source: static", "Node: not registered")

	c.list("rack2", "192.0.2.1")
	c.wantDescribed("192.0.2.1", "could be any of", "rack1", "rack2")
	c.wantDescribed("rack2", "Next: Its kubelet would be refused now. ADDRESS_HELD")

	c.addNode("rack3", time.Hour, new(testpki.Pair{}.Leaf().TLS()))
	c.editNode("rack3", func(node *corev1.Node) { node.Status.NodeInfo.KubeletVersion = "v1\x1b" })
	c.wantDescribed("rack3", `Node: Ready, kubelet v1\x1b`, "Serves: self-signed at 127.0.0.1")

	known := testpki.Must(c.rpc.ListNodes(t.Context(), &pb.ListNodesRequest{Identify: true})).GetNodes()
	expect.Equal(t, known[0].GetMachineId(), "rack1")
}
