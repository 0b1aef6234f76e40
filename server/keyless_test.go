package server_test

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const year = 365 * 24 * time.Hour

// newKeyless leaves the CA's key where the server could read it.
func newKeyless(t *testing.T) *cluster {
	t.Helper()
	c := newMetal(t, rackRange)
	c.api.CheckVersions()
	c.Config.CASource = serverconfig.NoCA
	c.Config.Keyset.Store = serverconfig.Secret
	return c
}

// approved files a node's request, and returns it once it is approved.
func (c *cluster) approved(node string, sans ...string) *signingRequest {
	c.t.Helper()
	name := c.file(node, sans...)
	expect.Eventually(c.t, func() error {
		return expect.True(kube.Approved(c.storedCSR(name)), "an approval, not "+c.outcome(name))
	})
	return c.storedCSR(name)
}

// signAsManager returns once the server has recorded the certificate.
func (c *cluster) signAsManager(request *signingRequest, lifetime time.Duration) *x509.Certificate {
	c.t.Helper()
	expect.OK(c.t, c.api.SignApproved(c.t.Context(), request, c.CA, lifetime))
	leaf := testpki.Must(pkiutil.ParseCertificates(request.Status.Certificate))[0]
	expect.Eventually(c.t, func() error { return expect.Contains(c.Audit(), leaf.SerialNumber.Text(16)) })
	return leaf
}

func (c *cluster) certifiedUntil(node, address string) time.Time {
	records := noderecord.Store{Client: c.api, Namespace: "kube-system"}
	return testpki.Must(records.Get(c.t.Context(), node)).Certified[netip.MustParseAddr(address)]
}

func (c *cluster) awaitPublished(want ...*x509.Certificate) {
	c.t.Helper()
	expect.Eventually(c.t, func() error {
		got, err := bundle.Published(c.t.Context(), c.api, "kube-system")
		return errors.Join(err, expect.True(string(pkiutil.EncodeCertificates(got...)) == string(pkiutil.EncodeCertificates(want...)), "that bundle"))
	})
}

func TestAKeylessServerApprovesByTheSamePolicyAndSignsNothing(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack1", "192.0.2.1")
	c.list("rack666", "192.0.2.66")
	request := c.approved("rack1", "rack1", "192.0.2.1")
	expect.Equal(t, c.writesTo(request.Name), []string{"approval"})
	expect.OK(t, expect.Contains(c.Audit(), `"event":"approved"`, `"names":["rack1","192.0.2.1"]`))
	c.want("waiting ADDRESS_HELD | rack1", "rack666", "192.0.2.1")
	c.want("denied NAME_RESERVED", "rack666", "10.96.0.1")

	leaf := c.signAsManager(request, year)
	expect.OK(t, expect.Contains(c.Audit(), `"event":"observed"`, leaf.NotAfter.Format(time.RFC3339)))
	// The one that it issues is its own, so that even a replica that never leads has a log to verify.
	expect.Equal(t, strings.Count(c.Audit(), `"event":"issued"`), 1)
	expect.OK(t, expect.Contains(c.Audit(), `"event":"issued","door":"server"`))
	c.awaitPublished(c.CA.Cert)
}

func TestAnAddressCountsUntilItsLongestCertificateExpires(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack1", "192.0.2.1", "192.0.2.2")
	long := c.signAsManager(c.approved("rack1", "192.0.2.1"), 2*year)
	expect.Eventually(t, func() error {
		return expect.True(c.certifiedUntil("rack1", "192.0.2.1").Equal(long.NotAfter), "the real expiry")
	})

	brief := c.signAsManager(c.approved("rack1", "192.0.2.1", "192.0.2.2"), 48*time.Hour)
	expect.Eventually(t, func() error {
		return expect.True(c.certifiedUntil("rack1", "192.0.2.2").Equal(brief.NotAfter), "the real expiry")
	})
	expect.Equal(t, c.certifiedUntil("rack1", "192.0.2.1"), long.NotAfter)
}

func TestAKeylessServerFailsWhatAnotherApprovedWithNoRightToSign(t *testing.T) {
	t.Parallel()
	c := newKeyless(t)
	expect.OK(t, c.api.Tracker().Add(approvedCSR("rivals", policy.NodePrefix+"rack666", testpki.Key(), "rack1", "192.0.2.1")))
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.outcome("rivals"), "REQUESTER_MISMATCH") })
	expect.Equal(t, c.writesTo("rivals"), []string{"approval"})
}

func TestARequestCannotHideAnotherForTheSigner(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack666", "192.0.2.66")
	key := testpki.Key()
	hidden := testpki.Must(policy.NewCSR(key, "rack666", policy.Names{DNS: []string{"kubernetes"}}))
	outer := &x509.CertificateRequest{Subject: names.NodeSubject("rack666"), IPAddresses: []net.IP{{192, 0, 2, 66}}}
	outer.Subject.Locality = []string{"\n" + string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: hidden}))}
	request := approvedCSR("two-faced", policy.NodePrefix+"rack666", key, "rack666", "192.0.2.66")
	request.Spec.Request = testpki.Must(x509.CreateCertificateRequest(rand.Reader, outer, key))
	request.Status.Conditions = nil
	expect.OK(t, c.api.Tracker().Add(request))
	c.wantOutcome("denied NAME_RESERVED", request.Name)
}

func TestAKeylessServerApprovesNothingWhileItCannotSeeTheOrders(t *testing.T) {
	t.Parallel()
	c := newKeyless(t)
	var down atomic.Bool
	c.api.PrependReactor("get", "secrets", func(k8stesting.Action) (bool, runtime.Object, error) {
		return down.Load(), nil, errors.New("timed out")
	})
	c.lead().list("rack1", "192.0.2.1")
	down.Store(true)
	c.want("waiting KEYSET_UNAVAILABLE", "rack1", "192.0.2.1")
}

func TestANewLeaderFailsTheUnsignedRequestOfANodeThatWasDeniedSince(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack1", "192.0.2.1")
	request := c.approved("rack1", "192.0.2.1")
	c.deny("rack1")
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.outcome(request.Name), "NODE_DENIED") })
	_, failed := kube.Condition(c.storedCSR(request.Name), certsv1.CertificateFailed)
	expect.Equal(t, failed, true)
}

func TestAnApprovalThatNobodySignsLapsesThoughItsNodeHasMovedOn(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack1", "192.0.2.1")
	hoarded := c.approved("rack1", "192.0.2.1")
	signed := c.approved("rack1", "192.0.2.1")
	c.signAsManager(signed, year)
	c.Advance(16 * time.Minute)
	expect.Eventually(t, func() error { return expect.Contains(c.outcome(hoarded.Name), "nothing signed it") })
	expect.Equal(t, c.outcome(signed.Name), "issued")
}

func TestOrdersAndHoldsOutlastEachMoveBetweenTheModes(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.list("rack1", "192.0.2.1")
	c.list("rack2", "192.0.2.2")
	c.approved("rack1", "192.0.2.1")
	c.deny("rack2")
	identities := func() int {
		object, _ := c.api.CoreV1().ConfigMaps("kube-system").Get(t.Context(), serverconfig.BundleName, metav1.GetOptions{})
		return len(bundle.Identities(object))
	}
	expect.Eventually(t, func() error { return expect.True(identities() == 1, "its identity") })

	c.Config.CASource = serverconfig.FromFiles
	c.lead().awaitIssued(c.file("rack1", "192.0.2.1"))
	c.want("denied NODE_DENIED", "rack2", "192.0.2.2")
	expect.OK(t, expect.Contains(c.Audit(), `"action":"adopt"`))
	expect.Eventually(t, func() error { return expect.True(identities() == 0, "no identity to be trusted") })

	c.Config.CASource = serverconfig.NoCA
	request := c.lead().approved("rack1", "192.0.2.1")
	expect.Equal(t, len(request.Status.Certificate), 0)
	c.want("denied NODE_DENIED", "rack2", "192.0.2.2")
	expect.Equal(t, c.holder("192.0.2.1"), "rack1")
	c.awaitPublished(c.CA.Cert)
}

func TestAKeylessKeysetTakesOnlyItsOwnCAsKey(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	c.Config.CASource = serverconfig.FromFiles
	c.UseCA(testpki.CA("another"))
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "is not its key") })
	expect.Equal(t, testpki.Must(c.rpc.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetCas()[0].GetKey(), "none")
}

func TestAKeylessServerApprovesNothingOverACAOfItsOwn(t *testing.T) {
	t.Parallel()
	for cause, step := range map[string]func(*cluster){
		"holds a CA's key":  func(c *cluster) { c.stage(&pb.StageCARequest{}) },
		"not the cluster's": func(c *cluster) { c.UseCA(testpki.CA("cluster")) },
	} {
		c := newKeyless(t)
		c.Config.CASource = serverconfig.FromFiles
		step(c.lead())
		c.Config.CASource = serverconfig.NoCA
		c.lead().list("rack1", "192.0.2.1")
		c.want("waiting SIGNER_UNAVAILABLE", "rack1", "192.0.2.1")
		status := testpki.Must(c.rpc.GetStatus(t.Context(), &pb.GetStatusRequest{}))
		expect.OK(t, expect.Contains(fmt.Sprint(status.GetReplicas()[0].GetProblems()), cause))
	}
}

func TestAKeylessServerFollowsTheClustersCAAndNeverTrustsARetiredOneAgain(t *testing.T) {
	t.Parallel()
	c := newKeyless(t)
	c.Config.CASource = serverconfig.FromFiles
	c.lead()
	c.Config.CASource = serverconfig.NoCA
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "to kube-controller-manager") })
	old := c.CA
	c.UseCA(testpki.CA("kubernetes"))
	c.lead().awaitPublished(old.Cert, c.CA.Cert)
	current := c.CA
	testpki.Must(c.rpc.RetireCA(t.Context(), &pb.RetireCARequest{Options: &pb.ChangeOptions{Force: true}}))
	c.awaitPublished(current.Cert)

	c.UseCA(old)
	c.lead().list("rack1", "192.0.2.1")
	c.want("waiting SIGNER_UNAVAILABLE", "rack1", "192.0.2.1")
	c.awaitPublished(current.Cert)
}

func TestWhatNeedsACASaysSo(t *testing.T) {
	t.Parallel()
	c := newKeyless(t).lead()
	_, err := c.rpc.StageCA(t.Context(), &pb.StageCARequest{})
	wantOutcome(t, "ca stage", err, refusal.NoCA)
	expect.Error(t, err, "a rotation needs a CA")
	_, err = c.rpc.RequestCA(t.Context(), &pb.RequestCARequest{})
	wantOutcome(t, "ca csr", err, refusal.NoCA)
	signing := newCluster(t).start()
	signing.stage(&pb.StageCARequest{})
	backup := testpki.Must(signing.rpc.BackupKeyset(t.Context(), &pb.BackupKeysetRequest{})).GetKeyset()
	_, err = adminconn.Restore(t.Context(), c.rpc, backup, &pb.ChangeOptions{Force: true})
	wantOutcome(t, "keyset restore", err, refusal.NoCA)
	_, err = c.rpc.ReissueNodes(t.Context(), &pb.ReissueNodesRequest{All: true})
	wantOutcome(t, "nodes reissue", err, refusal.NoCA)
}
