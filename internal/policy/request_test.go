package policy_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"net/url"
	"slices"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestARequestAsksForNothingButAServerCertificate(t *testing.T) {
	type template = x509.CertificateRequest
	const basicConstraints, keyUsage, extKeyUsage = 19, 15, 37
	extension := func(id int, value any) template {
		return template{ExtraExtensions: []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, id}, Value: testpki.Must(asn1.Marshal(value))}}}
	}
	for what, tc := range map[string]struct {
		asks template
		want refusal.Reason
	}{
		"CA:FALSE":                     {extension(basicConstraints, struct{}{}), ""},
		"digital signature":            {extension(keyUsage, asn1.BitString{Bytes: []byte{0x80}, BitLength: 1}), ""},
		"server auth":                  {extension(extKeyUsage, []asn1.ObjectIdentifier{{1, 3, 6, 1, 5, 5, 7, 3, 1}}), ""},
		"CRL signing":                  {extension(keyUsage, asn1.BitString{Bytes: []byte{0x02}, BitLength: 7}), refusal.UsageNotAllowed},
		"any usage":                    {extension(extKeyUsage, []asn1.ObjectIdentifier{{2, 5, 29, 37, 0}}), refusal.UsageNotAllowed},
		"malformed basic constraints":  {extension(basicConstraints, 1), refusal.BadCSR},
		"malformed key usage":          {extension(keyUsage, 1), refusal.BadCSR},
		"malformed extended key usage": {extension(extKeyUsage, 1), refusal.BadCSR},
		"a user's common name":         {template{Subject: pkix.Name{CommonName: "admin"}}, refusal.RequesterMismatch},
		"a wildcard for a node's name": {template{Subject: pkix.Name{CommonName: policy.NodePrefix + "*"}}, refusal.NodeNameNotBacked},
		"an e-mail address":            {template{EmailAddresses: []string{"a@example.com"}}, refusal.SANNotBacked},
		"a URI":                        {template{URIs: []*url.URL{{Scheme: "spiffe", Host: "example"}}}, refusal.SANNotBacked},
		"too many names":               {template{DNSNames: slices.Repeat([]string{"a"}, 2049)}, refusal.BadCSR},
	} {
		_, err := policy.ParseRequest(testpki.CSR(testpki.Key(), tc.asks))
		wantReason(t, what, err, tc.want)
	}
}

func TestARequestMayBePEM(t *testing.T) {
	request, err := policy.ParseRequest(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csrFor(name)}))
	expect.OK(t, err)
	expect.Equal(t, request.NodeName(), name)
}

// Otherwise one request could be read as two, by parsers that differ.
func TestPEMInsideADERRequestIsNotRead(t *testing.T) {
	inner := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csrFor("inner")})
	outer := testpki.CSR(testpki.Key(), x509.CertificateRequest{
		Subject:         pkix.Name{CommonName: policy.NodePrefix + "outer"},
		ExtraExtensions: []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 999}, Value: append([]byte("\n"), inner...)}},
	})
	expect.Equal(t, testpki.Must(policy.ParseRequest(outer)).NodeName(), "outer")
}
