package csr

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	certsv1 "k8s.io/api/certificates/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// forgetAfter is longer than Kubernetes keeps a request that has a certificate. Where one lasts longer, it may be recorded twice.
const forgetAfter = 3 * time.Hour

// A Witness records the certificates that other signers put in kubelet-serving requests. It serves for one term of leadership.
type Witness struct {
	Log    *audit.Log
	Keeper *keyset.Keeper
	Now    func() time.Time
	// Count, if set, has a node's addresses count against it until their certificate expires.
	Count func(ctx context.Context, node string, addrs []netip.Addr, until time.Time) error
	// Issued counts the certificates that were signed on our approval.
	Issued prometheus.Counter

	mu sync.Mutex
	// met has when each certificate was first seen or signed in this term, by the hash of its PEM. waiting has those still to be recorded, by their SHA-256.
	met     map[audit.Hash]time.Time
	waiting map[string]*sighting
	// begun is set once the log has been searched for what earlier terms recorded.
	begun bool
}

// A sighting is another signer's certificate. Only one round of record uses it at a time.
type sighting struct {
	record *audit.Record
	addrs  []netip.Addr
	// ours is set if we approved its request, and recorded once it is in the log.
	ours, recorded bool
}

// meet reports whether what a request holds is new to this term.
func (w *Witness) meet(certificate []byte) bool {
	sum := sha256.Sum256(certificate)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.met == nil {
		w.met, w.waiting = map[audit.Hash]time.Time{}, map[string]*sighting{}
	}
	_, known := w.met[sum]
	w.met[sum] = w.Now()
	return !known
}

// see takes note at once, since the request may be deleted before the next round.
func (w *Witness) see(request *certsv1.CertificateSigningRequest) {
	if request.Spec.SignerName != certsv1.KubeletServingSignerName || len(request.Status.Certificate) == 0 || !w.meet(request.Status.Certificate) {
		return
	}
	chain, err := pkiutil.ParseCertificates(request.Status.Certificate)
	if err != nil {
		return // no kubelet could serve it
	}
	var cas []*x509.Certificate
	if keys := w.Keeper.Current(); keys != nil {
		cas = keys.BundleWithRetired(time.Time{})
	}
	// The name will do. A certificate that only has the name of our CA verifies nowhere.
	if byAReplica(request) && (cas == nil || slices.ContainsFunc(cas, func(ca *x509.Certificate) bool { return bytes.Equal(ca.RawSubject, chain[0].RawIssuer) })) {
		return // it is in that replica's log
	}
	record := recordOf(request)
	record.Event, record.Certificate = audit.Observed, audit.Describe(chain[0], bundle.IssuerID(chain[0], cas))
	record.Claim(strings.TrimPrefix(chain[0].Subject.CommonName, policy.NodePrefix))
	approval, _ := kube.Condition(request, certsv1.CertificateApproved)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.waiting[record.Certificate.SHA256] = &sighting{record: record, addrs: policy.NamesOf(chain[0]).IPs, ours: approval.Reason == kube.ApprovedReason}
}

// byAReplica goes by who wrote the certificate, since kube-controller-manager may sign with the same CA.
// Any approver can give our reason, so that counts only where the API server names no writer.
func byAReplica(request *certsv1.CertificateSigningRequest) bool {
	for _, entry := range request.ManagedFields {
		if entry.FieldsV1 != nil && strings.Contains(entry.FieldsV1.String(), `"f:certificate"`) {
			return entry.Manager == kube.FieldManager
		}
	}
	approval, _ := kube.Condition(request, certsv1.CertificateApproved)
	return approval.Reason == kube.ApprovedReason && approval.Message != approvedOnly
}

// record writes what is waiting. What it cannot write goes on waiting.
func (w *Witness) record(ctx context.Context) error {
	w.mu.Lock()
	waiting, now := maps.Clone(w.waiting), w.Now()
	maps.DeleteFunc(w.met, func(_ audit.Hash, at time.Time) bool { return now.Sub(at) > forgetAfter })
	w.mu.Unlock()
	if !w.begun && len(waiting) > 0 {
		w.eachRecorded(ctx, func(sum string) {
			if seen := waiting[sum]; seen != nil {
				seen.recorded = true
			}
		})
	}
	w.begun = true
	var writes errgroup.Group
	writes.SetLimit(64) // they share each sync of the disk
	for sum, seen := range waiting {
		writes.Go(func() error {
			if err := w.settle(ctx, seen); err != nil {
				return err
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			delete(w.waiting, sum)
			return nil
		})
	}
	return writes.Wait()
}

func (w *Witness) settle(ctx context.Context, seen *sighting) error {
	if !seen.recorded {
		if err := w.Log.Write(*seen.record); err != nil {
			return err
		}
		seen.recorded = true
		if seen.ours {
			w.Issued.Inc()
		}
	}
	if w.Count == nil || seen.record.Node == "" {
		return nil
	}
	return w.Count(ctx, seen.record.Node, seen.addrs, seen.record.Certificate.NotAfter)
}

// eachRecorded yields the SHA-256 of each recent certificate in the log. If it misses one, that is only recorded twice.
func (w *Witness) eachRecorded(ctx context.Context, yield func(sum string)) {
	files, err := w.Log.Files(ctx)
	if err != nil {
		return
	}
	defer files.Close()
	_ = files.Select(ctx, &audit.Query{Since: w.Now().Add(-forgetAfter), Events: []audit.Event{audit.Issued, audit.Observed}}, func(line []byte) error {
		var r audit.Record
		if json.Unmarshal(line, &r) == nil && r.Certificate != nil {
			yield(r.Certificate.SHA256)
		}
		return nil
	})
}
