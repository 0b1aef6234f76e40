package agent_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestAnAgentThatCannotInstallDoesNotAsk(t *testing.T) {
	inBothModes(t, func(t *testing.T, bed *testbed.Bed, h *host) {
		// Root may write anywhere, so a folder stands in the way of the trial file.
		blocker := h.root + h.config.StateDir + "/.kubelet-ca.check"
		expect.OK(t, os.MkdirAll(blocker+"/full", 0o700))
		expect.Error(t, h.bootstrap(), "not asking for a certificate that could not be installed", "is a directory")
		expect.Equal(t, strings.Contains(bed.Audit(), h.ID), false)
		expect.OK(t, os.RemoveAll(blocker))
		expect.OK(t, h.bootstrap())
	})
}

func TestAFailureThatTheCheckCannotForeseeIsNotRepeatedEachRound(t *testing.T) {
	bed := testbed.New(t).Start()
	h := newHost(t, bed, fileMode)
	expect.OK(t, h.bootstrap())
	// The certificate is due, and a file stands where each new one's folder goes.
	generations := filepath.Join(filepath.Dir(h.cert), ".serving.crt.d")
	own := h.asKubelet(testpki.Valid(-time.Hour, time.Minute))
	expect.OK(t, errors.Join(os.RemoveAll(generations), os.Remove(h.cert), os.Remove(h.key)))
	testpki.Write(t, generations, "")
	testpki.Write(t, h.cert, own.CertPEM())
	testpki.Write(t, h.key, own.KeyPEM())
	// Its clock stands still, so the first pause never ends.
	now := time.Now()
	h.env.Now = func() time.Time { return now }
	k := h.startKubelet(&kubelet{})
	h.run()
	k.awaitRounds(t)
	expect.OK(t, expect.Contains(h.log.String(), "not a directory"))
	expect.Equal(t, strings.Count(bed.Audit(), `"event":"issued","door":"issue"`), 2)
}
