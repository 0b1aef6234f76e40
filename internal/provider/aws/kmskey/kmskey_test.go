package kmskey_test

import (
	"crypto/x509"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/kmskey"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestAKMSKeyIsNamedByItsOwnARNAndMustSign(t *testing.T) {
	public := testpki.Must(x509.MarshalPKIXPublicKey(testpki.Key().Public()))
	kms := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Amz-Target") == "TrentService.GetPublicKey" {
			_ = json.NewEncoder(w).Encode(map[string][]byte{"PublicKey": public})
			return
		}
		http.Error(w, `{"__type":"AccessDeniedException"}`, http.StatusBadRequest)
	}))
	defer kms.Close()
	config := aws.Config{Region: "us-west-2", BaseEndpoint: &kms.URL, Credentials: aws.AnonymousCredentials{}}
	for arn, says := range map[string]string{
		"arn:aws:kms:us-west-2:111122223333:key/1":    "AccessDeniedException",
		"arn:aws:kms:us-west-2:111122223333:alias/ca": "is not a KMS key's ARN",
		"arn:aws:s3:us-west-2:111122223333:key/1":     "is not a KMS key's ARN",
		"alias/ca": "is not a KMS key's ARN",
	} {
		_, err := kmskey.Open(t.Context(), config, arn)
		expect.Error(t, err, says)
	}
}
