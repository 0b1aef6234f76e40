// Package introduce lets an admin prove who they are to a server that must not be given their token.
//
// The admin files a CertificateSigningRequest for a new key, and the API server writes their name in it.
// Nobody signs it. They then connect with that key, which is of no use to whoever they connect to.
package introduce

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	certsv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	signerName = "kubelet-ca.internal/admin"
	namePrefix = "kubelet-ca-admin-"
	// Lifetime is how long an introduction counts.
	Lifetime = 20 * time.Minute
	// backdate is for clocks that are behind.
	backdate = time.Hour
)

// ErrUnknown means that a certificate stands for nobody.
var ErrUnknown = errors.New("no recent request introduces the certificate's key")

// Self returns a certificate that vouches only for its own key, which is new. It is no CA.
func Self(name string, dnsNames []string, now time.Time, lifetime time.Duration) (*tls.Certificate, error) {
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return nil, err
	}
	return certify(key, name, dnsNames, now, lifetime)
}

func certify(key crypto.Signer, name string, dnsNames []string, now time.Time, lifetime time.Duration) (*tls.Certificate, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, DNSNames: dnsNames, NotBefore: now.Add(-backdate), NotAfter: now.Add(lifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// File introduces a new key as the client's, and returns a certificate that has the request's name.
func File(ctx context.Context, client kubernetes.Interface) (*tls.Certificate, error) {
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, err
	}
	request := &certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: namePrefix},
		Spec: certsv1.CertificateSigningRequestSpec{
			SignerName: signerName, Usages: []certsv1.KeyUsage{certsv1.UsageClientAuth},
			Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
		},
	}
	request, err = client.CertificatesV1().CertificateSigningRequests().Create(ctx, request, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("filing the request that tells the server who you are: %w", err)
	}
	return certify(key, request.Name, nil, time.Now(), Lifetime)
}

// UserOf returns who introduced the key of a certificate that a TLS client has presented.
func UserOf(ctx context.Context, client kubernetes.Interface, presented *x509.Certificate, now time.Time) (authenticationv1.UserInfo, error) {
	name := presented.Subject.CommonName
	if !strings.HasPrefix(name, namePrefix) || len(validation.IsDNS1123Subdomain(name)) > 0 {
		return authenticationv1.UserInfo{}, ErrUnknown
	}
	request, err := client.CertificatesV1().CertificateSigningRequests().Get(ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return authenticationv1.UserInfo{}, err
	}
	if err != nil || !introduces(request, presented.PublicKey) || now.Sub(request.CreationTimestamp.Time).Abs() > Lifetime {
		return authenticationv1.UserInfo{}, ErrUnknown
	}
	spec := &request.Spec
	user := authenticationv1.UserInfo{Username: spec.Username, UID: spec.UID, Groups: spec.Groups, Extra: map[string]authenticationv1.ExtraValue{}}
	for key, values := range spec.Extra {
		user.Extra[key] = authenticationv1.ExtraValue(values)
	}
	return user, nil
}

// introduces is false of another signer's request. An admin who files one for somebody else's key does not mean to lend them their name.
func introduces(request *certsv1.CertificateSigningRequest, key crypto.PublicKey) bool {
	block, _ := pem.Decode(request.Spec.Request)
	if block == nil || request.Spec.SignerName != signerName {
		return false
	}
	csr, err := x509.ParseCertificateRequest(block.Bytes)
	return err == nil && pkiutil.SameKey(csr.PublicKey, key)
}
