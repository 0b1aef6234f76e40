// Package rpc is how the programs speak gRPC to each other: how certificates and refusals travel in
// messages, and, in the folders below, how an agent and an admin each find and verify a server.
package rpc

import (
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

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
