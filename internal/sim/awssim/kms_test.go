package awssim

import (
	"crypto/sha256"
	"crypto/x509"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
)

func TestKMS(t *testing.T) {
	f := start(t)
	client := kms.NewFromConfig(f.config(f.admin))
	message := []byte("to be signed")
	digest := sha256.Sum256(message)
	for _, tc := range []struct {
		spec      KeySpec
		algorithm types.SigningAlgorithmSpec
		verify    x509.SignatureAlgorithm
	}{
		{P256, "ECDSA_SHA_256", x509.ECDSAWithSHA256},
		{RSA2048, "RSASSA_PKCS1_V1_5_SHA_256", x509.SHA256WithRSA},
		{RSA2048, "RSASSA_PSS_SHA_256", x509.SHA256WithRSAPSS},
	} {
		t.Run(string(tc.algorithm), func(t *testing.T) {
			arn, err := f.CreateKey(tc.spec)
			check(t, err)
			key, err := client.GetPublicKey(t.Context(), &kms.GetPublicKeyInput{KeyId: &arn})
			check(t, err)
			equal(t, "spec", KeySpec(key.KeySpec), tc.spec)
			public, err := x509.ParsePKIXPublicKey(key.PublicKey)
			check(t, err)
			sign := func(id string, kind types.MessageType, data []byte, algorithm types.SigningAlgorithmSpec) string {
				out, err := client.Sign(t.Context(), &kms.SignInput{KeyId: &id, MessageType: kind, Message: data, SigningAlgorithm: algorithm})
				if err == nil {
					err = (&x509.Certificate{PublicKey: public}).CheckSignature(tc.verify, message, out.Signature)
				}
				return outcome(err)
			}
			equal(t, "raw", sign(arn, "RAW", message, tc.algorithm), "ok")
			equal(t, "short digest", sign(arn, "DIGEST", message, tc.algorithm), "400 ValidationException")
			equal(t, "wrong algorithm", sign(arn, "RAW", message, "ECDSA_SHA_512"), "400 InvalidKeyUsageException")
			equal(t, "unknown key", sign(arn+"0", "RAW", message, tc.algorithm), "400 NotFoundException")
			f.SetKeyEnabled(arn, false)
			equal(t, "disabled", sign(arn, "RAW", message, tc.algorithm), "400 DisabledException")
			f.SetKeyEnabled(arn, true)
			equal(t, "digest", sign(arn, "DIGEST", digest[:], tc.algorithm), "ok")
		})
	}
	if _, err := f.CreateKey("DES"); err == nil {
		t.Error("an unknown spec was accepted")
	}
}
