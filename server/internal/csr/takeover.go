package csr

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/noderecord"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// Takeovers denies a name for which a bootstrap token got a client certificate while its node was in use. `kubeadm join`
// refuses the name of a Ready Node, so that certificate is not the node's, and nothing that the API server tells of a later
// request says which of the two made it. A control-plane Node counts even while it is not Ready, since its name gets the API server's address.
//
// It serves for one term of leadership.
type Takeovers struct {
	Nodes   *cluster.View
	Records noderecord.Store
	// Deny stores the denial.
	Deny func(ctx context.Context, node, requester string) error
	Now  func() time.Time

	mu sync.Mutex
	// judged has the verdict on each such request when it was first seen, which is before its certificate can change the Node. It is nil for an honest one.
	judged map[string]*takeover
	// early has the requests that came before the Nodes were listed.
	early []*certsv1.CertificateSigningRequest
	// pending has the approved ones that are not stored yet, by node name.
	pending map[string]*takeover
	found   loop.Signal
	// storing keeps a request and the loop from both storing one.
	storing sync.Mutex
}

type takeover struct {
	node, requester string
	nodeUID         types.UID
	at              time.Time
	approved        bool
}

func keyOf(request *certsv1.CertificateSigningRequest) string {
	return request.Name + " " + string(request.UID)
}

// see takes any request, in the order of the watch. So it knows of a takeover before any request that was made with its certificate.
func (t *Takeovers) see(request *certsv1.CertificateSigningRequest) {
	byToken := slices.Contains(request.Spec.Groups, "system:bootstrappers") || strings.HasPrefix(request.Spec.Username, "system:bootstrap")
	if request.Spec.SignerName != certsv1.KubeAPIServerClientKubeletSignerName || (!byToken && !apiRequestOf(request).ByNode()) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.early = append(t.early, request)
	if !t.judgeEarly() {
		t.found.Fire()
	}
}

// judgeEarly reports whether every request has been judged. The caller holds t.mu.
func (t *Takeovers) judgeEarly() bool {
	if len(t.early) > 0 && t.Nodes.Synced() {
		for _, request := range t.early {
			t.follow(request)
		}
		t.early = nil
	}
	return len(t.early) == 0
}

func (t *Takeovers) follow(request *certsv1.CertificateSigningRequest) {
	if t.judged == nil {
		t.judged = map[string]*takeover{}
		t.pending = map[string]*takeover{}
	}
	verdict, known := t.judged[keyOf(request)]
	if !known {
		verdict = t.judge(request)
		t.judged[keyOf(request)] = verdict
	}
	if verdict != nil && !verdict.approved && kube.Approved(request) {
		verdict.approved = true
		if other := t.pending[verdict.node]; other == nil || other.at.Before(verdict.at) {
			t.pending[verdict.node] = verdict
		}
		t.found.Fire()
	}
}

func (t *Takeovers) judge(request *certsv1.CertificateSigningRequest) *takeover {
	name, made := subjectOf(request), request.CreationTimestamp.Time
	node, exists := t.Nodes.Node(name)
	wasReady := !node.ReadySince.IsZero() && node.ReadySince.Before(made)
	switch {
	case !exists || request.Spec.Username == policy.NodePrefix+name:
		return nil
	case t.Now().Sub(made) > noderecord.TakeoverMemory-time.Hour:
		return nil // an operator may have lifted its denial, and the record of that is gone
	case wasReady || (node.ControlPlane && node.Created.Before(made)):
		return &takeover{node: name, requester: request.Spec.Username, nodeUID: node.UID, at: made}
	}
	return nil
}

// subjectOf reads a request as kube-controller-manager does, which accepts more than policy would.
func subjectOf(request *certsv1.CertificateSigningRequest) string {
	block, _ := pem.Decode(request.Spec.Request)
	if block == nil {
		return ""
	}
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return ""
	}
	return strings.TrimPrefix(parsed.Subject.CommonName, policy.NodePrefix)
}

func (t *Takeovers) forget(request *certsv1.CertificateSigningRequest) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.judged, keyOf(request))
}

func (t *Takeovers) pendingFor(node string) *takeover {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pending[node]
}

func (t *Takeovers) checkJudged() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.judgeEarly() {
		return fleet.Unseen(errors.New("a request for a client certificate cannot be judged until the Nodes are listed"))
	}
	return nil
}

// settle returns nil once any takeover of a name is among the keyset's denials.
func (t *Takeovers) settle(ctx context.Context, node string) error {
	if err := t.checkJudged(); err != nil {
		return err
	}
	if t.pendingFor(node) == nil {
		return nil
	}
	t.storing.Lock()
	defer t.storing.Unlock()
	taken := t.pendingFor(node)
	if taken == nil {
		return nil
	}
	if err := t.store(ctx, taken); err != nil {
		return refusal.New(refusal.KeysetUnavailable, "%s took the name %s over, and the server could not store its denial", taken.requester, node).Because(err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pending[node] == taken {
		delete(t.pending, node)
	}
	return nil
}

// store notes the request in the node's record, so that the next leader does not deny the name again once an operator has allowed it.
func (t *Takeovers) store(ctx context.Context, taken *takeover) error {
	record, err := t.Records.Get(ctx, taken.node)
	if err != nil || !record.Takeover.Before(taken.at) {
		return err
	}
	// The watch may have lagged behind an operator who deleted the Node to make way for this very join.
	node, exists, err := fleet.Read(ctx, t.Records.Client, taken.node)
	if err != nil || !exists || node.UID != taken.nodeUID {
		return err
	}
	if err := t.Deny(ctx, taken.node, taken.requester); err != nil {
		return err
	}
	record.Takeover = taken.at.UTC()
	return t.Records.Put(ctx, record)
}

func (t *Takeovers) settleAll(ctx context.Context) (failure error) {
	if err := t.checkJudged(); err != nil {
		return err
	}
	t.mu.Lock()
	nodes := slices.Collect(maps.Keys(t.pending))
	t.mu.Unlock()
	for _, node := range nodes {
		failure = cmp.Or(t.settle(ctx, node), failure)
	}
	return failure
}

// prune ends the notes whose requests are gone.
func (t *Takeovers) prune(ctx context.Context) error {
	records, err := t.Records.List(ctx)
	for _, record := range records {
		if !record.Takeover.IsZero() && t.Now().Sub(record.Takeover) > noderecord.TakeoverMemory {
			record.Takeover = time.Time{}
			err = cmp.Or(t.Records.Put(ctx, record), err)
		}
	}
	return err
}
