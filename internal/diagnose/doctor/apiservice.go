package doctor

import (
	"context"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
)

// checkAPIService looks at how kube-apiserver reaches metrics-server. checkMetricsAPI has tried that.
func (e *exam) checkAPIService(ctx context.Context, c *check) error {
	api := e.metrics.API
	switch {
	case e.metricsErr != nil:
		return e.metricsErr
	case e.hasNoMetricsServer():
		c.skip("no metrics-server serves " + kube.MetricsAPI)
		return nil
	case api == nil:
		c.add(fail, e.reapplyMetrics(), "metrics-server runs, but there is no APIService %s", kube.MetricsAPI).is(noAPIService)
		return nil
	}
	selfSigned := e.metricsServer != nil && e.metricsServer.SignsItsOwn()
	switch {
	case api.Insecure:
		c.add(warn, e.verifyMetricsFix(ctx), "%s has insecureSkipTLSVerify, so kube-apiserver does not verify metrics-server", kube.MetricsAPI).is(apiServiceUnverified)
	case selfSigned:
		// The API answers for as long as an older Pod, with a certificate, still serves it.
		severity := fail
		if e.top.answered {
			severity = warn
		}
		c.add(severity, e.unlessEKS(enable, eksMetricsAPIFix), "%s has kube-apiserver verify %s, which signs its own certificate at each start", kube.MetricsAPI, e.metricsServer).is(signsItsOwn)
	case e.top.rejectsCertificate():
		e.blameCABundle(ctx, c)
	case !e.top.answered:
		c.skip("it asks for verification, but the metrics API gave no answer")
	default:
		c.summarize("kube-apiserver verifies metrics-server")
	}
	return nil
}

// servesOurSecret reports whether metrics-server has its certificate from the servers, which then keep the caBundle.
func (e *exam) servesOurSecret(ctx context.Context) bool {
	secret := e.MetricsSecret(ctx, e.metrics.API.Service)
	return secret != "" && e.metricsServer != nil && e.metricsServer.ServedSecret() == secret
}

func (e *exam) verifyMetricsFix(ctx context.Context) string {
	switch {
	case e.eks:
		return eksMetricsAPIFix
	case e.kops():
		return kopsFix
	case replica.AnyKeyless(e.replicas):
		return "a certificate for metrics-server needs a CA, and the servers only approve; get one from another issuer, and put its CA in the APIService's caBundle"
	// The chart's APIService does not name that field, so applying it again would leave it set.
	case isChartsOwn(e.metricsDeployment) && e.servesOurSecret(ctx):
		return "`kubectl patch apiservice " + kube.MetricsAPI + ` --type merge --patch '{"spec":{"insecureSkipTLSVerify":null}}'` + "`; the leader then writes the caBundle"
	case isChartsOwn(e.metricsDeployment):
		return e.reapplyMetrics()
	}
	return "run " + export + ", and add what it writes to metrics-server's own manifest or values"
}

func (e *exam) blameCABundle(ctx context.Context, c *check) {
	const problem = "the caBundle of " + kube.MetricsAPI + " does not verify metrics-server's certificate"
	switch secret := e.MetricsSecret(ctx, e.metrics.API.Service); {
	case e.servesOurSecret(ctx):
		fix := "wait a minute, since the leader keeps that caBundle. If it lasts, read the leader's log, and stop whatever else writes the caBundle"
		c.add(fail, fix, problem).is(wrongCABundle).follows(noServer)
	case isChartsOwn(e.metricsDeployment):
		c.add(fail, e.reapplyMetrics(), problem).is(wrongCABundle)
	case secret != "":
		c.add(fail, "have metrics-server serve the Secret "+secret+", whose CAs the leader keeps in the caBundle; "+export+" writes that", problem).is(wrongCABundle)
	default:
		c.add(fail, "put the CA that signed that certificate in spec.caBundle, in the file that the APIService comes from", problem).is(wrongCABundle)
	}
}
