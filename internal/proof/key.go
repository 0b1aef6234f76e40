// Package proof is how a node shows that it holds a key, and how old a signature of a node's may be.
// Old agents keep signing these bytes, so they must never change. A provider's identity proof lives with that provider.
package proof

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A Purpose keeps a signature made for one RPC from serving for another, or in TLS.
type Purpose string

// The purposes of key proofs.
const (
	ForIssue   Purpose = "kubelet-ca issue v1"
	ForCheckIn Purpose = "kubelet-ca check-in v1"
)

const (
	// MaxKeyProofs bounds the signatures that one request can make the server check.
	MaxKeyProofs = 4
	maxChain     = 8
)

func keyMessage(purpose Purpose, cluster string, payload []byte) []byte {
	return fmt.Appendf(nil, "%s\x00%s\x00%x", purpose, cluster, sha256.Sum256(payload))
}

// SignKey signs payload with the key of chain's leaf.
func SignKey(chain []*x509.Certificate, key crypto.Signer, purpose Purpose, cluster string, payload []byte) (*pb.KeyProof, error) {
	if len(chain) == 0 || key == nil {
		return nil, errors.New("a held key pair lacks its certificate or its key")
	}
	hash := crypto.SHA256
	if _, ok := key.Public().(ed25519.PublicKey); ok {
		hash = 0
	}
	signature, err := crypto.SignMessage(key, rand.Reader, keyMessage(purpose, cluster, payload), hash)
	if err != nil {
		return nil, fmt.Errorf("signing the key proof: %w", err)
	}
	return &pb.KeyProof{Chain: rpc.EncodeChain(chain[:min(len(chain), maxChain)]), Signature: signature}, nil
}

// VerifyKey returns the chain whose leaf's key signed payload. Whether to trust that chain is for the caller to decide.
func VerifyKey(p *pb.KeyProof, purpose Purpose, cluster string, payload []byte) ([]*x509.Certificate, error) {
	if len(p.GetChain()) > maxChain {
		return nil, fmt.Errorf("the chain has more than %d certificates", maxChain)
	}
	chain, err := rpc.ParseChain(p.GetChain())
	if err != nil {
		return nil, err
	}
	for _, cert := range chain {
		if err := pkiutil.CheckKeyStrength(cert.PublicKey); err != nil {
			return nil, err
		}
	}
	algorithm := x509.PureEd25519
	switch chain[0].PublicKey.(type) {
	case *rsa.PublicKey:
		algorithm = x509.SHA256WithRSA
	case *ecdsa.PublicKey:
		algorithm = x509.ECDSAWithSHA256
	}
	if chain[0].CheckSignature(algorithm, keyMessage(purpose, cluster, payload), p.GetSignature()) != nil {
		return nil, errors.New("the signature is not by the certificate's key, or is for another cluster name")
	}
	return chain, nil
}
