package model_test

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// An answer has a certificate, or else a refusal.
type answer struct {
	cert    *x509.Certificate
	reason  refusal.Reason
	message string
}

func (a answer) String() string {
	if a.cert != nil {
		return fmt.Sprint("issued ", policy.NamesOf(a.cert).Strings())
	}
	return string(a.reason) + ": " + a.message
}

// A caller is who is really asking, whatever name it goes by.
type caller struct {
	who string
	// own is the machine whose names it may have, if any.
	own *host
}

// check has the rules that hold of every answer.
func (w *world) check(c caller, got answer) answer {
	w.t.Helper()
	w.tell("  %s: %s", c.who, got)
	if got.cert == nil {
		return got
	}
	if c.own != nil && c.own.denied {
		w.t.Fatalf("%s was served while it was denied", c.who)
	}
	for _, name := range policy.NamesOf(got.cert).Strings() {
		if slices.Contains([]string{foreignName, balancerName, balancerAddress, serviceAddress, apiServiceAddress}, name) {
			w.t.Fatalf("%s got %s, which is no node's", c.who, name)
		}
		for _, h := range w.hosts {
			if h != c.own && !h.ended && slices.Contains(h.names(), name) {
				w.t.Fatalf("%s got %s, which is that of the live machine %s", c.who, name, h.name)
			}
		}
	}
	return got
}

func (w *world) file(requester, signer, node string, sans ...string) *certsv1.CertificateSigningRequest {
	var names policy.Names
	for _, san := range sans {
		if addr, err := netip.ParseAddr(san); err == nil {
			names.IPs = append(names.IPs, addr)
		} else {
			names.DNS = append(names.DNS, san)
		}
	}
	name, der := w.unique("csr-"), testpki.Must(policy.NewCSR(testpki.Key(), node, names))
	return &certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), CreationTimestamp: w.tick()},
		Spec: certsv1.CertificateSigningRequestSpec{
			SignerName: signer, Username: requester, Groups: []string{policy.NodeGroup}, Usages: []certsv1.KeyUsage{certsv1.UsageServerAuth},
			Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
		},
	}
}

// useToken trades a bootstrap token for a node's client certificate, which kubeadm's cluster approves unasked.
func (w *world) useToken(node string) client.KeyPair {
	request := w.file("system:bootstrap:abcdef", certsv1.KubeAPIServerClientKubeletSignerName, node)
	request.Spec.Groups = []string{"system:bootstrappers"}
	request.Status.Conditions = []certsv1.CertificateSigningRequestCondition{{Type: certsv1.CertificateApproved}}
	expect.OK(w.t, w.api.Tracker().Add(request))
	return testbed.ClientKey(w.bed.CA, node)
}

// ask files a kubelet's request under a node's name, and withdraws it after the first answer that is not "try again".
func (w *world) ask(c caller, node string, sans ...string) (got answer) {
	w.t.Helper()
	requests := w.api.CertificatesV1().CertificateSigningRequests()
	request := w.file(policy.NodePrefix+node, certsv1.KubeletServingSignerName, node, sans...)
	request.CreationTimestamp = metav1.Now() // a new leader passes old ones over
	expect.OK(w.t, w.api.Tracker().Add(request))
	w.await("an answer to "+c.who, func() bool {
		stored := testpki.Must(requests.Get(w.t.Context(), request.Name, metav1.GetOptions{}))
		if kube.Approved(stored) {
			if w.keyless {
				expect.OK(w.t, w.api.SignApproved(w.t.Context(), stored, w.bed.CA, 365*24*time.Hour))
			}
			got = answer{cert: testpki.Must(pkiutil.ParseCertificates(stored.Status.Certificate))[0]}
			return true
		}
		told, _ := w.answers.Load(request.Name)
		got, _ = told.(answer)
		return got.reason != "" && !got.isOutage() && (refusal.New(got.reason, "").Retry > 0 || !kube.Open(stored))
	})
	expect.OK(w.t, requests.Delete(w.t.Context(), request.Name, metav1.DeleteOptions{}))
	return w.check(c, got)
}

func (a answer) isOutage() bool {
	return a.reason == refusal.ClusterUnavailable || a.reason == refusal.KeysetUnavailable
}

func (w *world) answerOf(err error) answer {
	refused, is := errors.AsType[*client.Refusal](err)
	if !is {
		w.t.Fatal(err)
	}
	return answer{reason: refusal.Reason(refused.Reason), message: refused.Message}
}

// hasAgent reports whether an instance's credentials can get it a certificate.
func (w *world) hasAgent(h *host) bool { return h.source == machine.AWS && !w.keyless }

// issue calls a replica with an instance's credentials.
func (w *world) issue(c caller, r *replica, h *host, held ...client.KeyPair) answer {
	w.t.Helper()
	cert, err := r.Issue(h.instance.Credentials, client.Request{Held: held})
	if err != nil {
		return w.check(c, w.answerOf(err))
	}
	if c.own == h {
		h.serving = []client.KeyPair{cert.KeyPair}
	}
	return w.check(c, answer{cert: cert.Chain[0]})
}

func (w *world) anyReplica() *replica { return pick(w, w.replicas[:]) }
