package doctor

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

func (e *exam) checkCAExpiry(_ context.Context, c *check) error {
	if e.trustErr != nil {
		return e.trustErr
	}
	// A bundle may hold a CA that nothing needs any more, so what counts is each kubelet's longest-lived way to it.
	soonest, seen := slices.MaxFunc(e.trust.roots, byExpiry), map[string]bool{}
	for _, r := range e.reports {
		if r.Verdict != probe.OK {
			continue
		}
		if issuers := fmt.Sprintf("%s %x %d", r.chain[0].Issuer, r.chain[0].AuthorityKeyId, len(r.chain)); !seen[issuers] {
			seen[issuers] = true
			if first := firstToExpire(r.chain, e.trust.roots, e.now); first != nil && byExpiry(first, soonest) < 0 {
				soonest = first
			}
		}
	}
	name, expires := probe.Name(soonest.Subject), soonest.NotAfter
	for i := range e.replicas {
		if r := &e.replicas[i]; r.Revision > 0 && r.ActiveCAExpires.Before(expires) {
			name, expires = r.ActiveCA, r.ActiveCAExpires
		}
	}
	const day = 24 * time.Hour
	c.summarize("the CA %q expires at %s", name, text.When(expires, e.now))
	fix := e.unlessEKS("renew the cluster CA; kubelet-ca check-expiration shows what else it signed", "have EKS replace the cluster's CA, or move to a new cluster")
	if e.installed() && !replica.AnyKeyless(e.replicas) {
		fix = "kubelet-ca ca rotate, and give verifiers the published bundle"
	}
	switch left := expires.Sub(e.now); {
	case left < 30*day:
		c.add(fail, fix, "it has less than 30 days left")
	case left < 180*day:
		c.add(warn, fix, "it has less than 180 days left")
	}
	return nil
}

func byExpiry(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

// firstToExpire returns the CA or cross certificate whose end will stop chain from verifying, or nil if it does not verify now.
func firstToExpire(chain, roots []*x509.Certificate, now time.Time) *x509.Certificate {
	ways, _ := chain[0].Verify(x509.VerifyOptions{Roots: pkiutil.NewPool(roots...), Intermediates: pkiutil.NewPool(chain[1:]...), CurrentTime: now})
	var latest *x509.Certificate
	for _, way := range ways {
		if first := slices.MinFunc(way[min(1, len(way)-1):], byExpiry); latest == nil || byExpiry(first, latest) > 0 {
			latest = first
		}
	}
	return latest
}
