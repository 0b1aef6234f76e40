package doctor

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	clusterCAFile    = "/etc/kubernetes/pki/ca.crt"
	serviceAccountCA = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
	kopsFix          = "kOps needs no kubelet-ca. In `kops edit cluster`, set spec.metricsServer.insecure: false and spec.certManager.enabled: true"
)

// checkMetricsServer works out how it would dial and verify, which is how the kubelets are then judged.
func (e *exam) checkMetricsServer(ctx context.Context, c *check) error {
	e.trust, e.trustErr = e.bundleOrClusterCA(ctx)
	programs, err := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.MetricsServer)
	if err != nil {
		return err
	}
	if len(programs) == 0 {
		if service, err := kube.GetAPIService(ctx, e.Dynamic, kube.MetricsAPI); err == nil {
			return fmt.Errorf("its Service %s has no Pod, so its flags cannot be read", service.Service)
		}
		c.skip("it has no Pod, so kubelets are judged as its own manifest would dial them")
		return nil
	}
	program := fleet.Newest(programs)
	if program.Unreadable != nil {
		return fmt.Errorf("%s: %w", program, program.Unreadable)
	}
	e.metricsServer, e.route = &program, program.Route()
	if selector := program.NodeSelector(); selector != "" {
		if e.scraped, err = fleet.Select(ctx, e.Client, selector); err != nil {
			return fmt.Errorf("its --node-selector: %w", err)
		}
	}
	if program.Enabled(fleet.PlainHTTPFlag) {
		c.add(fail, "remove that flag, and any --kubelet-port", "%s has --%s, so it uses no TLS at all", program, fleet.PlainHTTPFlag)
	}
	if why := fleet.Stuck(program.Pod); why != "" {
		c.add(notRun, "kubectl -n "+program.Pod.Namespace+" describe pod "+program.Pod.Name, "%s does not run: %s", program, why)
	}
	if e.Roots == nil {
		if e.trust, e.trustErr = e.trustOf(ctx, program, e.replicas); e.trustErr != nil {
			return e.trustErr
		}
	}
	verb := "verifies kubelets against"
	if !program.Verifies() {
		verb = "has --kubelet-insecure-tls; without it, it would trust"
	}
	c.summarize("%s %s %s, and prefers %v", program, verb, e.trust.name, e.route.Preference)
	if e.kops() && !program.Verifies() {
		c.add(warn, kopsFix, "kOps manages this add-on, and would undo an edit")
	}
	if e.installed() && program.CAOrigin().ConfigMap != serverconfig.BundleName {
		c.add(warn, "run `kubelet-ca enable`, or mount the ConfigMap "+serverconfig.BundleName+" and name its ca.crt in --"+fleet.CAFlag,
			"it does not read the published bundle, so after a CA rotation it depends on cross certificates")
	}
	return nil
}

func (c *Cluster) trustOf(ctx context.Context, program fleet.Program, replicas []replica.Status) (trust, error) {
	file, origin := program.Flag(fleet.CAFlag), program.CAOrigin()
	switch {
	case file == "" && program.Component == fleet.MetricsServer && program.Flag("kubeconfig") != "":
		file = "the CA in " + program.Flag("kubeconfig")
	case origin.ConfigMap != "":
		roots, err := bundle.ConfigMapCertificates(ctx, c.Client, program.Pod.Namespace, origin.ConfigMap, origin.Key)
		if origin.ConfigMap == "kube-root-ca.crt" && origin.Key == "ca.crt" {
			return c.clusterCA(ctx)
		}
		return trust{roots, "the ConfigMap " + origin.ConfigMap}, err
	case bundle.PlaceOf(program, replicas) == bundle.HostFile:
		return c.bundleOrClusterCA(ctx)
	case file == "", file == serviceAccountCA, origin.HostPath == clusterCAFile:
		return c.clusterCA(ctx)
	case file == program.Flag("client-ca-file") && program.Component == fleet.APIServer:
		roots, err := c.ClientCAs(ctx)
		return trust{roots, "its client CA"}, err
	}
	return trust{}, fmt.Errorf("%s trusts %s, which cannot be read from here; give a copy as --ca-file", program, file)
}

// trustsRetiredCA finds a verifier that retiring the cluster CA has not reached, and no restart will.
func (e *exam) trustsRetiredCA(ctx context.Context, program fleet.Program) bool {
	if program.CAOrigin().HostPath != clusterCAFile {
		return false
	}
	published, bundleErr := bundle.Published(ctx, e.Client, e.Namespace)
	own, err := e.clusterCA(ctx)
	return bundleErr == nil && err == nil && !slices.ContainsFunc(published, func(ca *x509.Certificate) bool { return pkiutil.SameKey(ca.PublicKey, own.roots[0].PublicKey) })
}

// ClientCAs returns what kube-apiserver has in its --client-ca-file, which it publishes.
func (c *Cluster) ClientCAs(ctx context.Context) ([]*x509.Certificate, error) {
	return bundle.ConfigMapCertificates(ctx, c.Client, metav1.NamespaceSystem, "extension-apiserver-authentication", "client-ca-file")
}

// trustsOtherClientCAs finds a kube-apiserver that would take a certificate from a CA for users as a kubelet's.
func (e *exam) trustsOtherClientCAs(ctx context.Context, program fleet.Program) bool {
	if program.Flag(fleet.CAFlag) != program.Flag("client-ca-file") {
		return false
	}
	published, bundleErr := bundle.Published(ctx, e.Client, e.Namespace)
	clientCAs, err := e.ClientCAs(ctx)
	return bundleErr == nil && err == nil && probe.FirstOutside(clientCAs, published) != nil
}

func (e *exam) checkAPIServer(ctx context.Context, c *check) error {
	programs, err := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.APIServer)
	if err != nil {
		return err
	}
	if len(programs) == 0 {
		return errors.New("it has no Pod on a control-plane Node, so its flags cannot be read")
	}
	for _, program := range programs {
		switch {
		case program.Unreadable != nil:
			return fmt.Errorf("%s: %w", program, program.Unreadable)
		case !program.Verifies():
			c.add(warn, "once every kubelet is ok, `kubelet-ca enable`", "%s verifies no kubelet on `logs` and `exec`", program)
		case e.trustsRetiredCA(ctx, program):
			c.add(warn, "point it at the bundle (docs/rotation.md)", "%s reads the cluster CA's file, so it trusts that CA, which is not in the bundle", program)
		case e.trustsOtherClientCAs(ctx, program):
			c.add(warn, "point it at the bundle (docs/rotation.md)", "%s verifies kubelets against its --client-ca-file, which has a CA that is not in the bundle", program)
		case bundle.HostFileOf(program, e.replicas).LoadedSince(program.Started()) == bundle.NotLoaded: // up to 1.35, it never rereads
			const stale = "%s started before the bundle on its host was last written, "
			if broken := e.brokenLogs(ctx, program, len(programs) == 1); broken != "" {
				c.add(fail, restartVerifiers, stale+"and %s", program, broken)
			} else {
				c.add(warn, restartVerifiers, stale+"so it may reject kubelets or trust a retired CA", program)
			}
		}
	}
	if slices.ContainsFunc(programs, func(p fleet.Program) bool { return !p.Verifies() }) {
		return nil
	}
	// Its CA and its choice of address are its own, so metrics-server's verdicts do not carry over. Nor do another host's.
	tried := map[string]bool{}
	for _, program := range programs {
		trusted, err := e.trustOf(ctx, program, e.replicas)
		if e.Roots != nil {
			trusted, err = trust{e.Roots, "--ca-file"}, nil
		}
		if err := cmp.Or(err, e.nodesErr); err != nil {
			return err
		}
		settings := fmt.Sprint(trusted.name, program.Route())
		if tried[settings] {
			continue
		}
		tried[settings] = true
		reports, err := e.Probe(ctx, e.nodes, program.Route(), trusted.roots)
		if err != nil {
			return err
		}
		if failing := slices.DeleteFunc(reports, func(r NodeReport) bool { return r.Verdict == probe.OK || r.leaving }); len(failing) > 0 {
			c.add(warn, "mend those kubelets, or its --"+fleet.CAFlag+" and --kubelet-preferred-address-types",
				"through %s, `logs` and `exec` would fail on %s: %s", program, namesOf(failing), failing[0].Detail)
		}
		c.summarize("it verifies kubelets against %s", trusted.name)
	}
	return nil
}

const restartVerifiers = "restart it: `kubelet-ca restart-verifiers`"

// beyondClusterCA returns the kubelets that verify, but not for someone who trusts only the cluster CA.
func (e *exam) beyondClusterCA(ctx context.Context) ([]NodeReport, error) {
	first, err := e.clusterCA(ctx)
	return slices.DeleteFunc(slices.Clone(e.reports), func(r NodeReport) bool {
		return r.Verdict != probe.OK || pkiutil.Verify(r.chain, first.roots, x509.ExtKeyUsageServerAuth, e.now) == nil
	}), err
}

// checkBundleRead looks for a metrics-server that read the bundle before it last changed. Up to 0.8 it never rereads.
func (e *exam) checkBundleRead(ctx context.Context, c *check) error {
	program := e.metricsServer
	if program == nil || !program.Verifies() || program.Started().IsZero() || bundle.PlaceOf(*program, e.replicas) != bundle.ConfigMap {
		return nil
	}
	if read, err := bundle.CopyReadBy(ctx, e.Client, *program, e.replicas); err != nil || read.LoadedSince(program.Started()) != bundle.NotLoaded {
		return err
	}
	beyond, err := e.beyondClusterCA(ctx)
	if err != nil {
		return err
	}
	if len(beyond) > 0 {
		c.add(fail, restartVerifiers, "%s started before the bundle changed, and may not know the CA that kubelets now have", program)
	} else {
		c.add(warn, restartVerifiers, "%s started before the bundle changed, so it relies on cross certificates and may trust a retired CA", program)
	}
	return nil
}

func (e *exam) checkAPIService(ctx context.Context, c *check) error {
	service, err := kube.GetAPIService(ctx, e.Dynamic, kube.MetricsAPI)
	if apierrors.IsNotFound(err) {
		c.skip("there is no APIService " + kube.MetricsAPI)
		return nil
	}
	if err != nil {
		return err
	}
	fix := "add the addons that `kubelet-ca values` prints to the chart's values, then run `kubelet-ca enable`"
	if e.kops() {
		fix = kopsFix
	}
	if service.Insecure {
		c.add(warn, fix, "%s has insecureSkipTLSVerify, so kube-apiserver does not verify metrics-server", kube.MetricsAPI)
	}
	if service.Unavailable != "" {
		c.add(warn, "kubectl describe apiservice "+kube.MetricsAPI, "kube-apiserver cannot reach metrics-server: %s", service.Unavailable)
	}
	if c.Result == pass {
		c.summarize("kube-apiserver verifies metrics-server")
	}
	return nil
}
