package agent_test

import (
	"slices"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestTheIssuersInTheKubeletsCAFileDoNotVouchForAServer(t *testing.T) {
	const kubeletsFile = "/etc/kubernetes/pki/ca.crt"
	root := testpki.CA("company root")
	ours, theirs := root.SubCA("kubernetes"), root.SubCA("printers")
	hostOf := func(serverCA testpki.Pair, file ...[]byte) *host {
		bed := testbed.New(t)
		bed.UseCA(serverCA)
		h := newHost(t, bed.Start(), storeMode)
		h.write(kubeletsFile, string(slices.Concat(file...)))
		return h
	}
	expect.OK(t, hostOf(ours, ours.CertPEM(), root.CertPEM()).bootstrap())
	// Here the root is the cluster's own CA.
	expect.OK(t, hostOf(root, root.CertPEM(), ours.CertPEM()).bootstrap())

	h := hostOf(theirs, ours.CertPEM(), root.CertPEM())
	h.config.Timeout = 5 * time.Second
	expect.Error(t, h.bootstrap(), "it is not this cluster's kubelet-ca server")

	// A file that the operator names is trusted whole.
	h.config.CAFile, h.config.Timeout = kubeletsFile, time.Minute
	expect.OK(t, h.bootstrap())
}
