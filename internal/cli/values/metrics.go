package values

import (
	"context"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
)

func (p *Proposal) proposeMetrics(ctx context.Context, cluster *doctor.Cluster) error {
	found, _ := fleet.FindMetrics(ctx, cluster.Client, cluster.Dynamic) // without its Pods, the APIService says enough
	if found.Adapter != "" && len(found.Programs) == 0 {
		p.top = append(p.top, comment("%s serves the metrics API, and dials no kubelet, so there is no metrics-server to set up.", found.Adapter))
		return nil
	}
	api, err := kube.GetAPIService(ctx, cluster.Dynamic, kube.MetricsAPI)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	// The chart's own is told by the role that only it has.
	_, roleErr := cluster.Client.RbacV1().ClusterRoles().Get(ctx, "kubelet-ca-metrics-server", metav1.GetOptions{})
	switch namespace, _, _ := strings.Cut(api.Service, "/"); {
	case p.keyless && roleErr == nil:
		p.miss(&p.top, "the chart's metrics-server needs a CA, so replace it with metrics-server's own chart first")
	case p.keyless && err != nil:
		p.top = append(p.top, comment("The cluster has no metrics-server. Install its own chart after `kubelet-ca enable`, with no --kubelet-insecure-tls."))
	case roleErr == nil:
		p.top = append(p.top, comment("The chart already runs metrics-server."), "metricsServer:", "  enabled: true")
	case err != nil:
		p.top = append(p.top, comment("The cluster has no metrics-server, so the chart runs one. It is ready once `kubelet-ca enable` has run."), "metricsServer:", "  enabled: true")
	case namespace != "":
		if namespace != cluster.Namespace {
			p.bundle = append(p.bundle, comment("metrics-server's namespace."), "namespaces: "+value([]string{namespace}))
		}
		// Only the export adds it, along with the change to metrics-server's own files that uses it.
		if secret := cluster.MetricsSecret(ctx, api.Service); secret != "" && !api.Insecure {
			if p.keyless {
				p.miss(&p.top, "metrics-server serves the Secret %s, which needs a CA to renew, so give it a certificate from another issuer first", secret)
				return nil
			}
			p.top = append(p.top, comment("The certificate that your metrics-server already serves."),
				"addons:", "  - {service: "+value(api.Service)+", secret: "+value(secret)+", apiService: "+kube.MetricsAPI+"}")
		}
	}
	return nil
}
