package demo

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// builtInFleet has a plain instance, a dual-stack public one, and one that EC2 shows late.
func builtInFleet(cloud *awssim.Cloud) []awssim.Instance {
	instance := func(id, ip string) awssim.Instance {
		addr := netip.MustParseAddr(ip)
		return awssim.Instance{ID: id, PrivateDNSName: cloud.PrivateDNSName(addr), Interfaces: []awssim.Interface{{IPv4: []netip.Addr{addr}}}}
	}
	fleet := []awssim.Instance{instance("i-0a1b2c3d4e5f60001", "10.0.1.11"), instance("i-0a1b2c3d4e5f60002", "10.0.2.12"), instance("i-0a1b2c3d4e5f60003", "10.0.3.13")}
	fleet[1].Interfaces[0].IPv6 = []netip.Addr{netip.MustParseAddr("2001:db8::12")}
	fleet[1].Interfaces[0].PublicIP = netip.MustParseAddr("203.0.113.12")
	fleet[2].VisibleAt = time.Now().Add(time.Second)
	return fleet
}

func selfSign(template *x509.Certificate) (*x509.Certificate, crypto.Signer, error) {
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return nil, nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(10, 0, 0)
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return cert, key, err
}

func writeClusterCA(dir string) (certFile, keyFile string, err error) {
	cert, key, err := selfSign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "kubernetes"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	if err != nil {
		return "", "", err
	}
	keyPEM, err := pkiutil.EncodePrivateKey(key)
	certFile, keyFile = filepath.Join(dir, "cluster-ca.crt"), filepath.Join(dir, "cluster-ca.key")
	return certFile, keyFile, errors.Join(err, pkiutil.WriteFile(certFile, pkiutil.EncodeCertificates(cert), 0o600), pkiutil.WriteFile(keyFile, keyPEM, 0o600))
}

// kubeletsOwn is the kind of certificate that a kubelet makes for itself: for its host name, and signed by no CA.
func kubeletsOwn(instance *awssim.Instance) (tls.Certificate, error) {
	cert, key, err := selfSign(&x509.Certificate{Subject: pkix.Name{CommonName: instance.PrivateDNSName}, DNSNames: []string{instance.PrivateDNSName}})
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.Certificate{Certificate: [][]byte{cert.Raw}, PrivateKey: key}, nil
}

// handshake serves cert on loopback, and connects as a verifier that believes it dialled host.
func handshake(ctx context.Context, cert tls.Certificate, roots []*x509.Certificate, host string) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	address, err := kubesim.Serve(ctx, func() (tls.Certificate, error) { return cert, nil })
	if err != nil {
		return err
	}
	dialer := tls.Dialer{Config: &tls.Config{RootCAs: pkiutil.NewPool(roots...), ServerName: host, MinVersion: tls.VersionTLS12}}
	conn, err := dialer.DialContext(ctx, "tcp", address.String())
	if err == nil {
		_ = conn.Close()
	}
	return err
}
