package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	// contactTimeout is under settleTimeout, so that the first request after a start learns of a silent API.
	contactTimeout  = 2500 * time.Millisecond
	contactInterval = 2 * time.Second
	// The pauses let the requests of a storm share one read, and spare an API server that is in trouble.
	pauseAfterAnswer, pauseAfterFailure = 5 * time.Millisecond, 250 * time.Millisecond
	// confirmTimeout leaves time to give up on one API server, and to watch another.
	confirmTimeout = 4 * time.Second
	// catchUp is how long a watch gets, after a gap, to deliver what it missed.
	catchUp = 500 * time.Millisecond
)

// A contact is the outcome of one attempt to read the API.
type contact struct {
	began time.Time
	// watch is the watch of the Nodes that was open when it began, or nil.
	watch                *nodeWatch
	err                  error
	unreachable, shutOut bool
}

// keepInContact reads the API at intervals, and whenever Confirm asks.
func (v *View) keepInContact(ctx context.Context) {
	failing := false
	loop.Every(ctx, contactInterval, &v.contactWanted, func() {
		pause := pauseAfterAnswer
		err := v.makeContact(ctx)
		if err != nil {
			pause = pauseAfterFailure
		}
		if err != nil && !failing && ctx.Err() == nil {
			v.Log.Error("failed at reading the Kubernetes API", "error", err)
		}
		failing = err != nil
		time.Sleep(pause)
	})
}

func (v *View) makeContact(ctx context.Context) error {
	outcome := contact{began: time.Now(), watch: v.nodes.watch.Load()}
	err := v.readAfresh(ctx)
	if err != nil {
		v.nodes.noteGap()
	}
	if err != nil && !apierrors.IsTooManyRequests(err) {
		if address, found := v.API.route.findAnother(ctx, v.facts.Load().apiServers, v.readAfresh); found {
			v.Log.Warn("moving to another API server", "address", cmp.Or(address, v.API.Host), "because", err)
			v.nodes.watch.Store(nil)
			v.API.route.moveTo(address)
			outcome.watch, err = nil, nil
		}
	}
	// One that sheds load is up.
	outcome.err, outcome.shutOut = err, shutOut(err)
	if outcome.unreachable = err != nil && !outcome.shutOut && !apierrors.IsTooManyRequests(err); !outcome.unreachable {
		v.reached.Store(true)
	}
	v.contact.Store(&outcome)
	v.progress.Fire()
	return err
}

// readAfresh asks for a Node that cannot exist. That costs little, and an API server answers it only if it is in step with etcd.
func (v *View) readAfresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, contactTimeout)
	defer cancel()
	_, err := v.API.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", "kubelet_ca").String()})
	return err
}

// shutOut reports whether the API is there for others but not for us: a fault
// in the set-up. An API server whose certificate has expired is down for all.
func shutOut(err error) bool {
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return false
	}
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	return unverified || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err)
}

// Confirm returns nil only if the view's Nodes are current. The evidence is a read that began after
// this call did, with one watch of the Nodes open all through it. A watch alone can hang unnoticed.
func (v *View) Confirm(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	for asked := time.Now(); ; {
		progress, c, watch := v.progress.Wait(), v.contact.Load(), v.nodes.watch.Load()
		fresh, cause := c != nil && c.began.After(asked), errors.New("the API server does not answer")
		switch {
		case fresh && c.err != nil:
			return c.err
		case fresh && watch == nil:
			cause = errors.New("the API server answers, but the Nodes are not being watched")
		case fresh && c.watch == watch && c.began.Sub(*v.nodes.lastGap.Load()) > catchUp:
			return nil
		default:
			v.contactWanted.Fire()
		}
		select {
		case <-progress:
		case <-ctx.Done():
			return cause
		}
	}
}

// BeforeTheCluster reports whether there is no API, or there has been none since this server was installed.
func (v *View) BeforeTheCluster() bool {
	c := v.contact.Load()
	return v.API == nil || (c != nil && c.unreachable && !v.reached.Load() && !v.nodes.listed.Load())
}

// Synced reports whether this run has seen the cluster.
func (v *View) Synced() bool { return v.API != nil && v.factsRead.Load() && v.nodes.listed.Load() }

// Settled returns nil if the view is as good as it can get: synced, or the API is out of reach.
// An API that answers but forbids is a fault in the set-up, and must not switch a check off.
func (v *View) Settled() error {
	c, factsErr := v.contact.Load(), v.factsErr.Load()
	switch {
	case c != nil && c.shutOut:
		return c.err
	case v.API == nil || v.Synced() || (c != nil && c.unreachable):
		return nil
	case factsErr != nil && *factsErr != nil:
		return *factsErr
	}
	return errors.New("the Nodes have not been listed yet")
}

// Wait gives a server that has just started a moment to settle.
func (v *View) Wait(ctx context.Context) error {
	for deadline := time.Now().Add(settleTimeout); ; {
		err := v.Settled()
		if err == nil {
			return nil
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return refusal.New(refusal.ClusterUnavailable, "the server cannot read the cluster's Nodes yet").Because(err)
		}
		time.Sleep(25 * time.Millisecond)
	}
}
