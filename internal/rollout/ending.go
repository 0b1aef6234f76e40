package rollout

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// caBundleLag is longer than the servers keep a retired CA in an APIService.
const caBundleLag = 6 * time.Minute

// Finish ends a rotation: it has every verifier drop the retired CAs, and fails if one may still trust any.
// current is the bundle, and revision the keyset's, after the retirement.
func (c *Clearer) Finish(ctx context.Context, current []*x509.Certificate, revision uint64) error {
	err := c.persist(ctx, c.Timeout, func() error { return c.isPublished(ctx, current, revision) })
	if err != nil {
		return err
	}
	plan, err := c.carryOut(ctx, c.PlanRestarts)
	if err != nil {
		return err
	}
	monitors, err := c.monitorsOffTheBundle(ctx)
	if err != nil {
		return err
	}
	if still := slices.Concat(plan.Left, plan.Open, monitors); len(still) > 0 {
		return errors.New(strings.Join(still, ". "))
	}
	return c.persist(ctx, caBundleLag, func() error { return c.isOutOfAPIService(ctx, current) })
}

// isPublished returns nil once a verifier that restarts would read the current bundle.
func (c *Clearer) isPublished(ctx context.Context, current []*x509.Certificate, revision uint64) error {
	replicas, err := replica.Leases{Client: c.Client, Namespace: c.Namespace}.Live(ctx)
	if err != nil {
		return err
	}
	for _, server := range replicas {
		if server.Revision < revision || (server.BundleFile != "" && server.BundleWrittenAt.IsZero()) {
			return fmt.Errorf("the server %s has not written the new bundle", server.Name)
		}
	}
	programs, err := fleet.FindPrograms(ctx, c.Client, c.Dynamic, fleet.MetricsServer)
	if err != nil {
		return err
	}
	namespaces := []string{c.Namespace}
	for _, p := range programs {
		if bundle.LocationOf(p, replicas) == bundle.ConfigMap {
			namespaces = append(namespaces, p.Pod.Namespace)
		}
	}
	for _, namespace := range namespaces {
		published, err := bundle.Published(ctx, c.Client, namespace)
		if err != nil {
			return fmt.Errorf("reading the bundle %w", err)
		}
		if other := probe.FirstOutside(published, current); other != nil {
			return fmt.Errorf("the bundle in the namespace %s still has the CA %q", namespace, probe.Name(other.Subject))
		}
	}
	return nil
}

// isOutOfAPIService returns nil once kube-apiserver accepts no retired CA for a metrics-server that has our certificate.
func (c *Clearer) isOutOfAPIService(ctx context.Context, current []*x509.Certificate) error {
	api, err := kube.GetAPIService(ctx, c.Dynamic, kube.MetricsAPI)
	if err != nil || api.Insecure || c.MetricsSecret(ctx, api.Service) == "" {
		return kube.UnlessGone(err)
	}
	trusted, err := pkiutil.ParseCertificates(api.CABundle)
	if err != nil {
		return fmt.Errorf("the caBundle of the APIService %s %w", kube.MetricsAPI, err)
	}
	if other := probe.FirstOutside(trusted, current); other != nil {
		return fmt.Errorf("the APIService %s still has the CA %q", kube.MetricsAPI, probe.Name(other.Subject))
	}
	return nil
}
