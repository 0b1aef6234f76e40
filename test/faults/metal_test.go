//go:build e2e

package faults

import (
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

// maxRacks is how many nodes the static list has.
const maxRacks = 250

func rackName(i int) string    { return fmt.Sprint("rack", i) }
func rackAddress(i int) string { return fmt.Sprint("203.0.113.", 1+i) }

// A metal world has no AWS. Nodes arrive and ask through the CSR API, and a thief asks for each one's address.
type metal struct {
	*world
	racks  atomic.Int32
	mu     sync.Mutex
	issued []*x509.Certificate
	// signer is kube-controller-manager, if the servers only approve.
	signer *lab.Process
}

const rangeValues = "machines: {ranges: [{nodeNames: ['*'], cidrs: [203.0.113.0/24]}]}\n"

func TestFaultsOnRanges(t *testing.T) { faultsWithoutAWS(t, rangeValues, true) }

func TestFaultsWithNoKey(t *testing.T) { faultsWithoutAWS(t, rangeValues+lab.KeylessValues, true) }

func TestFaultsOnAStaticList(t *testing.T) {
	values := "machines:\n  static:\n    - {name: thief, addresses: [203.0.113.254]}\n"
	for i := range maxRacks {
		values += fmt.Sprintf("    - {name: %s, addresses: [%s]}\n", rackName(i), rackAddress(i))
	}
	faultsWithoutAWS(t, values, false)
}

func faultsWithoutAWS(t *testing.T, values string, hasHolds bool) {
	lab.Isolated(t, func(h *lab.Host) {
		m := &metal{world: startReplicas(h, func(c *lab.Cluster) { c.InstallChartWithoutAWS(values) })}
		h.T.Cleanup(m.stopLoad)
		if strings.Contains(values, lab.KeylessValues) {
			m.signer = m.StartSigner()
		}
		m.restoreEtcd(hasHolds)

		m.load.Go(func() {
			for tick := time.Tick(2 * time.Second); !m.over.Load() && m.racks.Load() < maxRacks-20; <-tick {
				m.arrive()
			}
		})
		faults := m.crashes()
		m.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		for _, f := range faults {
			m.Step("%s", f.name)
			end := f.begin()
			time.Sleep(time.Duration(setting("FAULT_SECONDS", 2)) * time.Second) // the fault's length
			end()
		}
		for _, f := range m.ownFaults() {
			// The others are of AWS, or are the same whatever the source.
			if !f.hangs && (strings.Contains(f.name, "API server") || strings.Contains(f.name, "clock") || f.says == "audit") {
				m.hitLeader(f)
			}
		}
		m.stopLoad()
		if m.signer != nil {
			// Another's certificate can be recorded only once it has been seen.
			m.Await("the last sightings", func() error { return expect.True(m.Audited(m.issued...), "every certificate to be in an audit log") })
		}
		m.Must(expect.True(m.Audited(m.issued...), "every certificate to be in an audit log"))
		m.CheckRecord(m.issued)
		m.Step("%d nodes got their certificates", len(m.issued))
	})
}

// hitLeader wants a node served while the fault lasts.
func (m *metal) hitLeader(f ownFault) {
	m.awaitAllWell()
	m.Step("the leader: %s", f.name)
	var victim *replica
	m.Await("a leader", func() error {
		victim = m.leader()
		return expect.True(victim != nil, "one")
	})
	end := f.begin(victim)
	if !f.survivable {
		m.Await("a new leader", func() error { return expect.True(m.leader() == m.replicas[1-victim.index], "the other replica") })
	}
	m.arrive()
	end()
}

// persist repeats a call through an outage of the API. Unlike Await, it may run beside the test.
func (m *metal) persist(what string, call func() error) bool {
	ctx, cancel := context.WithTimeout(m.Ctx(), 4*time.Minute)
	defer cancel()
	for tick := time.Tick(200 * time.Millisecond); ; <-tick {
		err := call()
		if err == nil {
			return true
		}
		if ctx.Err() != nil {
			m.T.Errorf("%s: %v", what, err)
			return false
		}
	}
}

func (m *metal) register(name, address string) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}
	m.persist("registering "+name, func() error {
		_, err := m.Client.CoreV1().Nodes().Create(m.Ctx(), node, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return err
	})
}

func (m *metal) file(name, address string, key crypto.Signer) (request string) {
	m.persist("filing for "+name, func() error {
		filed, err := m.AsNode(name).CertificatesV1().CertificateSigningRequests().Create(m.Ctx(), lab.NewCSR(key, name, address), metav1.CreateOptions{})
		request = filed.GetName()
		return err
	})
	return request
}

// arrive returns once a new node has a certificate that is valid now, and nil if it never gets one.
func (m *metal) arrive() (rack int, _ *testpki.Pair) {
	rack = int(m.racks.Add(1)) - 1
	name, address, key := rackName(rack), rackAddress(rack), testpki.Key()
	m.register(name, address)
	stolen := m.file("thief", address, testpki.Key())
	own := m.file(name, address, key)
	requests := m.Client.CertificatesV1().CertificateSigningRequests()
	var chain []*x509.Certificate
	served := m.persist("the certificate of "+name, func() error {
		request, err := requests.Get(m.Ctx(), own, metav1.GetOptions{})
		if err != nil || !kube.Approved(request) {
			return cmp.Or(err, fmt.Errorf("it has %v", request.Status.Conditions))
		}
		chain, err = pkiutil.ParseCertificates(request.Status.Certificate)
		return err
	})
	if !served {
		return rack, nil
	}
	if err := pkiutil.Verify(chain, []*x509.Certificate{m.CA.Cert}, x509.ExtKeyUsageServerAuth, time.Now()); err != nil {
		m.T.Errorf("the certificate of %s: %v", name, err)
	}
	if request, err := requests.Get(m.Ctx(), stolen, metav1.GetOptions{}); err == nil && (kube.Approved(request) || len(request.Status.Certificate) > 0) {
		m.T.Errorf("a thief got the address of %s", name)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.issued = append(m.issued, chain[0])
	return rack, &testpki.Pair{Cert: chain[0], Key: key}
}

// restoreEtcd goes back to before a node and a denial, while the replicas keep running.
func (m *metal) restoreEtcd(hasHolds bool) {
	m.Step("etcd is restored")
	m.register("thief", "203.0.113.254")
	m.arrive()
	restore := m.SnapshotEtcd()
	m.Shell(`for _ in 1 2; do curl --silent 'http://127.0.0.1:2379/v3/kv/put?[1-1000]' --data '{"key": "eA==", "value": "eA=="}'; done >/dev/null`)
	rack, pair := m.arrive()
	m.Must(expect.True(pair != nil, "a certificate"))
	m.Await("its record", func() error { return expect.True(m.Audited(pair.Cert), "the certificate in an audit log") })
	m.serve(rackAddress(rack), pair.TLS())
	m.Must(m.CLI("nodes", "deny", "lost-denial").Err())
	// A watch that is tried again in the API server's first moments is refused, which would bring a new list by luck.
	for _, r := range m.replicas {
		r.server.Load().Signal(syscall.SIGSTOP)
	}
	restore()
	if m.signer != nil {
		// Its own watch does not notice a restore.
		m.signer.Kill()
		m.signer = m.LaunchSigner()
	}
	m.register(rackName(rack), rackAddress(rack))
	for _, r := range m.replicas {
		r.server.Load().Signal(syscall.SIGCONT)
	}
	m.arrive()
	m.Await("the denial to be stored again", func() error {
		keyset, err := m.Client.CoreV1().Secrets("kube-system").Get(m.Ctx(), "kubelet-ca-keyset", metav1.GetOptions{})
		return cmp.Or(err, expect.Contains(string(keyset.Data["keyset.json"]), "lost-denial"))
	})
	if hasHolds {
		m.Await("the lost hold", func() error {
			return m.Get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kubelet-ca-hold-" + rackAddress(rack))
		})
	}
	m.awaitAllWell()
	m.Await("the audit logs' heads", func() error { return m.CLI("audit", "verify").Err() })
}

// serve stands in for a kubelet.
func (m *metal) serve(address string, cert tls.Certificate) {
	m.AddAddress(address)
	listener := testpki.Must(tls.Listen("tcp", address+":10250", &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}))
	server := &http.Server{ReadHeaderTimeout: time.Minute, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.Serve(listener) }() // it ends with the namespace
}
