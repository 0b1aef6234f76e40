package server_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func importing(certificates []byte, keyFile string) *pb.StageCARequest {
	return &pb.StageCARequest{Source: &pb.StageCARequest_Imported{Imported: &pb.ImportedCA{Certificates: certificates, KeyFile: keyFile}}}
}

func fromKMS(arn string) *pb.StageCARequest {
	return &pb.StageCARequest{Source: &pb.StageCARequest_KmsKeyArn{KmsKeyArn: arn}}
}

func TestOnlyASoundCAIsStaged(t *testing.T) {
	c, ca := newCluster(t).start(), testpki.CA("next")
	for says, request := range map[string]*pb.StageCARequest{
		"not positive":           {Lifetime: durationpb.New(-time.Hour)},
		"is unknown":             {Source: &pb.StageCARequest_Generate{Generate: 99}},
		"the certificate file":   importing([]byte("garbage"), ""),
		"ARN is empty":           fromKMS(""),
		"but not both":           {Source: &pb.StageCARequest_Imported{Imported: &pb.ImportedCA{Certificates: ca.CertPEM(), KeyFile: "/ca.key", KmsKeyArn: "arn"}}},
		"is not a CA":            importing(ca.Leaf().CertPEM(), ""),
		"is not absolute":        importing(ca.CertPEM(), "ca.key"),
		"on the server's host":   importing(ca.CertPEM(), c.Config.CAKey+".absent"),
		"matches no certificate": importing(ca.CertPEM(), c.Config.CAKey),
	} {
		_, err := c.rpc.StageCA(t.Context(), request)
		wantRefusal(t, err, refusal.BadRequest, says)
	}
}

func TestAWeakKeyInKMSIsNotStaged(t *testing.T) {
	c := newCluster(t)
	weak := testpki.Must(x509.MarshalPKIXPublicKey(testpki.Must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader)).Public()))
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Amz-Target") == "" {
			c.AWS.ServeHTTP(w, r)
			return
		}
		_ = json.NewEncoder(w).Encode(map[string][]byte{"PublicKey": weak})
	}))
	t.Cleanup(front.Close)
	c.ServerAWS.BaseEndpoint = &front.URL
	_, err := c.Start().Admin().StageCA(t.Context(), fromKMS("arn:aws:kms:us-west-2:111122223333:key/1"))
	wantRefusal(t, err, refusal.BadRequest, "too weak")
}

// Someone else holds its key, and a cross certificate would let them sign under the cluster CA.
func TestACAWithNoKeyIsNotCrossSigned(t *testing.T) {
	c := newCluster(t).start()
	c.stage(importing(testpki.CA("foreign").CertPEM(), ""))
	if cross := c.backup().CAs[1].Cross; len(cross) > 0 {
		t.Errorf("it was cross-signed by CA %s", cross[0].By)
	}
}

func TestTheCrossCertificateExcludesTheClustersOwnDomainAndRanges(t *testing.T) {
	c := newCluster(t)
	c.Config.Policy.APIServerCert, _ = c.CA.Leaf(func(cert *x509.Certificate) {
		cert.DNSNames = []string{"kubernetes.default.svc.corp.example"}
	}).Files(t)
	c.Config.Policy.ServiceCIDRs = []netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")}
	c.start().stage(&pb.StageCARequest{})
	cross := c.backup().CAs[1].Cross[0].Certificate[0]
	expect.Equal(t, fmt.Sprint(cross.ExcludedDNSDomains[4:], cross.ExcludedIPRanges), "[kubernetes.default.svc.corp.example] [10.96.0.1/32 172.20.0.1/32]")
}

func TestStagingWaitsUntilTheAPIServersAddressIsKnown(t *testing.T) {
	c := newCluster(t)
	c.failWhile("*", "*").Store(true)
	c.rpc = c.Start().Admin()
	wantBlockers(t, c.stage(&pb.StageCARequest{Options: dryRun()}), map[string]string{"services": "cannot exclude it"})
}

func TestStagingWaitsForACAThatFailsToCrossSign(t *testing.T) {
	c := newCluster(t).start()
	arn := testpki.Must(c.AWS.CreateKey(awssim.P256))
	c.stage(fromKMS(arn))
	c.promote(&pb.PromoteCARequest{})
	c.AWS.SetKeyEnabled(arn, false)
	wantBlockers(t, c.stage(&pb.StageCARequest{Options: dryRun()}), map[string]string{"cross-signing": "failed to sign"})
}

func TestATrustedCAWithNoKeyDoesNotStopTheOthersCrossSigning(t *testing.T) {
	c, foreign := newCluster(t).start(), importing(testpki.CA("foreign").CertPEM(), "")
	c.stage(foreign)
	testpki.Must(c.rpc.RetireCA(t.Context(), &pb.RetireCARequest{}))
	c.stage(foreign)
	expect.OK(t, expect.Contains(fmt.Sprint(c.stage(&pb.StageCARequest{}).GetNotes()), "Cross-signed by", "has no key"))
}
