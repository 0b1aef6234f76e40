package server_test

import (
	"crypto/x509"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/proof"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func checkInWith(t *testing.T, bed *testbed.Bed, pair testpki.Pair, age time.Duration) error {
	report := testpki.Must(proto.Marshal(&pb.AgentReport{SignedAt: timestamppb.New(time.Now().Add(-age))}))
	keyProof := testpki.Must(proof.SignKey([]*x509.Certificate{pair.Cert}, pair.Key, proof.ForCheckIn, sandbox.Cluster, report))
	_, err := pb.NewNodeServiceClient(dial(t, bed)).CheckIn(t.Context(), &pb.CheckInRequest{Report: report, KeyProof: keyProof})
	return err
}

// A report can halt a reissue, so only a node that holds a live certificate may make one.
func TestCheckIn(t *testing.T) {
	bed := testbed.New(t).Start()
	node, admin := bed.Launch(), bed.Admin()
	issue := func() testpki.Pair {
		cert := bed.MustIssue(node)
		return testpki.Pair{Cert: cert.Chain[0], Key: cert.Key}
	}
	checkIn := func(pair testpki.Pair, age time.Duration) error { return checkInWith(t, bed, pair, age) }
	own := issue()
	asNode := func(c *x509.Certificate) { c.Subject = own.Cert.Subject }
	expect.OK(t, checkIn(own, 0))
	wantRefusal(t, checkIn(own, 6*time.Minute), refusal.ClockSkew)
	for _, forged := range []testpki.Pair{
		{Cert: own.Cert, Key: testpki.Key()},
		testpki.CA("kubernetes").Leaf(asNode),
		bed.CA.Leaf(asNode, testpki.Valid(-2*time.Hour, -time.Hour)),
		bed.CA.Leaf(),
	} {
		wantRefusal(t, checkIn(forged, 0), refusal.BadRequest, "key proof")
	}

	testpki.Must(admin.StageCA(t.Context(), &pb.StageCARequest{}))
	testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{}))
	testpki.Must(admin.RetireCA(t.Context(), &pb.RetireCARequest{Options: &pb.ChangeOptions{Force: true}}))
	wantRefusal(t, checkIn(own, 0), refusal.BadRequest, "live serving certificate")
	own = issue()
	testpki.Must(admin.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{node.ID}}))
	wantRefusal(t, checkIn(own, 0), refusal.NodeDenied)
}
