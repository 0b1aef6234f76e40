package agent_test

import (
	"crypto/x509"
	"os"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/client/agent"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func (h *host) round() error { return testpki.Must(agent.New(h.config, h.env)).Round(h.t.Context()) }

func (h *host) leaf() *x509.Certificate { return testpki.Must(h.load()).Leaf }

// rotate stages and promotes a new CA, and returns the ID of the one that signed before.
func rotate(t *testing.T, admin pb.AdminServiceClient) (old string) {
	for _, ca := range testpki.Must(admin.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetCas() {
		if ca.GetState() == pb.CAState_CA_STATE_ACTIVE {
			old = ca.GetId()
		}
	}
	testpki.Must(admin.StageCA(t.Context(), &pb.StageCARequest{}))
	testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{}))
	return old
}

// retire is forced, since these servers have no Kubernetes API to find kubelets in.
func retire(t *testing.T, admin pb.AdminServiceClient) {
	testpki.Must(admin.RetireCA(t.Context(), &pb.RetireCARequest{Options: &pb.ChangeOptions{Force: true}}))
}

func TestACertificateFromACAThatWasRolledBackAndRetiredIsReplaced(t *testing.T) {
	for _, mode := range []string{storeMode, fileMode} {
		bed := testbed.New(t).Start()
		h, admin := newHost(t, bed, mode), bed.Admin()
		first := rotate(t, admin)
		expect.OK(t, h.bootstrap())
		testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{CaId: first}))
		expect.OK(t, h.round())
		expect.Equal(t, pkiutil.IssuedBy(h.leaf(), bed.CA.Cert), false)

		retire(t, admin)
		expect.OK(t, h.round())
		expect.Equal(t, pkiutil.IssuedBy(h.leaf(), bed.CA.Cert), true)
	}
}

// The kubelet renews through the CSR API, and can do so before the agent has heard of the new CA.
func TestACertificateFromACAThatTheAgentHasNotHeardOfIsKept(t *testing.T) {
	bed := testbed.New(t).Start()
	h := newHost(t, bed, storeMode)
	expect.OK(t, h.bootstrap())
	stale := testpki.Must(os.ReadFile(h.root + stateFile))
	rotate(t, bed.Admin())
	expect.OK(t, os.Remove(h.cert))
	expect.OK(t, h.bootstrap())
	renewed := h.leaf()
	h.write(stateFile, string(stale))
	expect.OK(t, h.bootstrap())
	expect.Equal(t, h.leaf().Equal(renewed), true)
}

const stateFile = "/var/lib/kubelet-ca-agent/agent.json"

// leak returns a thief's server. It has the key of bed's first CA, and answers for the same instances.
func leak(t *testing.T, bed *testbed.Bed) *testbed.Bed {
	thief := testbed.New(t)
	thief.UseCA(bed.CA)
	thief.ServerAWS = bed.ServerAWS
	return thief
}

func TestAServerThatStillSignsWithARetiredCACostsNoRestart(t *testing.T) {
	bed := testbed.New(t).Start()
	h, admin := newHost(t, bed, fileMode), bed.Admin()
	first := rotate(t, admin)
	expect.OK(t, h.bootstrap())
	cutOff := leak(t, bed)
	testpki.Write(t, cutOff.Config.StateDir+"/keyset.json", testpki.Must(admin.BackupKeyset(t.Context(), &pb.BackupKeysetRequest{})).GetKeyset())
	testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{CaId: first}))
	retire(t, admin)
	testpki.Must(admin.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{h.ID}}))
	expect.Error(t, h.round(), "NODE_DENIED") // it has the new bundle, and its old certificate

	old := h.leaf()
	h.config.Servers = []string{cutOff.Start().Server.Address}
	expect.Error(t, h.round(), "still signs with a retired CA")
	expect.Equal(t, h.leaf().Equal(old), true)
}

func TestAFooledAgentRecoversAsTheRunbookSays(t *testing.T) {
	bed := testbed.New(t).Start()
	h, admin, thief := newHost(t, bed, storeMode), bed.Admin(), leak(t, bed).Start()
	rotate(t, admin)
	retire(t, admin)
	rotate(t, thief.Admin())
	retire(t, thief.Admin())
	h.config.Servers = []string{thief.Server.Address}
	expect.OK(t, h.bootstrap())
	forged := h.leaf()
	h.config.Servers = []string{bed.Server.Address}
	expect.Error(t, h.round(), "not this cluster's kubelet-ca server")

	bundle := testpki.Must(admin.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetTrustBundle().GetCertificates()
	current := testpki.Must(x509.ParseCertificate(bundle[0]))
	h.config.CAPins = []string{pkiutil.PinOf(current).String()}
	expect.OK(t, os.Remove(h.root+stateFile))
	h.config.Servers = []string{thief.Server.Address}
	expect.Error(t, h.round(), "not this cluster's kubelet-ca server")
	h.config.Servers = []string{bed.Server.Address}
	expect.OK(t, h.round())
	expect.Equal(t, !h.leaf().Equal(forged) && pkiutil.IssuedBy(h.leaf(), current), true)
}

func TestABundleDatedInTheFutureDoesNotShutOutTheTrueOne(t *testing.T) {
	bed := testbed.New(t).Start()
	h, thief := newHost(t, bed, storeMode), leak(t, bed).Start()
	expect.OK(t, h.bootstrap())
	thief.Advance(time.Hour)
	testpki.Must(thief.Admin().StageCA(t.Context(), &pb.StageCARequest{}))
	thief.Advance(-time.Hour)
	for _, server := range []*testbed.Bed{thief, bed} {
		h.config.Servers = []string{server.Server.Address}
		expect.OK(t, h.round())
		expect.Equal(t, len(testpki.Must(pkiutil.ReadCertificates(h.root+"/var/lib/kubelet-ca-agent/ca.crt"))) == 1, server == bed)
	}
}
