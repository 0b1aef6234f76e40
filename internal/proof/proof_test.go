package proof_test

import (
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/kubeletca/kubelet-ca/internal/proof"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestKeyProofIsGoodForOneUse(t *testing.T) {
	_, edKey, _ := ed25519.GenerateKey(nil)
	for _, key := range []crypto.Signer{testpki.Key(), testpki.Must(rsa.GenerateKey(rand.Reader, 2048)), edKey} {
		chain := []*x509.Certificate{testpki.CA("ca").Sign(key).Cert}
		signed := testpki.Must(proof.SignKey(chain, key, proof.ForIssue, "prod", []byte("csr")))
		expect.Equal(t, testpki.Must(proof.VerifyKey(signed, proof.ForIssue, "prod", []byte("csr")))[0].Raw, chain[0].Raw)
		for _, other := range [][3]string{{string(proof.ForCheckIn), "prod", "csr"}, {string(proof.ForIssue), "dev", "csr"}, {string(proof.ForIssue), "prod", "other"}} {
			_, err := proof.VerifyKey(signed, proof.Purpose(other[0]), other[1], []byte(other[2]))
			expect.Error(t, err, "signature")
		}
		// A kubelet shows its certificate to anyone.
		_, err := proof.VerifyKey(testpki.Must(proof.SignKey(chain, testpki.Key(), proof.ForIssue, "prod", nil)), proof.ForIssue, "prod", nil)
		expect.Error(t, err, "signature")
	}
}

// Anyone may send a key proof, and each certificate in it can cost a signature check.
func TestALongChainIsNotRead(t *testing.T) {
	leaf := testpki.CA("ca").Leaf()
	signed := testpki.Must(proof.SignKey(slices.Repeat([]*x509.Certificate{leaf.Cert}, 9), leaf.Key, proof.ForIssue, "prod", nil))
	expect.Equal(t, len(testpki.Must(proof.VerifyKey(signed, proof.ForIssue, "prod", nil))), 8)
	signed.Chain = append(signed.Chain, leaf.Cert.Raw)
	_, err := proof.VerifyKey(signed, proof.ForIssue, "prod", nil)
	expect.Error(t, err, "more than 8 certificates")
}

func FuzzKeyProof(f *testing.F) {
	leaf := testpki.Pair{}.Leaf()
	keyProof := testpki.Must(proof.SignKey([]*x509.Certificate{leaf.Cert}, leaf.Key, proof.ForIssue, "prod", nil))
	f.Add(testpki.Must(proto.Marshal(&pb.IssueRequest{KeyProofs: []*pb.KeyProof{keyProof}})))
	f.Fuzz(func(t *testing.T, data []byte) {
		var request pb.IssueRequest
		if proto.Unmarshal(data, &request) != nil {
			return
		}
		for _, p := range request.GetKeyProofs() {
			if _, err := proof.VerifyKey(p, proof.ForIssue, "another", nil); err == nil {
				t.Fatal("a key proof verifies for a cluster that nobody signed for")
			}
		}
	})
}
