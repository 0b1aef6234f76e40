package server_test

import (
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"net/netip"
	"testing"
	"time"

	zx509 "github.com/zmap/zcrypto/x509"
	"github.com/zmap/zlint/v3"
	"github.com/zmap/zlint/v3/lint"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func lintRFC5280(t *testing.T, cert *x509.Certificate) {
	t.Helper()
	rules := testpki.Must(lint.GlobalRegistry().Filter(lint.FilterOptions{IncludeSources: lint.SourceList{lint.RFC5280, lint.RFC5480, lint.RFC3279, lint.RFC8813}}))
	passed := 0
	for name, result := range zlint.LintCertificateEx(testpki.Must(zx509.ParseCertificate(cert.Raw)), rules).Results {
		if result.Status >= lint.Warn {
			t.Errorf("%s: %s: %s %s", cert.Subject, name, result.Status, result.Details)
		} else if result.Status == lint.Pass {
			passed++
		}
	}
	if passed < 20 {
		t.Errorf("only %d rules applied", passed)
	}
}

func TestCertificateProfile(t *testing.T) {
	rsaKey := testpki.Must(rsa.GenerateKey(rand.Reader, 2048))
	_, edKey, _ := ed25519.GenerateKey(nil)
	for caName, caKey := range map[string]crypto.Signer{"P-256": testpki.Key(), "RSA": testpki.Must(rsa.GenerateKey(rand.Reader, 2048))} {
		bed := testbed.New(t)
		bed.CA = testpki.Pair{}.Sign(caKey, testpki.AsCA("kubernetes"))
		bed.Config.CACert, bed.Config.CAKey = bed.CA.Files(t)
		node := bed.Start().Launch()
		for keyName, key := range map[string]crypto.Signer{"P-256": testpki.Key(), "RSA": rsaKey, "Ed25519": edKey} {
			t.Run(caName+" signs "+keyName, func(t *testing.T) {
				chain := testpki.Must(bed.Issue(node.Credentials, client.Request{Key: key})).Chain
				leaf := chain[0]
				expect.Equal(t, len(chain), 1)
				expect.Equal(t, leaf.Subject.String(), "CN=system:node:"+node.PrivateDNSName+",O=system:nodes")
				expect.Equal(t, leaf.ExtKeyUsage, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth})
				expect.Equal(t, leaf.KeyUsage&x509.KeyUsageKeyEncipherment != 0, keyName == "RSA")
				expect.Equal(t, leaf.NotAfter.Sub(leaf.NotBefore), 30*24*time.Hour+5*time.Minute)
				lintRFC5280(t, leaf)
			})
		}
		admin := bed.Admin()
		testpki.Must(admin.StageCA(t.Context(), &pb.StageCARequest{}))
		testpki.Must(admin.PromoteCA(t.Context(), &pb.PromoteCARequest{}))
		rotated := bed.MustIssue(node)
		expect.Equal(t, len(rotated.Chain), 2)
		for _, cert := range append(rotated.Chain, rotated.Bundle.Certificates[1]) {
			lintRFC5280(t, cert)
		}
	}
}

func addrs(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

func TestEveryAddressThatAVerifierMayDialIsASAN(t *testing.T) {
	bed := testbed.New(t).Start()
	busy := bed.Launch(func(in *awssim.Instance) {
		in.PublicDNSName = "ec2-203-0-113-7.us-west-2.compute.amazonaws.com"
		in.Interfaces = []awssim.Interface{
			{IPv4: addrs("10.1.0.1", "10.1.0.99"), IPv6: addrs("2001:0db8:0:0::1", "2001:db8::99"), PublicIP: netip.MustParseAddr("203.0.113.7")},
			{IPv4: addrs("10.2.0.1", "10.2.0.99")},
		}
	})
	expect.Equal(t, pkiutil.Names(bed.MustIssue(busy).Chain[0]),
		[]string{busy.PrivateDNSName, busy.ID, busy.PublicDNSName, "10.1.0.1", "2001:db8::1", "203.0.113.7", "10.2.0.1"})

	v6 := bed.Launch(func(in *awssim.Instance) {
		in.PrivateDNSName, in.Interfaces = in.ID+".us-west-2.compute.internal", []awssim.Interface{{IPv6: addrs("2001:db8::6")}}
	})
	cert := testpki.Must(bed.Issue(v6.Credentials, client.Request{NodeName: v6.ID}))
	expect.Equal(t, pkiutil.Names(cert.Chain[0]), []string{v6.ID, v6.PrivateDNSName, "2001:db8::6"})
}

func TestIntermediatesChainGoesOutWithTheLeaf(t *testing.T) {
	bed := testbed.New(t)
	root, middle := bed.CA, bed.CA.SubCA("middle")
	signer := middle.SubCA("signer")
	testpki.Write(t, bed.Config.CACert, pkiutil.EncodeCertificates(testpki.CA("unrelated").Cert, root.Cert, signer.Cert, middle.Cert))
	testpki.Write(t, bed.Config.CAKey, signer.KeyPEM())
	cert := bed.Start().MustIssue(bed.Launch())
	expect.Equal(t, pkiutil.EncodeCertificates(cert.Chain[1:]...), pkiutil.EncodeCertificates(signer.Cert, middle.Cert))
	expect.OK(t, pkiutil.Verify(cert.Chain, []*x509.Certificate{root.Cert}, x509.ExtKeyUsageServerAuth, time.Now()))
}

func TestLeafIsCutToItsCAsExpiry(t *testing.T) {
	bed := testbed.New(t)
	bed.CA = testpki.CA("kubernetes", testpki.Valid(-time.Hour, 10*24*time.Hour))
	bed.Config.CACert, bed.Config.CAKey = bed.CA.Files(t)
	web := startWithHTTP(t, bed)
	expect.Equal(t, bed.MustIssue(bed.Launch()).Chain[0].NotAfter, bed.CA.Cert.NotAfter)
	expect.OK(t, expect.Contains(bed.Log.String(), "level=WARN", "cut short"))
	expect.OK(t, expect.Contains(web.get("/metrics"), "kubelet_ca_certificates_shortened_total 1\n", `kubelet_ca_certificates_issued_total{door="issue"} 1`))
}

func TestBadCAFilesStopTheFirstStart(t *testing.T) {
	bed := testbed.New(t)
	testpki.Write(t, bed.Config.CAKey, testpki.CA("other").KeyPEM())
	_, err := sandbox.StartServer(t.Context(), bed.Config, bed.Env)
	expect.Error(t, err, bed.Config.CAKey, "matches no certificate")

	testpki.Write(t, bed.Config.CAKey, bed.CA.KeyPEM())
	bed.Start().MustIssue(bed.Launch())
}
