package server

import (
	"log/slog"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestAKeylessServerOpensNoKeyThatItsKeysetNames(t *testing.T) {
	config := serverconfig.Default()
	config.StateDir = t.TempDir()
	config.CACert, config.CAKey = testpki.CA("kubernetes").Files(t)
	open := func() error {
		s := &Server{config: config, log: slog.New(slog.DiscardHandler), env: serverconfig.Environment{Now: time.Now}}
		expect.OK(t, s.openKeyset(t.Context()))
		_, _, err := s.activeIssuer()
		return err
	}
	expect.OK(t, open())
	config.CASource = serverconfig.NoCA
	expect.Error(t, open(), "uses no key")
}
