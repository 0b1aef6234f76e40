package authority

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// compare checks the finished certificate against its grant, field by field.
func (i Issuer) compare(cert *x509.Certificate, grant policy.Grant, now time.Time) error {
	commonName, organization := grant.Subject()
	names := policy.NamesOf(cert)
	notBefore, notAfter := grant.Validity(now, i.NotAfter)
	usage := x509.KeyUsageDigitalSignature
	if isRSA(grant) {
		usage |= x509.KeyUsageKeyEncipherment
	}
	switch {
	case !pkiutil.SameKey(cert.PublicKey, grant.CSR().PublicKey):
		return errors.New("its key")
	case cert.Subject.CommonName != commonName || !slices.Equal(cert.Subject.Organization, organization) || len(cert.Subject.Names) != 1+len(organization):
		return fmt.Errorf("its subject, %q", cert.Subject)
	case !slices.Equal(names.DNS, grant.Names().DNS) || !slices.Equal(names.IPs, grant.Names().IPs) || len(cert.URIs)+len(cert.EmailAddresses) > 0:
		return errors.New("its names")
	case !cert.NotBefore.Equal(notBefore) || !cert.NotAfter.Equal(notAfter):
		return errors.New("its dates")
	case cert.IsCA || !cert.BasicConstraintsValid:
		return errors.New("its basic constraints")
	case cert.KeyUsage != usage || !slices.Equal(cert.ExtKeyUsage, []x509.ExtKeyUsage{grant.Purpose().ExtKeyUsage}) || len(cert.UnknownExtKeyUsage) > 0:
		return errors.New("its usages")
	}
	for _, extension := range cert.Extensions {
		switch extension.Id.String() {
		// Subject key ID, key usage, SANs, basic constraints, authority key ID, extended key usage.
		case "2.5.29.14", "2.5.29.15", "2.5.29.17", "2.5.29.19", "2.5.29.35", "2.5.29.37":
		default:
			return fmt.Errorf("its extension %s", extension.Id)
		}
	}
	// This also finds a name that the CA's own name constraints forbid.
	return pkiutil.Verify([]*x509.Certificate{cert}, []*x509.Certificate{i.Cert}, grant.Purpose().ExtKeyUsage, now)
}
