package nodeconn

import (
	"crypto/x509"
	"errors"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

func TestWhichServersAreTrusted(t *testing.T) {
	ca, other := testpki.CA("ca"), testpki.CA("other")
	named := func(name string) testpki.Edit { return func(c *x509.Certificate) { c.DNSNames = []string{name} } }
	leaf, kubelet := ca.Leaf(named(policy.ServerName)).Cert, ca.Leaf(named("node-a")).Cert
	impostor := other.Leaf(named(policy.ServerName)).Cert
	pin := func(c *x509.Certificate) Options { return Options{Pins: []pkiutil.Pin{pkiutil.PinOf(c)}} }
	for what, tc := range map[string]struct {
		trust   Options
		chain   []*x509.Certificate
		trusted bool
	}{
		"by a root":                            {Options{Roots: []*x509.Certificate{ca.Cert}}, []*x509.Certificate{leaf}, true},
		"by a pin":                             {pin(ca.Cert), []*x509.Certificate{leaf, ca.Cert}, true},
		"a pinned CA that is not sent":         {pin(ca.Cert), []*x509.Certificate{leaf}, false},
		"a pin of the leaf":                    {pin(leaf), []*x509.Certificate{leaf, ca.Cert}, false},
		"an impostor that sends the pinned CA": {pin(ca.Cert), []*x509.Certificate{impostor, other.Cert, ca.Cert}, false},
		"a kubelet of the same CA":             {pin(ca.Cert), []*x509.Certificate{kubelet, ca.Cert}, false},
	} {
		tc.trust.Now, tc.trust.Servers = time.Now, []string{"127.0.0.1:1"}
		err := testpki.Must(New(tc.trust)).verify(tc.chain)
		if (err == nil) != tc.trusted || (err != nil && !errors.Is(err, errUntrusted)) {
			t.Errorf("%s: got the error %v, want trusted: %t", what, err, tc.trusted)
		}
	}
}

func TestAWrongClockIsNotTakenForAWrongServer(t *testing.T) {
	ca := testpki.CA("ca")
	dialer := testpki.Must(New(Options{Servers: []string{"127.0.0.1:1"}, Roots: []*x509.Certificate{ca.Cert}, Now: func() time.Time { return time.Unix(0, 0) }}))
	err := dialer.verify([]*x509.Certificate{ca.Leaf().Cert})
	expect.Error(t, err, "this node's clock says 1970")
	if errors.Is(err, errUntrusted) {
		t.Errorf("%v would end the retries, although the clock may yet be set", err)
	}
}
