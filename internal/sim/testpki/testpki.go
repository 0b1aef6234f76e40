// Package testpki makes keys and certificates for tests.
package testpki

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A Pair is a certificate and its key.
type Pair struct {
	Cert *x509.Certificate
	Key  crypto.Signer
}

// An Edit changes a template before it is signed.
type Edit func(*x509.Certificate)

// Must returns value, or panics: a fixture that cannot be made ends the test.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Key returns a new P-256 key.
func Key() crypto.Signer { return Must(pkiutil.GenerateKey()) }

// CA returns a root that is valid from a day ago for ten years.
func CA(name string, edits ...Edit) Pair { return Pair{}.SubCA(name, edits...) }

// SubCA returns a CA signed by p.
func (p Pair) SubCA(name string, edits ...Edit) Pair {
	return p.Sign(Key(), append([]Edit{AsCA(name)}, edits...)...)
}

// AsCA makes a template a CA's.
func AsCA(name string) Edit {
	return func(c *x509.Certificate) {
		c.Subject = pkix.Name{CommonName: name}
		c.NotBefore, c.NotAfter = time.Now().Add(-24*time.Hour), time.Now().AddDate(10, 0, 0)
		c.IsCA, c.MaxPathLen = true, -1
		c.KeyUsage, c.ExtKeyUsage = x509.KeyUsageCertSign|x509.KeyUsageDigitalSignature, nil
	}
}

// PathLimit sets how many CAs may be below a CA. Cluster API's CA has 0.
func PathLimit(n int) Edit {
	return func(c *x509.Certificate) { c.MaxPathLen, c.MaxPathLenZero = n, n == 0 }
}

// AsClient makes a template a Kubernetes user's.
func AsClient(user string, groups ...string) Edit {
	return func(c *x509.Certificate) {
		c.Subject = pkix.Name{CommonName: user, Organization: groups}
		c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	}
}

// Valid sets a template's validity, as offsets from now.
func Valid(from, until time.Duration) Edit {
	return func(c *x509.Certificate) { c.NotBefore, c.NotAfter = time.Now().Add(from), time.Now().Add(until) }
}

// Leaf returns a server certificate, valid for a day and signed by p. The zero Pair self-signs.
func (p Pair) Leaf(edits ...Edit) Pair { return p.Sign(Key(), edits...) }

// Sign is Leaf for a given key.
func (p Pair) Sign(key crypto.Signer, edits ...Edit) Pair {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "leaf"},
		NotBefore: time.Now().Add(-time.Minute), NotAfter: time.Now().Add(24 * time.Hour),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	for _, edit := range edits {
		edit(template)
	}
	if p.Cert == nil {
		p = Pair{Cert: template, Key: key}
	}
	der := Must(x509.CreateCertificate(rand.Reader, template, p.Cert, key.Public(), p.Key))
	return Pair{Cert: Must(x509.ParseCertificate(der)), Key: key}
}

// CertPEM returns the certificate as PEM.
func (p Pair) CertPEM() []byte { return pkiutil.EncodeCertificates(p.Cert) }

// KeyPEM returns the key as PEM.
func (p Pair) KeyPEM() []byte { return Must(pkiutil.EncodePrivateKey(p.Key)) }

// TLS returns the pair for crypto/tls, with any further certificates as its chain.
func (p Pair) TLS(chain ...*x509.Certificate) tls.Certificate {
	out := tls.Certificate{Certificate: [][]byte{p.Cert.Raw}, PrivateKey: p.Key, Leaf: p.Cert}
	for _, cert := range chain {
		out.Certificate = append(out.Certificate, cert.Raw)
	}
	return out
}

// Files writes the pair to a temporary directory.
func (p Pair) Files(t testing.TB) (certFile, keyFile string) {
	t.Helper()
	dir := t.TempDir()
	return Write(t, filepath.Join(dir, "ca.crt"), p.CertPEM()), Write(t, filepath.Join(dir, "ca.key"), p.KeyPEM())
}

// Write writes a file and its directories, and returns its path.
func Write[T string | []byte](t testing.TB, path string, data T) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// CSR returns a request for key, as DER.
func CSR(key crypto.Signer, template x509.CertificateRequest) []byte {
	return Must(x509.CreateCertificateRequest(rand.Reader, &template, key))
}
