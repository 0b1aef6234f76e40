package rollout

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// These are the same as in deploy/metrics-server-values.yaml.
const (
	bundleVolume, bundleDir = "kubelet-ca-bundle", "/etc/metrics-server/kubelet-ca"
	tlsVolume, tlsDir       = "kubelet-ca-tls", "/etc/metrics-server/tls"
)

// chartVolume is in the metrics-server that the chart runs.
const chartVolume = "kubelet-ca"

// A metricsEdit is how metrics-server should be set up.
type metricsEdit struct {
	verify bool
	// useBundle and tlsSecret are for what it does not already get in some other way.
	useBundle bool
	tlsSecret string
}

func metricsServerIn(template *corev1.PodTemplateSpec, namespace string) fleet.Program {
	return fleet.ProgramIn(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace}, Spec: template.Spec}, fleet.MetricsServer)
}

func hasVolume(spec *corev1.PodSpec, name string) bool {
	return slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })
}

// apply changes nothing the second time.
func (e metricsEdit) apply(template *corev1.PodTemplateSpec) {
	program := metricsServerIn(template, "")
	spec, c := &template.Spec, program.Container()
	drop := func(flag string) {
		is := func(word string) bool {
			name, _, _ := strings.Cut(word, "=")
			return strings.ReplaceAll(name, "_", "-") == "--"+flag
		}
		c.Command, c.Args = slices.DeleteFunc(c.Command, is), slices.DeleteFunc(c.Args, is)
	}
	mount := func(name, dir string, source corev1.VolumeSource, flags ...string) {
		if !hasVolume(spec, name) {
			spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
			c.VolumeMounts, c.Args = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: dir, ReadOnly: true}), append(c.Args, flags...)
		}
	}
	unmount := func(name string, flags ...string) {
		for _, flag := range flags {
			drop(flag)
		}
		spec.Volumes = slices.DeleteFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == name })
	}
	if !e.verify {
		unmount(bundleVolume, fleet.CAFlag) // it refuses to start with both flags
		if hasVolume(spec, tlsVolume) {
			unmount(tlsVolume, "tls-cert-file", "tls-private-key-file")
		}
		if program.Verifies() {
			drop(fleet.InsecureFlag)
			c.Args = append(c.Args, "--"+fleet.InsecureFlag)
		}
		return
	}
	if !program.Verifies() {
		drop(fleet.InsecureFlag)
	}
	if e.useBundle && program.Flag(fleet.CAFlag) == "" {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: serverconfig.BundleName}}
		mount(bundleVolume, bundleDir, corev1.VolumeSource{ConfigMap: source}, "--"+fleet.CAFlag+"="+bundleDir+"/"+serverconfig.BundleKey)
	}
	if e.tlsSecret != "" && program.Flag("tls-cert-file") == "" {
		mount(tlsVolume, tlsDir, corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: e.tlsSecret}},
			"--tls-cert-file="+tlsDir+"/tls.crt", "--tls-private-key-file="+tlsDir+"/tls.key")
	}
}

// describe returns the exact difference between two set-ups, or "".
func describe(before, after fleet.Program) string {
	parts := func(p fleet.Program) []string {
		all := slices.Concat(p.Container().Command, p.Container().Args)
		for _, v := range p.Pod.Spec.Volumes {
			switch {
			case v.Name == bundleVolume && v.ConfigMap != nil:
				all = append(all, "the ConfigMap "+v.ConfigMap.Name+" at "+bundleDir)
			case v.Name == tlsVolume && v.Secret != nil:
				all = append(all, "the Secret "+v.Secret.SecretName+" at "+tlsDir)
			}
		}
		return all
	}
	var said []string
	onlyIn := func(verb string, some, others []string) {
		if some = slices.DeleteFunc(some, func(part string) bool { return slices.Contains(others, part) }); len(some) > 0 {
			said = append(said, verb+" "+strings.Join(some, ", "))
		}
	}
	onlyIn("remove", parts(before), parts(after))
	onlyIn("add", parts(after), parts(before))
	return strings.Join(said, "; ")
}

func (r *Rollout) planMetricsServer(ctx context.Context, plan *Plan, roots []*x509.Certificate, on bool) error {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.MetricsServer)
	if err != nil {
		plan.leave("metrics-server: %v", err)
		return nil
	}
	api, apiErr := kube.GetAPIService(ctx, r.Dynamic, kube.MetricsAPI)
	// A worker can delete a Pod that it runs, or report it as ended.
	if len(programs) == 0 && apiErr == nil {
		plan.leave("metrics-server, whose Service %s has no Pod; run this again when it has one, or delete the APIService %s", api.Service, kube.MetricsAPI)
		return nil
	} else if len(programs) == 0 {
		plan.note("There is no metrics-server to change")
		return nil
	}
	running := fleet.Newest(programs)
	byHand := map[bool]string{true: "once `kubelet-ca doctor` says yes, remove --", false: "add --"}[on] + fleet.InsecureFlag
	d, err := r.deploymentOf(ctx, running.Pod)
	if problem := cmp.Or(running.Unreadable, err); errors.Is(err, errNoDeployment) || running.Unreadable != nil {
		if running.Verifies() != on || running.Unreadable != nil {
			plan.leave("%s, since %v; %s", running, problem, byHand)
		}
		return nil
	} else if err != nil {
		return err
	}
	if apiErr != nil && !apierrors.IsNotFound(apiErr) {
		return apiErr
	}
	_, bundleErr := bundle.Published(ctx, r.Client, d.Namespace)
	edit, template := metricsEdit{verify: on, useBundle: bundleErr == nil, tlsSecret: r.MetricsSecret(ctx, api.Service)}, d.Spec.Template.DeepCopy()
	edit.apply(template)
	before, after := metricsServerIn(&d.Spec.Template, d.Namespace), metricsServerIn(template, d.Namespace)
	name, change := "the Deployment "+d.Namespace+"/"+d.Name, describe(before, after)
	flipAPI := api.Service != "" && api.Insecure == on && (hasVolume(&template.Spec, tlsVolume) || hasVolume(&d.Spec.Template.Spec, tlsVolume))
	switch keeper := keeperOf(&d.ObjectMeta); {
	case !on && before.Flag(fleet.CAFlag) != "" && !strings.HasPrefix(before.Flag(fleet.CAFlag), bundleDir):
		plan.leave("%s, whose --%s is your own; remove that, and %s", name, fleet.CAFlag, byHand)
		return nil
	case !on && keeper != "" && hasVolume(&d.Spec.Template.Spec, chartVolume):
		plan.leave("%s, which the kubelet-ca chart runs and which always verifies; set metricsServer.enabled=false, and install your own if you need one", name)
		return nil
	case after.Verifies() != on || after.Unreadable != nil || (hasVolume(&template.Spec, tlsVolume) && after.Flag("tls-cert-file") == ""):
		plan.leave("%s, whose flags cannot be edited one by one; %s", name, byHand)
		return nil
	case keeper != "" && (change != "" || flipAPI):
		if flipAPI {
			change = strings.TrimPrefix(fmt.Sprintf("%s; give the APIService insecureSkipTLSVerify: %t", change, !on), "; ")
		}
		say, when := plan.note, ""
		if before.Verifies() != on {
			say = plan.leave
		}
		if on {
			when = ", once `kubelet-ca doctor` says yes"
		}
		say("%s belongs to %s, so make this change there%s: %s", name, keeper, when, change)
		return nil
	}
	// kube-apiserver may verify metrics-server only while all its Pods serve our certificate.
	if flipAPI && !on {
		plan.add(func(ctx context.Context) error { return r.verifyMetricsAPI(ctx, nil) }, "Stop kube-apiserver verifying metrics-server")
		plan.writes("the APIService " + kube.MetricsAPI + ": insecureSkipTLSVerify: true, and no caBundle")
	}
	rolled := change == "" && (rolledOut(d) || keeperOf(&d.ObjectMeta) != "")
	if !rolled {
		plan.add(func(ctx context.Context) (err error) {
			if on {
				err = r.gate(ctx, plan, after, nil)
			}
			if err == nil {
				err = r.rollOrPutBack(ctx, d, edit)
			}
			rolled = err == nil
			return err
		}, "Roll %s: %s", name, cmp.Or(change, "wait for its new Pods"))
	}
	if flipAPI && on {
		plan.add(func(ctx context.Context) error {
			if !rolled {
				return errLeft
			}
			return r.verifyMetricsAPIOrPutBack(ctx, roots)
		}, "Have kube-apiserver verify metrics-server")
		plan.writes("the APIService " + kube.MetricsAPI + ": insecureSkipTLSVerify: false, and the published bundle as caBundle")
	}
	return nil
}

func (r *Rollout) rollOrPutBack(ctx context.Context, d *appsv1.Deployment, edit metricsEdit) error {
	failure := r.roll(ctx, d, edit.apply)
	if failure == nil || ctx.Err() != nil {
		return failure
	}
	if err := r.roll(ctx, d, func(template *corev1.PodTemplateSpec) { *template = d.Spec.Template }); err != nil {
		return errors.Join(failure, fmt.Errorf("putting it back: %w", err))
	}
	return fmt.Errorf("metrics-server was put back as it was: %w", failure)
}

func (r *Rollout) verifyMetricsAPIOrPutBack(ctx context.Context, roots []*x509.Certificate) error {
	if err := r.verifyMetricsAPI(ctx, roots); err != nil {
		return err
	}
	// The first answers may come before kube-apiserver has seen the change.
	answers, metrics := 0, schema.GroupVersionResource{Group: "metrics.k8s.io", Version: "v1beta1", Resource: "nodes"}
	failure := r.persist(ctx, min(r.Timeout, patience), func() error {
		if _, err := r.Dynamic.Resource(metrics).List(ctx, metav1.ListOptions{}); err != nil {
			answers = 0
			return err
		}
		if answers++; answers < 4 {
			return errors.New("it answered only now and then")
		}
		return nil
	})
	if failure == nil || ctx.Err() != nil {
		return failure
	}
	return errors.Join(fmt.Errorf("kube-apiserver could not verify metrics-server, so the APIService goes back to how it was: %w", failure), r.verifyMetricsAPI(ctx, nil))
}

// verifyMetricsAPI has kube-apiserver verify metrics-server against roots, or with none, not at all. The server then keeps them current.
func (r *Rollout) verifyMetricsAPI(ctx context.Context, roots []*x509.Certificate) error {
	var patch struct {
		Spec struct {
			Insecure bool   `json:"insecureSkipTLSVerify"`
			CABundle []byte `json:"caBundle"`
		} `json:"spec"`
	}
	if patch.Spec.Insecure = roots == nil; roots != nil {
		patch.Spec.CABundle = pkiutil.EncodeCertificates(roots...)
	}
	encoded, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return r.persist(ctx, r.Timeout, func() error {
		_, err := r.Dynamic.Resource(kube.APIServices()).Patch(ctx, kube.MetricsAPI, types.MergePatchType, encoded, metav1.PatchOptions{})
		return err
	})
}
