package rollout

import (
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
)

// planMetricsAPI stops kube-apiserver verifying metrics-server, where that has broken the metrics API or the owner's next apply would.
//
// The API server refuses insecureSkipTLSVerify beside a caBundle. So while it has one that the owner's files lack,
// an apply of those files takes metrics-server's certificate away, and cannot turn the verification off.
// The decision rests on the Deployment, which no node writes, and never on how a call has gone.
func (r *Rollout) planMetricsAPI(ctx context.Context, plan *Plan, m *metricsServer, on bool) {
	if m.API == nil || m.isTheCharts() {
		return
	}
	if m.API.Insecure {
		if on {
			plan.leaveOpen("kube-apiserver does not verify metrics-server, which only a change to metrics-server's own files can keep up; %s", plan.certificateAdvice())
		}
		return
	}
	var why string
	switch {
	case m.program.SignsItsOwn():
		why = "it makes its own certificate, so the metrics API cannot work"
	case m.deployment == nil:
		return
	case hasStrayCertificate(m.deployment):
		why = "applying its manifest again would break the metrics API"
	case !r.hasUndeclaredCABundle(ctx, m):
		return
	case on:
		plan.leaveOpen("going back to earlier files of metrics-server's would break the metrics API, since its APIService has a caBundle that they cannot remove; %s", exportAdvice)
		return
	default:
		why = "its earlier files cannot be applied while the APIService has a caBundle"
	}
	plan.add(func(ctx context.Context) error {
		if err := r.skipVerification(ctx); err != nil {
			return err
		}
		// It may be waiting for a later step.
		if !slices.ContainsFunc(m.Programs, settled) {
			return nil
		}
		return r.awaitMetrics(ctx, nil)
	}, "Stop kube-apiserver verifying metrics-server, since %s", why)
	plan.writes("the APIService " + kube.MetricsAPI + ": insecureSkipTLSVerify: true, and no caBundle")
	if on {
		plan.leaveOpen("kube-apiserver's connection to metrics-server; %s", plan.certificateAdvice())
	}
}

// hasUndeclaredCABundle reports whether only the servers have written the APIService's caBundle. The export puts it in the owner's files too.
func (r *Rollout) hasUndeclaredCABundle(ctx context.Context, m *metricsServer) bool {
	secret := m.program.ServedSecret()
	ours := hasVolume(m.deployment, tlsVolume) || secret == r.MetricsSecret(ctx, m.API.Service)
	return secret != "" && ours && m.deployment.Annotations[owner.VerifiesMark] == ""
}

func (r *Rollout) skipVerification(ctx context.Context) error {
	services := r.Dynamic.Resource(kube.APIServices())
	patch := func(patch []byte) error {
		_, err := services.Patch(ctx, kube.MetricsAPI, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}
	return r.persist(ctx, r.Timeout, func() error {
		before, err := services.Get(ctx, kube.MetricsAPI, metav1.GetOptions{})
		if err != nil {
			return err
		}
		write := func() error { return patch([]byte(`{"spec": {"insecureSkipTLSVerify": true, "caBundle": null}}`)) }
		return owner.AsGuest(before, write, patch)
	})
}

// certificateAdvice says how metrics-server gets a certificate that kube-apiserver can verify.
func (p *Plan) certificateAdvice() string {
	if p.keyless {
		return "a certificate for it needs a CA, and the servers only approve, so get one from another issuer"
	}
	return exportAdvice
}
