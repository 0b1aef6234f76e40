package keyset_test

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/internal/expect"
	"github.com/kubeletca/kubelet-ca/internal/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

func TestAKeyPrintsAsWhereItIs(t *testing.T) {
	keys := []keyset.Key{{Generated: "secret"}, {File: "/ca.key"}, {KMS: "arn"}, {}}
	expect.Equal(t, fmt.Sprint(keys), "[generated file:/ca.key kms:arn none]")
}

func TestAFileThatHoldsAnotherKeyDoesNotSign(t *testing.T) {
	l := newLineage()
	_, file := testpki.CA("another").Files(t)
	l.CAs[0].Key = keyset.Key{File: file}
	s := l.open(t).Current()
	_, err := s.Signer(s.Active(), time.Now())
	expect.Error(t, err, "is not its key")
}

func TestAKeyFileThatHasGoneIsNoticed(t *testing.T) {
	l := newLineage()
	_, file := l.pairs[0].Files(t)
	l.CAs[0].Key = keyset.Key{File: file}
	keeper := l.open(t)
	expect.OK(t, os.Remove(file))
	keeper.CheckKeys(t.Context())
	expect.Error(t, keeper.LostKey(l.CAs[0].ID), file)
}

func TestAReplicaCannotSignWithACAThatIsExpiredOrRetired(t *testing.T) {
	l, now := newLineage(), time.Now()
	second := l.stage("second", testpki.Valid(-time.Hour, time.Hour))
	keeper := l.open(t)
	_, err := keeper.Current().Signer(second, now.Add(2*time.Hour))
	expect.Error(t, err, "expired")

	// The replica misses the revision between the two steps.
	expect.OK(t, l.Retire(second, false, now))
	testpki.Must(l.Stage(second.Chain, keyset.Key{}, now))
	l.commit(t, keeper)
	_, err = keeper.Current().Signer(second, now)
	expect.Error(t, err, "has no key")
}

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
	keys := keyset.Keys{AWS: aws.Config{Region: "us-west-2", BaseEndpoint: &kms.URL, Credentials: aws.AnonymousCredentials{}}}
	for arn, says := range map[string]string{
		"arn:aws:kms:us-west-2:111122223333:key/1":    "AccessDeniedException",
		"arn:aws:kms:us-west-2:111122223333:alias/ca": "is not a KMS key's ARN",
		"arn:aws:s3:us-west-2:111122223333:key/1":     "is not a KMS key's ARN",
		"alias/ca": "is not a KMS key's ARN",
	} {
		_, err := keys.Open(t.Context(), keyset.Key{KMS: arn})
		expect.Error(t, err, says)
	}
}
