//go:build e2e

package bench

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

func readyNode(node *lab.Applicant) *corev1.Node {
	object, now := nodeObject(node), metav1.Now()
	object.CreationTimestamp, object.Status.Conditions = now, []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: now, LastTransitionTime: now}}
	return object
}

// storedRequest is a kubelet's request as the API server keeps it.
func storedRequest(node *lab.Applicant) *signingRequest {
	request := kubeletRequest(node)
	request.Spec.Username, request.Spec.Groups = policy.NodePrefix+node.PrivateDNSName, []string{policy.NodeGroup, "system:authenticated"}
	request.Name, request.CreationTimestamp = "csr-"+node.ID, metav1.Now()
	request.ManagedFields = []metav1.ManagedFieldsEntry{wrote("kubelet", "", `{"f:metadata":{"f:generateName":{}},"f:spec":{"f:request":{},"f:signerName":{},"f:usages":{}}}`)}
	return request
}

func wrote(manager, subresource, fields string) metav1.ManagedFieldsEntry {
	return metav1.ManagedFieldsEntry{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: "certificates.k8s.io/v1", Time: new(metav1.Now()),
		FieldsType: "FieldsV1", FieldsV1: metav1.NewFieldsV1(fields), Subresource: subresource,
	}
}

// awaitListed returns when the server had listed so many requests.
func (t *table) awaitListed(server *lab.Server, requests int) time.Time {
	line := regexp.MustCompile(fmt.Sprintf(`"time":"([^"]+)"[^\n]*"listed the requests","requests":%d,`, requests))
	var found []string
	t.Await("the server to list the requests", func() error {
		found = line.FindStringSubmatch(server.Log())
		return expect.True(found != nil, "that in its log")
	})
	return testpki.Must(time.Parse(time.RFC3339, found[1]))
}

func (t *table) awaitMetric(server *lab.Server, text string) {
	t.Await(text, func() error {
		metrics, err := t.Fetch(server.HTTP + "/metrics")
		return cmp.Or(err, expect.True(strings.Contains(metrics, text), "it among the metrics"))
	})
}

// backlog is a cluster whose kubelets have asked again and again, with nobody to answer.
func (t *table) backlog() {
	const asked = 20
	c, fleet := t.cluster()
	c.InstallChart("")
	nodes, newcomer := fleet.Launch(stormSize), fleet.Launch(1)[0]
	t.refill(func(yield func(runtime.Object) bool) {
		for _, node := range nodes {
			request := storedRequest(node)
			yield(readyNode(node))
			// All are recent, so that only a newer request shows one to be abandoned. The newest is listed last.
			for i := range asked {
				request.Name = fmt.Sprintf("csr-%02d-%s", i, node.ID)
				request.CreationTimestamp = metav1.NewTime(time.Now().Add(-time.Duration(asked-i) * time.Minute))
				yield(request)
			}
		}
	})
	imposeQuotas(c.AWS)
	signedBefore, started := strings.Count(c.Shell("cat /var/lib/kubelet-ca/audit.jsonl* || true"), `"event":"issued","door":"csr"`), time.Now()
	server := c.LaunchServer(0)
	listed := t.awaitListed(server, asked*stormSize)
	chain, _ := c.AwaitCSR(c.File(c.AsNode(newcomer.PrivateDNSName), kubeletRequest(newcomer)).Name)
	waited := time.Since(listed)
	t.checkAnswer(newcomer, pkiutil.EncodeCertificates(chain...))
	t.Await("every node's answer", func() error {
		return expect.True(strings.Count(server.Log(), `"event":"issued","door":"csr"`) > stormSize, "more")
	})
	t.awaitMetric(server, "kubelet_ca_csr_pending 0\n")
	t.Step("listed after %s, and all answered after %s", seconds(listed.Sub(started)), seconds(time.Since(started)))
	peak := t.PeakMB(server.Process)
	server.Stop()

	var mu sync.Mutex
	leaves := chain[:1]
	each(t, nodes, func(node *lab.Applicant) error {
		leaf := t.checkAnswer(node, c.CSR(fmt.Sprintf("csr-%02d-%s", asked-1, node.ID)).Status.Certificate)
		mu.Lock()
		defer mu.Unlock()
		leaves = append(leaves, leaf)
		return nil
	})
	t.Must(expect.True(c.Audited(leaves...), "every certificate in the audit log"))
	signed := strings.Count(c.Shell("cat /var/lib/kubelet-ca/audit.jsonl*"), `"event":"issued","door":"csr"`) - signedBefore
	ratio := float64(signed) / float64(len(leaves))
	t.add("100,000 pending of 5,000 nodes: a new node's wait", seconds(waited), "-", times(waited.Seconds()/5), "<= 5 s once listed", waited <= 5*time.Second)
	t.add("The same: certificates, and memory", fmt.Sprintf("%d, %.0f MB", signed, peak), fmt.Sprint(len(leaves), ", one a node"), times(ratio), "<= 1.05x, 250 MB", ratio <= 1.05 && peak <= 250)
}

// largeCluster has the server list everything, save its cache, and survey every kubelet.
func (t *table) largeCluster() {
	const n = 10 * stormSize
	c, fleet := t.cluster()
	c.InstallChart("")
	nodes := fleet.Launch(n)
	quick := testpki.Pair{}.Sign(testpki.Key(), testpki.AsCA(c.CA.Cert.Subject.CommonName)) // the server goes by the issuer's name
	t.refill(func(yield func(runtime.Object) bool) {
		for _, node := range nodes {
			request := approve(storedRequest(node))
			request.Status.Certificate = signFor(quick, node)
			request.ManagedFields = append(request.ManagedFields, wrote(kube.FieldManager, "status", `{"f:status":{"f:certificate":{}}}`))
			yield(readyNode(node))
			yield(request)
		}
	})
	server := c.LaunchServer(0)
	t.awaitListed(server, n)
	t.awaitMetric(server, fmt.Sprint(`kubelet_ca_kubelets{verdict="unreachable"} `, n))
	peak := t.PeakMB(server.Process)
	server.Stop()
	t.add("Memory, 50,000 Nodes and closed requests", fmt.Sprintf("%.0f MB", peak), "-", times(peak/300), "<= 300 MB", peak <= 300)
}
