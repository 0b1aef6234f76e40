package keyset_test

import (
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

func TestTheServersOwnCertificateLeavesTheOldCAOnceAgentsCanFollow(t *testing.T) {
	for what, tc := range map[string]struct {
		change func(*lineage)
		want   int
	}{
		"a cross certificate":   {func(l *lineage) { l.cross(0, 1) }, 1},
		"no cross certificate":  {func(*lineage) {}, 0},
		"no key for the old CA": {func(l *lineage) { l.CAs[0].Key = keyset.Key{} }, 1},
	} {
		l := newLineage()
		expect.OK(t, l.Promote(l.stage("second"), time.Now()))
		tc.change(l)
		if got := l.open(t).Current().HandshakeCA(time.Now()); got.ID != l.CAs[tc.want].ID {
			t.Errorf("with %s, the server's certificate is from %s", what, got.Cert().Subject)
		}
	}
}

// Otherwise the server, or an add-on, would still need a CA that is about to be retired.
func TestACertificateFromAnotherCAIsOutdated(t *testing.T) {
	l := newLineage()
	expect.OK(t, expect.True(!l.Active().Outdated(l.pairs[0].Leaf().Cert, time.Now()), "its own new certificate to be kept"))
	expect.OK(t, expect.True(l.Active().Outdated(testpki.CA("first").Leaf().Cert, time.Now()), "another CA's to be replaced"))
}
