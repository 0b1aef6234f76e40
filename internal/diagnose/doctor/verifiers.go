package doctor

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	clusterCAFile = "/etc/kubernetes/pki/ca.crt"
	kopsFix       = "kOps needs no kubelet-ca. In `kops edit cluster`, set spec.metricsServer.insecure: false and spec.certManager.enabled: true"
)

// checkMetricsServer works out how it would dial and verify, which is how the kubelets are then judged.
func (e *exam) checkMetricsServer(ctx context.Context, c *check) error {
	e.trust, e.trustErr = e.bundleOrClusterCA(ctx)
	programs, err := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.MetricsServer)
	if err != nil {
		return err
	}
	if len(programs) == 0 {
		c.skip("it has no Pod, so kubelets are judged as its own manifest would dial them")
		return nil
	}
	// In a rollout, the newest Pod has the flags that will stay.
	program := slices.MaxFunc(programs, func(a, b fleet.Program) int { return a.Pod.CreationTimestamp.Compare(b.Pod.CreationTimestamp.Time) })
	e.metricsServer = &program
	edit := "kubectl -n " + program.Pod.Namespace + " edit deployment metrics-server"
	if e.preference, err = program.Preference(); err != nil {
		c.add(fail, edit, "%s: %v", program, err)
	}
	if !program.Enabled("kubelet-use-node-status-port") {
		e.port = fleet.DefaultKubeletPort
		if value, set := program.Flag("kubelet-port"); set {
			e.port, _ = strconv.Atoi(value)
		}
	}
	if e.Roots == nil {
		if e.trust, e.trustErr = e.trustOf(ctx, program); e.trustErr != nil {
			return e.trustErr
		}
	}
	verb := "verifies kubelets against"
	if !program.Verifies() {
		verb = "has --kubelet-insecure-tls; without it, it would trust"
	}
	c.summarize("%s %s %s, and prefers %v", program, verb, e.trust.name, e.preference)
	if e.kops() && !program.Verifies() {
		c.add(warn, kopsFix, "kOps manages this add-on, and would undo an edit")
	}
	if e.installed() && program.CAOrigin().ConfigMap != serverconfig.BundleName {
		c.add(warn, "mount the ConfigMap "+serverconfig.BundleName+", and name its ca.crt in --"+fleet.CAFlag+" (deploy/metrics-server-values.yaml)",
			"it does not read the published bundle, so after a CA rotation it depends on cross certificates")
	}
	return nil
}

func (e *exam) trustOf(ctx context.Context, program fleet.Program) (trust, error) {
	file, set := program.Flag(fleet.CAFlag)
	origin := program.CAOrigin()
	switch {
	case !set || strings.HasSuffix(file, "/secrets/kubernetes.io/serviceaccount/ca.crt"):
		return e.clusterCA(ctx)
	case origin.ConfigMap != "":
		roots, err := bundle.ConfigMapCertificates(ctx, e.Client, program.Pod.Namespace, origin.ConfigMap, origin.Key)
		return trust{roots, "the ConfigMap " + origin.ConfigMap}, err
	case bundle.PlaceOf(program, e.replicas) == bundle.HostFile:
		return e.bundleOrClusterCA(ctx)
	case origin.HostPath == clusterCAFile:
		return e.clusterCA(ctx)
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

func (e *exam) checkAPIServer(ctx context.Context, c *check) error {
	programs, err := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.APIServer)
	if err != nil {
		return err
	}
	if len(programs) == 0 {
		return errors.New("it has no Pod whose flags could be read")
	}
	for _, program := range programs {
		if !program.Verifies() {
			c.add(warn, "once every kubelet is ok, set --"+fleet.CAFlag+" (docs/install-kubeadm.md)", "%s verifies no kubelet on `logs` and `exec`", program)
		} else if e.trustsRetiredCA(ctx, program) {
			c.add(warn, "point it at the bundle (docs/rotation.md)", "%s reads the cluster CA's file, so it trusts that CA, which is not in the bundle", program)
		} else if bundle.HostFileOf(program, e.replicas).LoadedSince(program.Started()) == bundle.NotLoaded { // up to 1.35, it never rereads
			c.add(warn, "on "+program.Pod.Spec.NodeName+", run `pkill -KILL --exact kube-apiserver`, and the kubelet starts it again",
				"%s started before the bundle on its host was last written, so it may reject kubelets or trust a retired CA", program)
		}
	}
	if slices.ContainsFunc(programs, func(p fleet.Program) bool { return !p.Verifies() }) {
		return nil
	}
	// Its CA and its choice of address are its own, so metrics-server's verdicts do not carry over. Nor do another host's.
	tried := map[string]bool{}
	for _, program := range programs {
		trusted, err := e.trustOf(ctx, program)
		if e.Roots != nil {
			trusted, err = trust{e.Roots, "--ca-file"}, nil
		}
		preference, preferenceErr := program.Preference()
		if err := cmp.Or(err, preferenceErr, e.nodesErr); err != nil {
			return err
		}
		settings := fmt.Sprint(trusted.name, preference)
		if tried[settings] {
			continue
		}
		tried[settings] = true
		reports, err := e.probe(ctx, e.nodes, preference, trusted)
		if err != nil {
			return err
		}
		if failing := slices.DeleteFunc(reports, func(r NodeReport) bool { return r.Verdict == probe.OK }); len(failing) > 0 {
			c.add(warn, "mend those kubelets, or its --"+fleet.CAFlag+" and --kubelet-preferred-address-types",
				"through %s, `logs` and `exec` would fail on %s: %s", program, namesOf(failing), failing[0].Detail)
		}
		c.summarize("it verifies kubelets against %s", trusted.name)
	}
	return nil
}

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
	restart := "kubectl -n " + program.Pod.Namespace + " rollout restart deployment metrics-server"
	if len(beyond) > 0 {
		c.add(fail, restart, "%s started before the bundle changed, and may not know the CA that kubelets now have", program)
	} else {
		c.add(warn, restart, "%s started before the bundle changed, so it relies on cross certificates and may trust a retired CA", program)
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
	fix := "use the chart's metricsServer.enabled, or deploy/metrics-server-values.yaml"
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
