package keyset_test

import (
	"crypto/x509"
	"slices"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

func pathLimit(n int) testpki.Edit {
	return func(c *x509.Certificate) { c.MaxPathLen, c.MaxPathLenZero = n, n == 0 }
}

// A promotion that strands a CA's verifiers waits for them to read the bundle.
func TestVerifiersAreStrandedUnlessACrossCertificateWorksForThem(t *testing.T) {
	short, none := testpki.Valid(-time.Hour, time.Hour), func(*x509.Certificate) {}
	for what, tc := range map[string]struct {
		first    testpki.Edit
		link     func(*lineage)
		stranded bool
	}{
		"a cross certificate":              {none, func(l *lineage) { l.cross(0, 1) }, false},
		"no cross certificate":             {none, func(*lineage) {}, true},
		"one that has expired":             {none, func(l *lineage) { l.cross(0, 1, short) }, true},
		"one that was dropped":             {none, func(l *lineage) { l.cross(0, 1); l.CAs[0].CrossDropped = true }, true},
		"one whose issuer has expired":     {short, func(l *lineage) { l.cross(0, 1) }, true},
		"one past its issuer's path limit": {pathLimit(0), func(l *lineage) { l.cross(0, 1) }, true},
		"one within that limit":            {pathLimit(1), func(l *lineage) { l.cross(0, 1) }, false},
	} {
		l := newLineage(tc.first)
		second := l.stage("second")
		tc.link(l)
		if got := len(l.Stranded(second, time.Now().Add(2*time.Hour))) > 0; got != tc.stranded {
			t.Errorf("with %s, verifiers are stranded: %t, want %t", what, got, tc.stranded)
		}
	}
}

func TestOnlyTheSameNameAndKeyNeedNoCrossCertificate(t *testing.T) {
	for _, tc := range []struct {
		name              string
		sameKey, stranded bool
	}{{"first", true, false}, {"first", false, true}, {"renamed", true, true}} {
		l, key := newLineage(), testpki.Key()
		if tc.sameKey {
			key = l.pairs[0].Key
		}
		second := l.stagePair(testpki.Pair{}.Sign(key, testpki.AsCA(tc.name)))
		if got := len(l.Stranded(second, time.Now())) > 0; got != tc.stranded {
			t.Errorf("%+v: verifiers are stranded: %t", tc, got)
		}
	}
}

func TestAPathLimitCountsTheCAsBelowIt(t *testing.T) {
	for limit, want := range map[int]bool{1: false, 2: true} {
		root := testpki.CA("root", pathLimit(limit))
		if got := keyset.AllowsDepth([]*x509.Certificate{root.SubCA("signer").Cert, root.Cert}, 1); got != want {
			t.Errorf("an intermediate under a limit of %d may cross-sign: %t, want %t", limit, got, want)
		}
	}
}

func TestADroppedCrossCertificateStaysOnlyInTheHandshake(t *testing.T) {
	l, now := newLineage(), time.Now()
	second := l.stage("second")
	l.cross(0, 1)
	isCross := second.Cross[0].Certificate[0].Equal
	expect.OK(t, l.Promote(second, now))
	expect.OK(t, l.Retire(l.CAs[0], true, now))
	expect.OK(t, expect.True(len(l.LeafChain(second, now)) == 0, "nothing after a kubelet's leaf"))
	expect.OK(t, expect.True(slices.ContainsFunc(l.HandshakeChain(second, now), isCross), "the cross certificate in the handshake"))
}

func TestAnExpiredCrossCertificateIsNotSent(t *testing.T) {
	l, now := newLineage(), time.Now()
	second := l.stage("second")
	l.cross(0, 1, testpki.Valid(-time.Hour, time.Hour))
	expect.OK(t, l.Promote(second, now))
	s := l.open(t).Current()
	expect.Equal(t, []int{len(s.ActiveChain(now)), len(s.ActiveChain(now.Add(2 * time.Hour)))}, []int{1, 0})
}
