package csr

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	// selfApproval is how long a virtual kubelet gets to approve its own request.
	// It updates the object that it created, so any write of ours before that gives it a conflict.
	selfApproval = 3 * time.Second
	// reconsider is how often a request that was refused, but not denied, is decided again.
	reconsider = time.Minute

	approvedOnly = "kubelet-ca checked the requester and every name"
)

// answer takes a request one step. It returns an error to be retried with back-off, or a time to look again.
func (c *Controller) answer(ctx context.Context, request *certsv1.CertificateSigningRequest, n *note) (again time.Duration, err error) {
	if n.answered {
		return 0, nil
	}
	waited := c.Now().Sub(n.firstSeen)
	if _, virtual := c.Policy.VirtualKubeletFor(request.Spec.Username); virtual && !kube.Approved(request) && waited < selfApproval {
		return selfApproval - waited, nil
	}
	record := recordOf(request)
	grant, err := c.decide(ctx, request, record)
	if c.Mode == serverconfig.Observe {
		return c.observe(request, grant, err, n), nil
	}
	select {
	case c.answering <- struct{}{}:
		defer func() { <-c.answering }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if err == nil {
		err = c.issue(ctx, request, grant, record, n)
	}
	switch {
	case err == nil, errors.Is(err, errGone):
		n.answered = true
		return 0, nil
	// A race with a sweep, or with another writer, is nothing to report.
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err), ctx.Err() != nil:
		return 0, err
	}

	refused := refusal.From(err)
	// An inventory and a pod's status lag, so a name is read again for a while before it counts as not the requester's.
	if refused.Reason == refusal.SANNotBacked && waited < c.DenyAfter {
		return min(c.DenyAfter-waited, max(waited/2, time.Second)), nil
	}
	if n.told != string(refused.Reason) {
		n.told = string(refused.Reason)
		record.Claim(policy.ClaimedName(request.Spec.Request))
		told := c.Pipeline.Refuse(ctx, record, refused)
		c.Events.OnRequest(ctx, request, string(told.Reason), told.Message())
	}
	switch {
	case refused.Retry > 0:
		return 0, refused
	case c.Mode != serverconfig.Enforce:
		return reconsider, nil
	}
	if err := c.deny(ctx, request, refused); err != nil {
		if !apierrors.IsConflict(err) {
			c.Log.Error("cannot deny a request", "csr", request.Name, "error", err)
		}
		return 0, err
	}
	n.answered = true
	return 0, nil
}

func (c *Controller) observe(request *certsv1.CertificateSigningRequest, grant policy.Grant, err error, n *note) time.Duration {
	outcome, detail := "would issue", ""
	if err != nil {
		refused := refusal.From(err)
		outcome = "would deny"
		detail = refused.Error()
		if refused.Retry > 0 {
			outcome = "would retry"
		}
	}
	if n.told != outcome {
		n.told = outcome
		c.Log.Info(outcome, "csr", request.Name, "requester", request.Spec.Username, "names", grant.Names().Strings(), "refusal", detail)
	}
	if err != nil {
		return reconsider
	}
	return 0
}

// issue writes the certificate, then approves. The other way round,
// kube-controller-manager would race to sign it with the cluster CA for a year. A keyless server only approves.
func (c *Controller) issue(ctx context.Context, request *certsv1.CertificateSigningRequest, grant policy.Grant, record *audit.Record, n *note) error {
	requests := c.Client.CertificatesV1().CertificateSigningRequests()
	message := approvedOnly + ", and signed it"
	var err error
	switch {
	case len(request.Status.Certificate) > 0:
		err = c.checkWritten(ctx, request.Status.Certificate, grant)
	case c.Keyless:
		message = approvedOnly
		err = c.recordOnce(grant, record, n)
	default:
		if request.Status.Certificate, err = c.signOnce(ctx, grant, record, n); err != nil {
			return err
		}
		request, err = requests.UpdateStatus(ctx, request, metav1.UpdateOptions{})
		err = writeFailed(err)
	}
	if err != nil || kube.Approved(request) {
		return err
	}
	addCondition(request, certsv1.CertificateApproved, kube.ApprovedReason, message)
	_, err = requests.UpdateApproval(ctx, request.Name, request, metav1.UpdateOptions{})
	return writeFailed(err)
}

func (c *Controller) recordOnce(grant policy.Grant, record *audit.Record, n *note) error {
	if n.recorded {
		return nil
	}
	err := c.Pipeline.Approve(grant, record)
	n.recorded = err == nil
	return err
}

// signOnce reuses the certificate of a write that failed, for as long as it is what would be signed now.
func (c *Controller) signOnce(ctx context.Context, grant policy.Grant, record *audit.Record, n *note) ([]byte, error) {
	if n.signed != nil {
		keys, _, err := c.Pipeline.Facts(ctx)
		if err != nil {
			return nil, err
		}
		earlier := pkiutil.EncodeCertificates(n.signed...)
		if !keys.Active().Outdated(n.signed[0], c.Now()) && c.checkWritten(ctx, earlier, grant) == nil {
			return earlier, nil
		}
	}
	issued, err := c.Pipeline.Sign(grant, record)
	if err != nil {
		return nil, err
	}
	n.signed = issued.Chain
	written := pkiutil.EncodeCertificates(n.signed...)
	c.Witness.meet(written) // so that it is not read again when the watch brings it back
	return written, nil
}

// checkWritten lets a server that crashed between its two writes finish, and approves nobody else's certificate.
func (c *Controller) checkWritten(ctx context.Context, written []byte, grant policy.Grant) error {
	keys, _, err := c.Pipeline.Facts(ctx)
	if err != nil {
		return err
	}
	chain, err := pkiutil.ParseCertificates(written)
	if err == nil {
		err = pkiutil.Verify(chain, keys.Bundle(), grant.Purpose().ExtKeyUsage, c.Now())
	}
	commonName, _ := grant.Subject()
	if err != nil || chain[0].IsCA || chain[0].Subject.CommonName != commonName || !pkiutil.SameKey(chain[0].PublicKey, grant.CSR().PublicKey) ||
		!slices.Equal(chain[0].ExtKeyUsage, []x509.ExtKeyUsage{grant.Purpose().ExtKeyUsage}) ||
		!slices.Equal(policy.NamesOf(chain[0]).Strings(), grant.Names().Strings()) {
		return refusal.New(refusal.BadRequest, "the request already holds a certificate that has expired, or is not the one that policy grants").Because(err)
	}
	return nil
}

// errGone tells a request that was deleted from any other object that was not found, which is a reason to try again.
var errGone = errors.New("the request has been deleted")

func writeFailed(err error) error {
	if err == nil {
		return nil
	}
	if apierrors.IsNotFound(err) {
		return errGone
	}
	return refusal.New(refusal.ClusterUnavailable, "the server could not update the request").Because(err)
}

// deny marks an approved request Failed, since it can no longer be Denied. Through the approval, that takes no right to sign.
func (c *Controller) deny(ctx context.Context, request *certsv1.CertificateSigningRequest, refused *refusal.Error) error {
	kind := certsv1.CertificateDenied
	if kube.Approved(request) {
		kind = certsv1.CertificateFailed
	}
	addCondition(request, kind, string(refused.Reason), refused.Message())
	_, err := c.Client.CertificatesV1().CertificateSigningRequests().UpdateApproval(ctx, request.Name, request, metav1.UpdateOptions{})
	return err
}

func addCondition(request *certsv1.CertificateSigningRequest, kind certsv1.RequestConditionType, reason, message string) {
	request.Status.Conditions = append(request.Status.Conditions, certsv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastUpdateTime: metav1.Now(),
	})
}
