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
	// judged has the verdict on each such request when it was first seen, which is before its certificate can change the Node.
	judged map[string]*verdict
	// early has the requests that came before the Nodes were listed.
	early []*certsv1.CertificateSigningRequest
	// pending has the approved ones that concern a Node and are not stored yet, by its name.
	pending map[string]*verdict
	found   loop.Signal
	// storing keeps a request and the loop from both storing one.
	storing sync.Mutex
}

// A verdict is what one request for a client certificate turned out to be.
type verdict struct {
	node, requester string
	at              time.Time
	// overNode is set if the name had a Node already, and takeover if that was in use.
	overNode, takeover bool
	nodeUID            types.UID
	approved           bool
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
		t.judged = map[string]*verdict{}
		t.pending = map[string]*verdict{}
	}
	v, known := t.judged[keyOf(request)]
	if !known {
		v = t.judge(request)
		t.judged[keyOf(request)] = v
	}
	if !v.overNode || v.approved || !kube.Approved(request) {
		return
	}
	v.approved = true
	// A thief can make its next request look honest, so that must not replace a takeover.
	if other := t.pending[v.node]; other == nil || (v.takeover && !other.takeover) || (v.takeover == other.takeover && other.at.Before(v.at)) {
		t.pending[v.node] = v
	}
	t.found.Fire()
}

func (t *Takeovers) judge(request *certsv1.CertificateSigningRequest) *verdict {
	v := &verdict{node: subjectOf(request), requester: request.Spec.Username, at: request.CreationTimestamp.Time}
	// An operator may have lifted the denial for so old a request, and the note of that is gone.
	tooOld := t.Now().Sub(v.at) > noderecord.JudgedMemory-time.Hour
	node, exists := t.Nodes.Node(v.node)
	if !exists || !node.Created.Before(v.at) || v.requester == policy.NodePrefix+v.node || tooOld {
		return v
	}
	v.overNode = true
	v.nodeUID = node.UID
	v.takeover = node.ControlPlane || (!node.ReadySince.IsZero() && node.ReadySince.Before(v.at))
	return v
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

func (t *Takeovers) pendingFor(node string) *verdict {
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
		return refusal.New(refusal.KeysetUnavailable, "%s got a client certificate for the Node %s, and the server could not store what follows from that", taken.requester, node).Because(err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pending[node] == taken {
		delete(t.pending, node)
	}
	return nil
}

// store notes the request in the node's record, so that the next leader does not judge it again. By then
// an operator may have allowed the name, or an honest node's slow clock may make it seem to have been Ready before.
func (t *Takeovers) store(ctx context.Context, v *verdict) error {
	record, err := t.Records.Get(ctx, v.node)
	if err != nil || !record.Judged.Before(v.at) {
		return err
	}
	if v.takeover {
		if err := t.deny(ctx, v); err != nil {
			return err
		}
	}
	record.Judged = v.at.UTC()
	return t.Records.Put(ctx, record)
}

// deny looks at the Node again, since the watch may have lagged behind an operator who deleted it to make way for this very join.
func (t *Takeovers) deny(ctx context.Context, v *verdict) error {
	node, exists, err := fleet.Read(ctx, t.Records.Client, v.node)
	if err != nil || !exists || node.UID != v.nodeUID {
		return err
	}
	return t.Deny(ctx, v.node, v.requester)
}

func (t *Takeovers) settleAll(ctx context.Context) (failure error) {
	if err := t.checkJudged(); err != nil {
		return err
	}
	t.mu.Lock()
	nodes := slices.Collect(maps.Keys(t.pending))
	t.mu.Unlock()
	for _, node := range nodes {
		if err := t.settle(ctx, node); err != nil {
			failure = errors.Join(err, errors.Unwrap(err)) // a refusal does not show its cause
		}
	}
	return failure
}

// prune forgets the requests that Kubernetes has deleted by now.
func (t *Takeovers) prune(ctx context.Context) error {
	gone := func(made time.Time) bool { return t.Now().Sub(made) > noderecord.JudgedMemory }
	t.mu.Lock()
	maps.DeleteFunc(t.judged, func(_ string, v *verdict) bool { return gone(v.at) })
	t.mu.Unlock()
	records, err := t.Records.List(ctx)
	for _, record := range records {
		if !record.Judged.IsZero() && gone(record.Judged) {
			record.Judged = time.Time{}
			err = cmp.Or(t.Records.Put(ctx, record), err)
		}
	}
	return err
}
