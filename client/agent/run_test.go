package agent_test

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestFileModeRenewsAndRestartsOnlyAStaleKubelet(t *testing.T) {
	for name, tc := range map[string]struct {
		reloads, stuck bool
		restarts       int
	}{"stale": {restarts: 1}, "reloading": {reloads: true}, "stuck": {stuck: true, restarts: 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bed := testbed.New(t)
			bed.Config.Lifetime = 12 * time.Second
			h := newHost(t, bed.Start(), fileMode)
			expect.OK(t, h.bootstrap())
			bed.Config.Lifetime = time.Hour
			bed.Start()
			first, k := testpki.Must(h.load()), h.startKubelet(&kubelet{reloads: tc.reloads, stuck: tc.stuck})
			// Two agents, as when a unit and a DaemonSet overlap.
			h.run()
			h.run()
			if tc.stuck {
				expect.Eventually(t, func() error { return expect.Contains(h.log.String(), "not restarted again") })
			} else {
				h.awaitServed(k, first)
			}
			k.awaitRounds(t)
			expect.Equal(t, []int{h.restarts(), strings.Count(h.log.String(), "installed a certificate")}, []int{tc.restarts, 2})
			// It was issued no sooner than three fifths of the way.
			issued := testpki.Must(h.load()).Leaf.NotBefore.Add(5 * time.Minute)
			expect.Equal(t, issued.Sub(first.Leaf.NotBefore) >= 7*time.Second, true)
		})
	}
}

func TestStoreModeStepsInOnlyWhenItMust(t *testing.T) {
	const day = 24 * time.Hour
	for name, tc := range map[string]struct {
		edit    testpki.Edit
		stepsIn bool
	}{
		"the kubelet's, with just its node IP": {func(*x509.Certificate) {}, false},
		"still the kubelet's to renew":         {testpki.Valid(-90*day, 10*day), false},
		"close to expiry":                      {testpki.Valid(-20*time.Hour, time.Hour), true},
		"expired":                              {testpki.Valid(-2*time.Hour, -time.Hour), true},
		"with an old public address":           {func(c *x509.Certificate) { c.IPAddresses = append(c.IPAddresses, net.IP{203, 0, 113, 9}) }, true},
		"missing":                              {nil, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bed := testbed.New(t).Start()
			h := newHost(t, bed, storeMode)
			bed.AWS.Update(h.ID, func(in *awssim.Instance) { in.Interfaces[0].PublicIP = netip.MustParseAddr("203.0.113.1") })
			var old tls.Certificate
			if tc.edit != nil {
				old = h.asKubelet(tc.edit).TLS()
			}
			k := h.startKubelet(&kubelet{})
			if h.run(); tc.stepsIn {
				h.awaitServed(k, old)
			}
			k.awaitRounds(t)
			expect.Equal(t, []bool{h.restarts() == 1, h.restarts() == 0, testpki.Must(h.load()).Leaf.Equal(old.Leaf)}, []bool{tc.stepsIn, !tc.stepsIn, !tc.stepsIn})
		})
	}
}

func TestARestartCommandThatFailsIsTriedAgainLater(t *testing.T) {
	bed := testbed.New(t).Start()
	h := newHost(t, bed, storeMode)
	var later atomic.Int64
	h.env.Now = func() time.Time { return time.Now().Add(time.Duration(later.Load())) }
	h.config.RestartCommand = "test -e " + h.root + "/mended && " + h.config.RestartCommand
	k := h.startKubelet(&kubelet{})
	h.run()
	expect.Eventually(t, func() error { return expect.Contains(h.log.String(), "the restart command failed") })
	h.write("/mended", "")
	k.awaitRounds(t)
	expect.Equal(t, h.restarts() == 0 && !strings.Contains(h.log.String(), `msg="all is well`), true)
	later.Store(int64(6 * time.Minute))
	h.awaitServed(k, tls.Certificate{})
}

func TestWhatNoCertificateCanCureCostsNoRestart(t *testing.T) {
	bed := testbed.New(t).Start()
	h := newHost(t, bed, fileMode)
	h.config.NodeIPs = []netip.Addr{netip.MustParseAddr("10.9.9.9")}
	expect.OK(t, h.bootstrap())
	first, k := testpki.Must(h.load()), h.startKubelet(&kubelet{})
	// Nor does an interface that the CNI attaches.
	bed.AWS.Update(h.ID, func(in *awssim.Instance) {
		in.Interfaces = append(in.Interfaces, awssim.Interface{IPv4: []netip.Addr{netip.MustParseAddr("10.8.8.8")}})
	})
	h.run()
	expect.Eventually(t, func() error { return expect.Contains(h.log.String(), "would be no better: it does not cover 10.9.9.9") })
	k.awaitRounds(t)
	expect.Equal(t, h.restarts() == 0 && testpki.Must(h.load()).Leaf.Equal(first.Leaf), true)
}

func TestItFollowsTheBundleAndNeverGoesBack(t *testing.T) {
	bed := testbed.New(t).Start()
	h := newHost(t, bed, storeMode)
	expect.OK(t, h.bootstrap())
	first, k, admin := testpki.Must(h.load()), h.startKubelet(&kubelet{}), bed.Admin()
	stop := h.run()
	stored := func(want int) {
		expect.Eventually(t, func() error {
			return expect.True(len(testpki.Must(pkiutil.ReadCertificates(h.root+h.config.StateDir+"/ca.crt"))) == want, "the bundle on disk")
		})
	}
	testpki.Must(admin.StageCA(t.Context(), &pb.StageCARequest{}))
	stored(2)
	testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{}))
	testpki.Must(admin.RetireCA(t.Context(), &pb.RetireCARequest{Options: &pb.ChangeOptions{Force: true}}))
	stored(1)
	h.awaitServed(k, first)
	stop()

	// A thief of the retired CA's key, which the node's CA file still names.
	thief := testbed.New(t)
	thief.Config.CACert, thief.Config.CAKey, thief.ServerAWS = bed.Config.CACert, bed.Config.CAKey, bed.ServerAWS
	h.config.Servers = []string{thief.Start().Server.Address}
	expect.OK(t, os.Remove(h.cert))
	expect.Error(t, h.bootstrap(), "not this cluster's kubelet-ca server")
	// A new anchor is the operator's word.
	h.config.CAPins = []string{pkiutil.PinOf(bed.CA.Cert).String()}
	expect.OK(t, h.bootstrap())
}

func TestReissue(t *testing.T) {
	bed := testbed.New(t).Start()
	admin := bed.Admin()
	good, bad := newHost(t, bed, storeMode), newHost(t, bed, storeMode)
	kubelets := map[*host]*kubelet{good: {}, bad: {stuck: true}}
	for h, k := range kubelets {
		expect.OK(t, h.bootstrap())
		h.startKubelet(k)
		h.run()
	}
	order := func(request *pb.ReissueNodesRequest) (*pb.ReissueNodesResponse, error) {
		return admin.ReissueNodes(t.Context(), request)
	}
	status := func() *pb.ReissueStatus {
		return testpki.Must(admin.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetReissue()
	}
	expect.Eventually(t, func() error {
		counts := testpki.Must(order(&pb.ReissueNodesRequest{All: true, Options: &pb.ChangeOptions{DryRun: true}}))
		return expect.True(counts.GetAgents() == 2 && counts.GetRestarts() == 2, "both agents")
	})
	_, err := order(&pb.ReissueNodesRequest{All: true})
	expect.Error(t, err, "cluster restarts")

	// Its turn is far off.
	testpki.Must(order(&pb.ReissueNodesRequest{All: true, RestartKubelets: true, Within: durationpb.New(1e6 * time.Hour)}))
	kubelets[good].awaitRounds(t)
	expect.Equal(t, good.restarts(), 0)

	justOne := &pb.ReissueNodesRequest{Nodes: []string{good.PrivateDNSName}, RestartKubelets: true}
	_, err = order(justOne)
	expect.Error(t, err, "because of cluster order")
	testpki.Must(order(&pb.ReissueNodesRequest{Cancel: true}))
	testpki.Must(order(justOne))
	expect.Eventually(t, func() error { return expect.True(status().GetDone() == 1, "one done: "+good.log.String()) })
	kubelets[good].awaitRounds(t)
	expect.Equal(t, []int{good.restarts(), bad.restarts()}, []int{1, 0})

	// A kubelet that does not come back halts the order, so a node whose turn comes later is spared.
	late := newHost(t, bed, storeMode)
	expect.OK(t, late.bootstrap())
	testpki.Must(order(&pb.ReissueNodesRequest{Nodes: []string{bad.PrivateDNSName, late.PrivateDNSName}, RestartKubelets: true}))
	expect.Eventually(t, func() error { return expect.Contains(status().GetHalted(), bad.PrivateDNSName) })
	k := late.startKubelet(&kubelet{})
	late.run()
	k.awaitRounds(t)
	expect.Equal(t, []int{bad.restarts(), late.restarts()}, []int{1, 0})
	expect.OK(t, expect.Contains(bed.Audit(), `"action":"halt-reissue"`))
}

func TestItNotifiesSystemd(t *testing.T) {
	bed := testbed.New(t).Start()
	path := bed.Config.StateDir + "/notify"
	systemd := testpki.Must(new(net.ListenConfig).ListenPacket(t.Context(), "unixgram", path))
	defer func() { _ = systemd.Close() }()
	t.Setenv("NOTIFY_SOCKET", path)
	newHost(t, bed, storeMode).run()
	for _, want := range []string{"READY=1", "STATUS=all is well"} {
		message := make([]byte, 256)
		n, _, err := systemd.ReadFrom(message)
		expect.OK(t, err)
		expect.Equal(t, string(message[:n]), want)
	}
}
