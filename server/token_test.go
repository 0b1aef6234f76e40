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
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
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
	c.want("waiting KEYSET_UNAVAILABLE | got a client certificate for the Node rack1", "rack1", "192.0.2.1")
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

func TestAMachineThatIsANodeGetsNothingUnderAnotherOfItsNames(t *testing.T) {
	t.Parallel()
	c := newMachines(t, "")
	expect.OK(t, c.api.AcceptClients(c.CA.CertPEM()))
	worker, controlPlane, underDHCP, renamed := c.Launch(), c.Launch(), c.Launch(), c.Launch()
	c.register(worker.PrivateDNSName, corev1.ConditionTrue, time.Minute, 0, at(worker))
	c.register(controlPlane.PrivateDNSName, corev1.ConditionUnknown, time.Minute, 0, labelControlPlane)
	c.register(machine.FirstLabel(underDHCP.PrivateDNSName)+".dhcp.example", corev1.ConditionTrue, time.Minute, 0, at(underDHCP))
	c.register(renamed.PrivateDNSName, corev1.ConditionUnknown, time.Minute, 0, at(renamed))
	c.register(worker.ID, corev1.ConditionTrue, 0, 0, at(worker))
	c.register(worker.ID+".other.example", corev1.ConditionTrue, 0, 0, providedBy(worker))
	c.register("rogue", corev1.ConditionTrue, 2*time.Hour, 0, at(worker))
	c.lead()
	for _, node := range []testbed.Member{worker, controlPlane, underDHCP} {
		c.want("waiting NODE_NAME_IN_USE | delete its old Node", node.ID, node.IP().String())
		for _, alias := range []string{node.ID, node.ID + ".other.example"} {
			_, err := c.Issue(node.Credentials, client.Request{Held: c.clientKey(alias)})
			expect.Error(t, err, "KEY_PROOF_REQUIRED")
		}
	}
	c.want("issued", worker.PrivateDNSName, worker.IP().String())
	c.want("issued", renamed.ID, renamed.IP().String())
	c.deleteNode(controlPlane.PrivateDNSName)
	c.awaitNodes()
	c.want("issued", controlPlane.ID, controlPlane.IP().String())
}

func TestTheNextLeaderDoesNotJudgeAnHonestRejoinAgain(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.setReady("rack1", corev1.ConditionUnknown)
	c.askForClient(token, "rack1")()
	c.want("issued", "rack1", "192.0.2.1")
	c.setReady("rack1", corev1.ConditionTrue) // by a clock that is a minute slow
	c.lead().want("issued", "rack1", "192.0.2.1")

	// Nor once the note has gone, if the request is still there.
	c.Advance(26 * time.Hour)
	c.lead()
	expect.Eventually(t, func() error { return expect.True(c.recordOf("rack1").Judged.IsZero(), "the note to go") })
	c.lead().want("issued", "rack1", "192.0.2.1")
}

func TestAThiefsSecondRequestDoesNotHideItsFirst(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.deny(manyNodes(1000)...) // so that the takeover stays pending
	c.askForClient(token, "rack1")()
	c.want("waiting KEYSET_UNAVAILABLE", "rack1", "192.0.2.1")
	c.setReady("rack1", corev1.ConditionFalse)
	c.askForClient(token, "rack1")()
	c.want("waiting KEYSET_UNAVAILABLE", "rack1", "192.0.2.1")
}

func TestNothingIsIssuedWhileATokensRequestCannotBeJudged(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "machines: {static: [{name: gpu1}]}")
	down := c.failWhile("list", "nodes")
	down.Store(true)
	c.register("gpu1", corev1.ConditionTrue, time.Minute, 0)
	c.askForClient(token, "gpu1")()
	c.Start()
	c.want("waiting KUBERNETES_UNAVAILABLE", "gpu1", "gpu1")
	down.Store(false)
	c.rpc = c.Admin()
	c.awaitNodes()
	c.want("denied NODE_DENIED", "gpu1", "gpu1")
}

func TestTakeoversLeaveRoomForAnOperatorsDenials(t *testing.T) {
	t.Parallel()
	c := newMetal(t, rackRange)
	for _, name := range manyNodes(201) {
		c.register(name, corev1.ConditionTrue, time.Minute, 0)
		c.askForClient(token, name)()
	}
	c.lead()
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "200 names are denied for takeovers already") })
	c.deny(longNames("rack", 1)...)
}

func TestToDenyANameThatWasTakenOverFreesNoAddress(t *testing.T) {
	t.Parallel()
	c := newRack(t)
	c.list("rack666", "192.0.2.1")
	c.awaitBars("rack666", 1)
	c.askForClient(token, "rack1")()
	c.want("denied NODE_DENIED", "rack1", "192.0.2.1")
	c.deny("rack1")
	c.list("rack1", "192.0.2.9")
	c.want("waiting ADDRESS_HELD | held by the node rack1", "rack666", "192.0.2.1")
	c.deleteNode("rack1")
	c.awaitNodes()
	c.want("waiting ADDRESS_HELD | does not inherit", "rack666", "192.0.2.1")
}

func TestObserveModeDeniesNoName(t *testing.T) {
	t.Parallel()
	c := newMetal(t, "{machines: {static: [{name: gpu1}]}, csr: {mode: observe}}")
	c.register("gpu1", corev1.ConditionTrue, time.Minute, 0)
	c.askForClient(token, "gpu1")()
	c.lead().file("gpu1", "gpu1")
	expect.Eventually(t, func() error { return expect.Contains(c.Log.String(), "would issue") })
	c.wantOrders("denied [], waived []")
}
