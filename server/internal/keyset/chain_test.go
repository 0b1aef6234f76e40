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

// A promotion that strands a CA's verifiers waits for them to read the bundle.
func TestVerifiersAreStrandedUnlessACrossCertificateWorksForThem(t *testing.T) {
	short, none := testpki.Valid(-time.Hour, time.Hour), func(*x509.Certificate) {}
	for what, tc := range map[string]struct {
		first    testpki.Edit
		link     func(*lineage)
		stranded bool
	}{
		"a cross certificate":  {none, func(l *lineage) { l.cross(0, 1) }, false},
		"no cross certificate": {none, func(*lineage) {}, true},
		"one that has expired": {none, func(l *lineage) { l.cross(0, 1, short) }, true},
		"one that was dropped": {none, func(l *lineage) { l.cross(0, 1); l.CAs[0].CrossDropped = true }, true},
		// Its verifiers have stopped working already.
		"one whose issuer has expired":     {short, func(l *lineage) { l.cross(0, 1) }, false},
		"one past its issuer's path limit": {testpki.PathLimit(0), func(l *lineage) { l.cross(0, 1) }, true},
		"one within that limit":            {testpki.PathLimit(1), func(l *lineage) { l.cross(0, 1) }, false},
	} {
		l := newLineage(tc.first)
		second := l.stage("second")
		tc.link(l)
		if got := l.promotionStrands(second, time.Now().Add(2*time.Hour)); got != tc.stranded {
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
		if got := l.promotionStrands(second, time.Now()); got != tc.stranded {
			t.Errorf("%+v: verifiers are stranded: %t", tc, got)
		}
	}
}

func TestAPathLimitCountsTheCAsBelowIt(t *testing.T) {
	for limit, want := range map[int]bool{1: false, 2: true} {
		root := testpki.CA("root", testpki.PathLimit(limit))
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

func (l *lineage) chainOf(ca int, now time.Time) (links []string) {
	for _, cert := range l.HandshakeChain(l.CAs[ca], now) {
		links = append(links, cert.Subject.CommonName+" by "+cert.Issuer.CommonName)
	}
	return links
}

// overlapping has three CAs, each cross-signed by all before it.
func overlapping(first, secondsCross testpki.Edit) *lineage {
	l := newLineage(first)
	testpki.Must(0, l.Promote(l.stage("second"), time.Now()))
	l.cross(0, 1, secondsCross)
	testpki.Must(0, l.Promote(l.stage("third"), time.Now()))
	l.cross(0, 2, testpki.Valid(-time.Hour, 48*time.Hour))
	l.cross(1, 2)
	return l
}

// OpenSSL takes the first issuer that fits, and stops at the first root.
func TestTheChainIsOneLineUnlessAnotherWayIsBetter(t *testing.T) {
	none, now := func(*x509.Certificate) {}, time.Now()
	expect.Equal(t, overlapping(none, none).chainOf(2, now), []string{"third by second", "second by first", "first by first"})
	expect.Equal(t, overlapping(testpki.PathLimit(1), none).chainOf(2, now), []string{"third by second", "third by first", "second by second", "first by first"})

	brief := overlapping(none, testpki.Valid(-time.Hour, time.Hour))
	expect.Equal(t, brief.chainOf(2, now), []string{"third by second", "second by first", "third by first", "first by first"})
	expect.Equal(t, brief.CrossedUntil(brief.CAs[2], now)[brief.CAs[0].ID].After(now.Add(24*time.Hour)), true)
}

// A verifier may hold a bundle from any spell that a CA has had, and not just from its last.
func TestACAThatCameBackIsStillNeededByThoseWhoKnewItBefore(t *testing.T) {
	l := newLineage()
	first, second := l.CAs[0], l.stage("second")
	l.cross(0, 1)
	firstKey := first.Key
	strands := func(ca *keyset.CA) bool {
		next := l.Clone()
		expect.OK(t, next.Forget(next.Get(ca.ID)))
		return len(l.StrandedVerifiers(next, time.Now())) > 0
	}
	comeAndGo := func(ca *keyset.CA) {
		expect.OK(t, l.Retire(ca, false, time.Now()))
		testpki.Must(l.Stage(ca.Chain, keyset.Key{}, time.Now()))
		expect.OK(t, l.Retire(ca, false, time.Now()))
	}
	expect.OK(t, l.Promote(second, time.Now()))
	comeAndGo(first)
	expect.Equal(t, strands(first), true)

	testpki.Must(l.Stage(first.Chain, firstKey, time.Now()))
	l.cross(1, 0)
	expect.OK(t, l.Promote(first, time.Now()))
	comeAndGo(second)
	expect.Equal(t, strands(second), true)
}
