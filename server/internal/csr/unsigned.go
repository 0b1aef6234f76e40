package csr

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// approvalLasts is as long as a kubelet waits for a request.
const approvalLasts = 15 * time.Minute

// unsigned has our approvals that nobody has signed, whether or not their requesters still wait.
// While the signer is off, a node could otherwise hoard them for after its denial. The zero value is ready to use.
type unsigned struct {
	mu       sync.Mutex
	requests map[string]*certsv1.CertificateSigningRequest
}

func (u *unsigned) see(request *certsv1.CertificateSigningRequest) {
	approval, _ := kube.Condition(request, certsv1.CertificateApproved)
	if approval.Reason != kube.ApprovedReason || request.Spec.SignerName != certsv1.KubeletServingSignerName || !kube.Open(request) {
		u.forget(request.Name)
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.requests == nil {
		u.requests = map[string]*certsv1.CertificateSigningRequest{}
	}
	u.requests[request.Name] = slim(request)
}

func (u *unsigned) forget(name string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.requests, name)
}

func (u *unsigned) approvedBefore(limit time.Time) []*certsv1.CertificateSigningRequest {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(u.requests)), func(request *certsv1.CertificateSigningRequest) bool {
		approval, _ := kube.Condition(request, certsv1.CertificateApproved)
		return approval.LastUpdateTime.After(limit)
	})
}

// withdrawApprovals fails the requests that have gone unsigned for too long.
func (c *Controller) withdrawApprovals(ctx context.Context) error {
	lapsed := refusal.New(refusal.SignerUnavailable, "the request was approved, but nothing signed it").
		Advise("Have kube-controller-manager sign kubelet-serving requests; `kubelet-ca doctor` says how.")
	var failure error
	for _, request := range c.unsigned.approvedBefore(c.Now().Add(-approvalLasts)) {
		err := c.deny(ctx, request.DeepCopy(), lapsed)
		switch {
		case err == nil:
			_ = c.Pipeline.Refuse(ctx, recordOf(request), lapsed) // the condition has told the requester
			c.unsigned.forget(request.Name)
		case apierrors.IsNotFound(err):
			c.unsigned.forget(request.Name)
		case !apierrors.IsConflict(err): // the watch brings what changed
			failure = err
		}
	}
	return failure
}
