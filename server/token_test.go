package server_test

import (
	"crypto/rand"
	"encoding/pem"
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const token = "system:bootstrap:abcdef"

// askForClient files a request for a node's client certificate, and returns a function that approves it.
func (c *cluster) askForClient(requester, node string) (approve func()) {
	request := approvedCSR(rand.Text(), requester, testpki.Key(), node, "192.0.2.1")
	request.Spec.SignerName = certsv1.KubeAPIServerClientKubeletSignerName
	request.Spec.Request = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: request.Spec.Request})
	request.CreationTimestamp = metav1.Now()
	if requester == token {
		request.Spec.Groups = []string{"system:bootstrappers"}
	}
	approved := request.DeepCopy()
	request.Status.Conditions = nil
	expect.OK(c.t, c.api.Tracker().Add(request))
	return func() {
		testpki.Must(c.api.CertificatesV1().CertificateSigningRequests().UpdateApproval(c.t.Context(), request.Name, approved, metav1.UpdateOptions{}))
	}
}

func TestANameThatATokenTookOverGetsNothingUntilAnOperatorAllowsIt(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.askForClient("system:node:rack1", "rack1")()
	approve := c.askForClient(token, "rack1")
	c.want("issued", "rack1", "192.0.2.1")

	// What the thief then makes of the Node changes nothing, and does not free its address.
	c.setReady("rack1", corev1.ConditionFalse)
	approve()
	c.want("denied NODE_DENIED | "+token+" | kubelet-ca nodes allow rack1", "rack1", "192.0.2.1")
	c.list("rack1")
	c.list("rack666", "192.0.2.1")
	c.want("waiting ADDRESS_HELD", "rack666", "192.0.2.1")
	c.deleteNode("rack666")
	c.list("rack1", "192.0.2.1")
	c.setReady("rack1", corev1.ConditionTrue)
	c.lead().want("denied NODE_DENIED", "rack1", "192.0.2.1")
	expect.OK(t, expect.Contains(c.Audit(), `"action":"deny","summary":"deny rack1, since `+token))

	// The next leader finds the request again.
	c.allow(time.Hour, "rack1")
	c.lead().want("issued", "rack1", "192.0.2.1")
	c.askForClient("system:node:rack666", "rack1")()
	c.want("denied NODE_DENIED | system:node:rack666", "rack1", "192.0.2.1")
}

func TestATokenMayRejoinAWorkerThatIsNotReadyButNoControlPlaneNode(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.setReady("rack1", corev1.ConditionUnknown)
	c.list("rack-cp", "192.0.2.10")
	c.editNode("rack-cp", labelControlPlane)
	for _, name := range []string{"rack1", "rack2", "rack-cp"} {
		c.askForClient(token, name)()
	}
	c.want("denied NODE_DENIED", "rack-cp", "192.0.2.10")
	c.want("issued", "rack1", "192.0.2.1")
	for _, name := range []string{"rack1", "rack2"} {
		c.editNode(name, func(node *corev1.Node) {
			node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
		})
	}
	c.lead().want("issued", "rack1", "192.0.2.1")
	c.want("issued", "rack2", "rack2")
}

func TestATakeoverWhileNoServerLedIsFoundAndClosesTheAgentsDoorToo(t *testing.T) {
	t.Parallel()
	c := newMachines(t, "")
	expect.OK(t, c.api.AcceptClients(c.CA.CertPEM()))
	node := c.Launch()
	c.register(node.PrivateDNSName, corev1.ConditionTrue, time.Minute, 0)
	c.askForClient(token, node.PrivateDNSName)()
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "made a change") })
	_, err := c.Issue(node.Credentials, client.Request{Held: c.clientKey(node.PrivateDNSName)})
	expect.Error(t, err, "NODE_DENIED", token)
}

func TestATakeoverThatCannotBeStoredStillGetsNothing(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.deny(manyNodes(1000)...)
	c.askForClient(token, "rack1")()
	c.want("waiting KEYSET_UNAVAILABLE | took the name rack1 over", "rack1", "192.0.2.1")
}

func TestAWatchThatMissedADeletionDeniesNoRejoin(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {static: [{name: gpu1}]}")
	c.api.PrependWatchReactor("nodes", k8stesting.DefaultWatchReactor(watch.NewFake(), nil))
	c.register("gpu1", corev1.ConditionTrue, time.Minute, 0)
	c.Start()
	c.want("issued", "gpu1", "gpu1")
	c.deleteNode("gpu1")
	c.askForClient(token, "gpu1")()
	c.want("issued", "gpu1", "gpu1")
}

func TestAWildcardOfTheAPIServersCoversOnlyNamesThatAreVouchedFor(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {static: [{name: gpu1.k8s.example}], ranges: [{nodeNames: ['*'], cidrs: [192.0.2.0/24]}]}")
	c.withAPIServerCert([]string{"*.K8s.example"})
	for _, name := range []string{"api.k8s.example", "cp.k8s.example", "rack1.dc.k8s.example"} {
		c.list(name)
	}
	c.editNode("cp.k8s.example", labelControlPlane)
	c.lead().want("denied NAME_RESERVED | *.k8s.example | machines.static", "api.k8s.example", "api.k8s.example")
	for _, name := range []string{"gpu1.k8s.example", "cp.k8s.example", "rack1.dc.k8s.example"} {
		c.want("issued", name, name)
	}
}

func TestARangeGivesNoNameThatResolvesOnlyToOtherHosts(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {ranges: [{nodeNames: ['*'], cidrs: [192.0.2.0/24]}]}")
	c.Env.Resolver = zone{"vault.example": "203.0.113.9", "db": "192.0.2.50", "own": "192.0.2.1", "local": "127.0.1.1", "cp": "203.0.113.10"}
	c.list("vault.example", "203.0.113.9")
	c.list("db.rogue.example", "192.0.2.66")
	c.list("own", "192.0.2.1")
	c.list("local")
	c.list("rack-unanswered")
	c.editNode("cp", labelControlPlane)
	c.lead().want("denied SAN_NOT_BACKED | 203.0.113.9 | machines.static", "vault.example", "vault.example")
	c.want("denied SAN_NOT_BACKED | 192.0.2.50", "db.rogue.example", "db.rogue.example", "db", "192.0.2.66")
	for _, name := range []string{"local", "rack-unanswered", "cp"} {
		c.want("issued", name, name)
	}
	c.want("issued", "own", "own", "192.0.2.1")
	c.list("own", "192.0.2.2") // a new lease, which DNS has yet to learn of
	c.want("issued", "own", "own", "192.0.2.2")
}

func TestANewNodeDoesNotGetTheShortNameOfAnOlderOne(t *testing.T) {
	t.Parallel()
	c := newMetal(t, rackRange)
	c.register("rack1.dc.example", corev1.ConditionTrue, time.Hour, 0)
	c.list("rack1.dc.example", "rack1")
	c.register("rack1", corev1.ConditionTrue, 0, 0)
	c.lead().want("waiting ADDRESS_CONTESTED | Node rack1.dc.example", "rack1", "rack1")
}
