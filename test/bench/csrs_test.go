//go:build e2e

package bench

import (
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	certsv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

type signingRequest = certsv1.CertificateSigningRequest

func approve(request *signingRequest) *signingRequest {
	request.Status.Conditions = []certsv1.CertificateSigningRequestCondition{{Type: certsv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: kube.ApprovedReason}}
	return request
}

func kubeletRequest(node *lab.Applicant) *signingRequest {
	return lab.NewCSR(node.Key, node.PrivateDNSName, node.PrivateDNSName, node.IP)
}

// signFor makes the certificate that a node's kubelet asks for, with no server.
func signFor(ca testpki.Pair, node *lab.Applicant) []byte {
	return ca.Sign(node.Key, func(c *x509.Certificate) {
		c.Subject.CommonName, c.DNSNames, c.IPAddresses = policy.NodePrefix+node.PrivateDNSName, []string{node.PrivateDNSName}, []net.IP{net.ParseIP(node.IP)}
	}).CertPEM()
}

// checkAnswer returns the certificate in an answer, and fails the run unless it is exactly the node's.
func (t *table) checkAnswer(node *lab.Applicant, answer []byte) *x509.Certificate {
	chain := testpki.Must(pkiutil.ParseCertificates(answer))
	t.Must(pkiutil.Verify(chain, []*x509.Certificate{t.api.CA.Cert}, x509.ExtKeyUsageServerAuth, time.Now()))
	if !pkiutil.SameKey(chain[0].PublicKey, node.Key.Public()) || !slices.Equal(pkiutil.Names(chain[0]), []string{node.PrivateDNSName, node.IP}) {
		t.T.Fatalf("%s got a certificate for %v", node.PrivateDNSName, pkiutil.Names(chain[0]))
	}
	return chain[0]
}

// A signer answers requests that are waiting.
type signer struct {
	// approved is set if it takes only approved requests, and audited if its certificates are in our log.
	approved, audited bool
	start             func(waiting []signingRequest) (stop func())
}

func process(launch func() *lab.Process) func([]signingRequest) func() {
	return func([]signingRequest) func() {
		p := launch()
		return func() { p.Stop() }
	}
}

// rate files a request for each node, and times a signer from its first answer to its last, which leaves its start out.
func (t *table) rate(nodes []*lab.Applicant, s signer) float64 {
	c := t.api
	requests := c.Client.CertificatesV1().CertificateSigningRequests()
	each(t, nodes, func(node *lab.Applicant) error {
		request, err := c.AsNode(node.PrivateDNSName).CertificatesV1().CertificateSigningRequests().Create(t.Ctx(), kubeletRequest(node), metav1.CreateOptions{})
		if err == nil && s.approved {
			_, err = requests.UpdateApproval(t.Ctx(), request.Name, approve(request), metav1.UpdateOptions{})
		}
		return err
	})
	imposeQuotas(c.AWS)
	list := testpki.Must(requests.List(t.Ctx(), metav1.ListOptions{}))
	// A busy API server ends a watch that falls behind.
	watch := testpki.Must(watchtools.NewRetryWatcherWithContext(t.Ctx(), list.ResourceVersion, &cache.ListWatch{WatchFuncWithContext: requests.Watch}))
	defer watch.Stop()
	stop := s.start(list.Items)
	var first time.Time
	answered := map[string][]byte{}
	for len(answered) < len(nodes) {
		request, ok := (<-watch.ResultChan()).Object.(*signingRequest)
		if !ok {
			t.T.Fatal("the watch ended")
		}
		if first.IsZero() {
			first = time.Now()
		}
		if !kube.Open(request) {
			answered[request.Spec.Username] = request.Status.Certificate
		}
	}
	took := time.Since(first)
	stop()
	var leaves []*x509.Certificate
	for _, node := range nodes {
		leaves = append(leaves, t.checkAnswer(node, answered[policy.NodePrefix+node.PrivateDNSName]))
	}
	if s.audited && !c.Audited(leaves...) {
		t.T.Fatal("a CSR holds a certificate that is in no audit log")
	}
	t.Must(requests.DeleteCollection(t.Ctx(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	return float64(len(nodes)) / took.Seconds()
}

// bareClient makes the server's two writes, as many at once, with certificates that were signed beforehand.
func (t *table) bareClient(nodes []*lab.Applicant) signer {
	signed := map[string][]byte{}
	for _, node := range nodes {
		signed[policy.NodePrefix+node.PrivateDNSName] = signFor(t.api.CA, node)
	}
	// With the server's own account, since the API server does less for an administrator.
	requests := t.api.WithToken(t.api.Token("kubelet-ca")).CertificatesV1().CertificateSigningRequests()
	return signer{start: func(waiting []signingRequest) func() {
		var writes errgroup.Group
		turns := make(chan struct{}, serverconfig.Default().CSR.Workers)
		for i := range waiting {
			writes.Go(func() error {
				turns <- struct{}{}
				defer func() { <-turns }()
				waiting[i].ManagedFields, waiting[i].Status.Certificate = nil, signed[waiting[i].Spec.Username]
				request, err := requests.UpdateStatus(t.Ctx(), &waiting[i], metav1.UpdateOptions{})
				if err == nil {
					_, err = requests.UpdateApproval(t.Ctx(), request.Name, approve(request), metav1.UpdateOptions{})
				}
				if err != nil {
					t.T.Error(err)
				}
				return err
			})
		}
		return func() { t.Must(writes.Wait()) }
	}}
}

// racks returns registered nodes that are no instances.
func (t *table) racks(n int) []*lab.Applicant {
	nodes := make([]*lab.Applicant, n)
	for i := range nodes {
		nodes[i] = &lab.Applicant{IP: fmt.Sprintf("172.16.%d.%d", i/250, 1+i%250), Key: testpki.Key()}
		nodes[i].PrivateDNSName = fmt.Sprint("rack", i)
	}
	each(t, nodes, func(node *lab.Applicant) error {
		object := nodeObject(node)
		object.Spec.ProviderID, object.Status.NodeInfo.BootID = "", "1"
		_, err := t.api.Client.CoreV1().Nodes().Create(t.Ctx(), object, metav1.CreateOptions{})
		return err
	})
	return nodes
}

func (t *table) csrs() {
	const n, turns = 1000, 3
	c, fleet := t.cluster()
	c.InstallChart("")
	server := signer{audited: true, start: process(func() *lab.Process { return c.LaunchServer(0).Process })}
	var ourRates, bareRates []float64
	for range turns {
		nodes := fleet.Launch(n)
		ourRates, bareRates = append(ourRates, t.rate(fleet.Launch(n), server)), append(bareRates, t.rate(nodes, t.bareClient(nodes)))
	}
	t.Step("ours %.0f, the bare client's %.0f", ourRates, bareRates)
	ours, bare := median(ourRates), median(bareRates)
	byDefault := t.rate(fleet.Launch(n), signer{approved: true, start: process(func() *lab.Process { return c.LaunchSigner() })})
	lifted := t.rate(fleet.Launch(n), signer{approved: true, start: process(func() *lab.Process { return c.LaunchSigner("--kube-api-qps=10000", "--kube-api-burst=10000") })})
	t.add("1,000 CSRs, signed and approved", fmt.Sprintf("%.0f/s", ours), fmt.Sprintf("%.0f/s, controller-manager (%.0f/s unlimited)", byDefault, lifted),
		fmt.Sprintf("%s (%s)", times(ours/byDefault), times(ours/lifted)), ">= 5x the default", ours/byDefault >= 5)
	t.add("The same", fmt.Sprintf("%.0f/s", ours), fmt.Sprintf("%.0f/s, a bare client's two writes", bare), times(ours/bare), ">= 0.85x", ours/bare >= 0.85)

	c.InstallChart("config: {machines: {ranges: [{nodeNames: ['rack*'], cidrs: [172.16.0.0/12]}]}}")
	held := t.rate(t.racks(n), server)
	leases := testpki.Must(c.Client.CoordinationV1().Leases("kube-system").List(t.Ctx(), metav1.ListOptions{})).Items
	t.Must(expect.True(len(slices.DeleteFunc(leases, func(l coordinationv1.Lease) bool { return !strings.HasPrefix(l.Name, "kubelet-ca-hold-") })) == n, "a hold for each"))
	t.add("1,000 CSRs from ranges, holds included", fmt.Sprintf("%.0f/s", held), fmt.Sprintf("%.0f/s, controller-manager", byDefault), times(held/byDefault), ">= 5x", held/byDefault >= 5)
	t.refill(nil)
}

// keyless has the server approve new nodes on ranges, for kube-controller-manager at its default pace.
func (t *table) keyless() {
	const n = 1000
	c, fleet := t.cluster()
	alone := t.rate(fleet.Launch(n), signer{approved: true, start: process(func() *lab.Process { return c.LaunchSigner() })})

	c.InstallChartWithoutAWS(lab.KeylessValues + "machines: {ranges: [{nodeNames: ['rack*'], cidrs: [172.16.0.0/12]}]}")
	var peak float64
	both := t.rate(t.racks(n), signer{audited: true, start: func([]signingRequest) func() {
		manager := c.LaunchSigner()
		server := c.LaunchServer(0)
		return func() {
			t.awaitMetric(server, fmt.Sprintf("kubelet_ca_certificates_issued_total{door=\"csr\"} %d\n", n))
			peak = t.PeakMB(server.Process)
			server.Stop()
			manager.Stop()
		}
	}})
	t.add("1,000 CSRs from ranges, only approved", fmt.Sprintf("%.1f/s", both), fmt.Sprintf("%.1f/s, controller-manager alone", alone), times(both/alone), ">= 0.97x", both/alone >= 0.97)
	t.add("The same: the server's memory", fmt.Sprintf("%.1f MB", peak), "-", times(peak/60), "<= 60 MB", peak <= 60)
	t.refill(nil)
}
