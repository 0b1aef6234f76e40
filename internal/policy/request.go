package policy

import (
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// maxSANs is above the addresses that the largest instance can have.
const maxSANs = 2048

// A Request is a CSR with a sound key and signature that asks for nothing beyond the purpose it was parsed for.
type Request struct {
	csr *x509.CertificateRequest
	// node is the name in the subject, or "" if the subject is empty.
	node  string
	names Names
	// kubeletRenews is as in Grant.
	kubeletRenews bool
}

// RenewedByKubelet returns r with the caller's word on who will renew. That moves only the start of the caller's own certificate.
func (r Request) RenewedByKubelet(renews bool) Request {
	r.kubeletRenews = renews
	return r
}

// NodeName is the name that the request asks for, or "".
func (r Request) NodeName() string { return r.node }

// ParseRequest checks a CSR for a serving certificate, given as DER or PEM.
func ParseRequest(data []byte) (Request, error) { return parseRequest(data, serving) }

func parseRequest(data []byte, purpose Purpose) (Request, error) {
	csr, err := parseCSR(data)
	if err != nil {
		return Request{}, refusal.New(refusal.BadCSR, "the CSR is empty, cut short or not PKCS#10").Because(err)
	}
	if err := pkiutil.CheckKeyStrength(csr.PublicKey); err != nil {
		return Request{}, refusal.New(refusal.WeakKey, "the CSR's key is refused: %v", err)
	}
	if err := csr.CheckSignature(); err != nil {
		return Request{}, refusal.New(refusal.BadCSR, "the CSR's signature does not verify: %v", err)
	}
	if err := checkExtensions(csr.Extensions, purpose); err != nil {
		return Request{}, err
	}
	r := Request{csr: csr}
	if r.node, err = nodeOf(csr.Subject); err != nil {
		return Request{}, err
	}
	r.names, err = requestedNames(csr)
	return r, err
}

// ClaimedName returns the node name in a CSR, which may be any text, or "". Nothing has been checked.
func ClaimedName(data []byte) string {
	csr, err := parseCSR(data)
	if err != nil {
		return ""
	}
	return strings.TrimPrefix(csr.Subject.CommonName, NodePrefix)
}

func parseCSR(data []byte) (*x509.CertificateRequest, error) {
	if len(data) > 0 && data[0] != 0x30 {
		if block, _ := pem.Decode(data); block != nil {
			data = block.Bytes
		}
	}
	return x509.ParseCertificateRequest(data)
}

// NewCSR returns the CSR that a kubelet with key would send. node may be empty.
func NewCSR(key crypto.Signer, node string, sans Names) ([]byte, error) {
	template := &x509.CertificateRequest{Subject: names.NodeSubject(node), DNSNames: sans.DNS}
	for _, addr := range sans.IPs {
		template.IPAddresses = append(template.IPAddresses, addr.AsSlice())
	}
	return x509.CreateCertificateRequest(rand.Reader, template, key)
}

// BareRequest returns a request that has only a key, for a certificate whose names the server chooses.
func BareRequest(key crypto.Signer) (Request, error) {
	csr, err := NewCSR(key, "", Names{})
	if err != nil {
		return Request{}, err
	}
	return ParseRequest(csr)
}

func nodeOf(subject pkix.Name) (string, error) {
	node, isNode := strings.CutPrefix(subject.CommonName, NodePrefix)
	if (subject.CommonName != "" && !isNode) || slices.ContainsFunc(subject.Organization, func(o string) bool { return o != NodeGroup }) {
		return "", refusal.New(refusal.RequesterMismatch, "the CSR's subject is %q, not O=%s, CN=%sNAME", subject, NodeGroup, NodePrefix)
	}
	if isNode && !machine.ValidName(node) {
		return "", refusal.New(refusal.NodeNameNotBacked, "the node name %q is not a lower-case DNS name", node).
			Advise("Rename the node. An IP address cannot be its name.")
	}
	return node, nil
}

func requestedNames(csr *x509.CertificateRequest) (Names, error) {
	if len(csr.EmailAddresses) > 0 || len(csr.URIs) > 0 {
		return Names{}, refusal.New(refusal.SANNotBacked, "the CSR asks for e-mail or URI names: %q %q", csr.EmailAddresses, csr.URIs)
	}
	if count := len(csr.DNSNames) + len(csr.IPAddresses); count > maxSANs {
		return Names{}, refusal.New(refusal.BadCSR, "the CSR has %d names, and the limit is %d", count, maxSANs)
	}
	names := Names{IPs: unique(toAddrs(csr.IPAddresses))}
	for _, name := range csr.DNSNames {
		names.DNS = append(names.DNS, strings.ToLower(name))
	}
	names.DNS = unique(names.DNS)
	return names, nil
}

// checkExtensions refuses what the authority would ignore anyway, so that nobody believes it was granted.
func checkExtensions(extensions []pkix.Extension, purpose Purpose) error {
	malformed := refusal.New(refusal.BadCSR, "an extension of the CSR is malformed")
	for _, extension := range extensions {
		switch extension.Id.String() {
		case "2.5.29.19": // basic constraints
			var constraints struct {
				IsCA       bool `asn1:"optional"`
				MaxPathLen int  `asn1:"optional"`
			}
			if _, err := asn1.Unmarshal(extension.Value, &constraints); err != nil {
				return malformed
			}
			if constraints.IsCA {
				return refusal.New(refusal.UsageNotAllowed, "the CSR asks for CA:TRUE")
			}
		case "2.5.29.15": // key usage
			const certSign, crlSign = 5, 6
			var bits asn1.BitString
			if _, err := asn1.Unmarshal(extension.Value, &bits); err != nil {
				return malformed
			}
			if bits.At(certSign)+bits.At(crlSign) > 0 {
				return refusal.New(refusal.UsageNotAllowed, "the CSR asks to sign certificates or CRLs")
			}
		case "2.5.29.37": // extended key usage
			var usages []asn1.ObjectIdentifier
			if _, err := asn1.Unmarshal(extension.Value, &usages); err != nil {
				return malformed
			}
			for _, usage := range usages {
				if oid := usage.String(); oid != purpose.oid {
					name := map[string]string{serving.oid: serving.Usage, client.oid: client.Usage}[oid]
					return refusal.New(refusal.UsageNotAllowed, "the CSR asks for %s", cmp.Or(name, "the extended key usage "+oid))
				}
			}
		}
	}
	return nil
}

func toAddrs(ips []net.IP) []netip.Addr {
	var addrs []netip.Addr
	for _, ip := range ips {
		if addr, ok := netip.AddrFromSlice(ip); ok {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}

func addrStrings(addrs []netip.Addr) []string {
	out := make([]string, len(addrs))
	for i, addr := range addrs {
		out[i] = addr.String()
	}
	return out
}

// unique drops repeats and keeps the order.
func unique[T comparable](items []T) []T {
	seen := make(map[T]bool, len(items))
	return slices.DeleteFunc(items, func(item T) bool {
		repeat := seen[item]
		seen[item] = true
		return repeat
	})
}
