package server_test

import (
	"crypto/tls"
	"net"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestAWorkerCannotPointTheServersProbeAtAnotherService(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {ranges: [{nodeNames: ['rack*'], cidrs: [192.0.2.0/24]}]}")
	c.Env.SimulatedKubelets = false
	c.lead()
	service := testpki.Must(kubesim.Serve(t.Context(), func() (tls.Certificate, error) { return testpki.Pair{}.Leaf().TLS(), nil }))
	wantRefused := func(host, why string) {
		t.Helper()
		c.editNode("rack1", func(node *corev1.Node) {
			node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: host}}
			node.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(service.Port())
		})
		request := &pb.ProbeKubeletsRequest{Kubelets: []*pb.KubeletAddress{{Node: "rack1", Address: net.JoinHostPort(host, strconv.Itoa(int(service.Port())))}}}
		expect.Eventually(t, func() error {
			return expect.Contains(testpki.Must(c.rpc.ProbeKubelets(t.Context(), request)).GetServed()[0].GetError(), why)
		})
		described := testpki.Must(c.rpc.DescribeNode(t.Context(), &pb.DescribeNodeRequest{Node: "rack1"}))
		expect.OK(t, expect.Contains(described.GetServed().GetError(), why))
	}
	wantRefused("127.0.0.1", "dials only port 10250")

	// The control plane's word makes it a kubelet's port.
	c.editNode("rack0", func(node *corev1.Node) {
		node.Labels = kubesim.ControlPlane("rack0").Labels
		node.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(service.Port())
	})
	wantRefused("127.0.0.1", "is not dialled")
	wantRefused("localhost", "is not dialled")
}

func TestNeitherTheSurveyNorAGateDialsTheServersOwnHost(t *testing.T) {
	t.Parallel()
	c := newMetal(t, rackRange)
	c.Env.SimulatedKubelets = false
	c.addNode("rack1", time.Hour, new(c.CA.Leaf().TLS()))
	get := startWithHTTP(t, c.Bed).get
	c.rpc = c.Admin()
	expect.Eventually(t, func() error { return expect.Contains(get("/metrics"), `"unreachable"} 1`) })
	c.stage(&pb.StageCARequest{})
	c.promote(&pb.PromoteCARequest{Options: forced()})
	plan := testpki.Must(c.rpc.RetireCA(t.Context(), &pb.RetireCARequest{Options: dryRun()})).GetPlan()
	wantBlockers(t, plan, map[string]string{"rack1": "is not dialled"})
}
