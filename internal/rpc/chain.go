// Package rpc is how the programs speak gRPC to each other: how certificates and refusals travel in
// messages, and, in the folders below, how an agent and an admin each find and verify a server.
package rpc

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// TrustBundle returns a bundle as messages carry it.
func TrustBundle(cas []*x509.Certificate, changedAt time.Time) *pb.TrustBundle {
	return &pb.TrustBundle{Certificates: EncodeChain(cas), ChangedAt: timestamppb.New(changedAt)}
}

// EncodeChain returns certificates as messages carry them.
func EncodeChain(certs []*x509.Certificate) [][]byte {
	ders := make([][]byte, len(certs))
	for i, cert := range certs {
		ders[i] = cert.Raw
	}
	return ders
}

// ParseChain reverses EncodeChain. It returns at least one certificate.
func ParseChain(ders [][]byte) ([]*x509.Certificate, error) {
	if len(ders) == 0 {
		return nil, errors.New("there is no certificate")
	}
	certs := make([]*x509.Certificate, len(ders))
	for i, der := range ders {
		var err error
		if certs[i], err = x509.ParseCertificate(der); err != nil {
			return nil, fmt.Errorf("certificate %d: %w", i+1, err)
		}
	}
	return certs, nil
}

// WithoutIssuers returns the CAs in a cluster's CA file, less those that issued another CA in it.
// The first always stays, since kubeadm takes that one as the cluster's own.
func WithoutIssuers(file []*x509.Certificate) (cas []*x509.Certificate) {
	for i, ca := range file {
		issued := func(other *x509.Certificate) bool {
			return !pkiutil.SameKey(other.PublicKey, ca.PublicKey) && pkiutil.IssuedBy(other, ca)
		}
		if i == 0 || !slices.ContainsFunc(file, issued) {
			cas = append(cas, ca)
		}
	}
	return cas
}
