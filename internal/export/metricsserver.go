package export

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	bundleVolume, bundleMount = "kubelet-ca-bundle", "/etc/metrics-server/kubelet-ca"
	tlsVolume, tlsMount       = "kubelet-ca-tls", "/etc/metrics-server/tls"
	// chartVolume is in the metrics-server that the kubelet-ca chart runs.
	chartVolume = "kubelet-ca"

	// exportedBundle is the SHA-256 of the caBundle in the owner's files. The APIService cannot tell, since the servers keep it current.
	exportedBundle = "kubelet-ca.internal/exported-bundle"
)

// A metricsServer is a Deployment as it is, and as the owner's files should have it.
type metricsServer struct {
	live, wanted *appsv1.Deployment
	annotations  map[string]string
	// caBundle is nil if the APIService is to stay as it is.
	caBundle []byte
}

func (e *export) addMetricsServer(ctx context.Context) error {
	found, err := fleet.FindMetrics(ctx, e.Cluster.Client, e.Cluster.Dynamic)
	if err != nil {
		return err
	}
	if len(found.Programs) == 0 {
		if found.API != nil && found.Adapter == "" {
			e.note("The metrics API's Service %s has no Pod. Export again when it has one.", code(found.API.Service))
		}
		return nil
	}
	running := fleet.Newest(found.Programs)
	live, err := fleet.DeploymentOf(ctx, e.Cluster.Client, running.Pod)
	if errors.Is(err, fleet.ErrNoDeployment) {
		e.leaveMetricsServer(running, "no Deployment runs it")
		return nil
	}
	if err != nil {
		return err
	}
	before := fleet.MetricsServerOf(live)
	if hasVolume(live, chartVolume) && before.Verifies() && before.CAOrigin().ConfigMap == serverconfig.BundleName {
		return nil
	}

	m := metricsServer{live: live, wanted: live.DeepCopy(), annotations: map[string]string{owner.VerifiesMark: "true"}}
	m.verifyKubelets()
	after := fleet.MetricsServerOf(m.wanted)
	// If a shell starts it, a flag in the args does not reach it.
	if after.Unreadable != nil || !after.Verifies() || after.Flag(fleet.CAFlag) == "" {
		e.leaveMetricsServer(before, "its flags cannot be edited one by one")
		return nil
	}
	if after.CAOrigin().ConfigMap == serverconfig.BundleName {
		e.needBundleIn(live.Namespace)
	} else {
		e.note("metrics-server keeps your own `--%s`. That file must have the CAs of `kubelet-ca ca bundle`, also after a rotation.", fleet.CAFlag)
	}
	if found.API != nil {
		if err := e.verifyMetricsServer(ctx, &m, found.API); err != nil {
			return err
		}
	}
	if m.isApplied() && (m.caBundle == nil || !found.API.Insecure) {
		return nil
	}
	return e.addMetricsServerStep(ctx, &m)
}

func (e *export) leaveMetricsServer(p fleet.Program, why string) {
	if p.Unreadable != nil || !p.Verifies() {
		e.note("There is no file for the metrics-server %s, since %s. When `kubelet-ca doctor` says yes, have it dial kubelets over TLS, without `--%s`.", code(p.String()), why, fleet.InsecureFlag)
	}
}

// verifyMetricsServer adds the hop from kube-apiserver, unless metrics-server has a certificate of its owner's.
func (e *export) verifyMetricsServer(ctx context.Context, m *metricsServer, api *kube.APIService) error {
	before := fleet.MetricsServerOf(m.live)
	secret := e.Cluster.MetricsSecret(ctx, api.Service)
	if hasVolume(m.live, tlsVolume) {
		secret = cmp.Or(before.ServedSecret(), secret)
	}
	secret = cmp.Or(secret, "metrics-server-tls")
	taken, err := e.isAnothers(ctx, m.live.Namespace, secret)
	if err != nil {
		return err
	}
	switch {
	case e.Keyless && before.SignsItsOwn():
		e.note("kube-apiserver cannot verify metrics-server yet. A certificate for it needs a CA, and the servers only approve, so get one from another issuer, such as cert-manager.")
		return nil
	case !before.SignsItsOwn() && (taken || before.ServedSecret() != secret):
		e.chart.leaveMetricsAPI()
		if api.Insecure {
			e.note("metrics-server keeps the certificate that you gave it, and kube-apiserver does not verify that yet. In your APIService, put the CA that signed it in `caBundle`, "+
				"and set `insecureSkipTLSVerify: false`. The certificate must have the name %s.", code(serviceName(api.Service)))
		} else {
			e.note("metrics-server keeps the certificate that you gave it. The APIService's `caBundle` must go on holding the CA that signed it, so kubelet-ca leaves that alone.")
		}
		return nil
	case taken:
		secret = "kubelet-ca-" + secret // the servers never overwrite another's Secret
	}
	if before.SignsItsOwn() {
		source := corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: secret}}
		m.mount(tlsVolume, tlsMount, source, "--tls-cert-file="+tlsMount+"/tls.crt", "--tls-private-key-file="+tlsMount+"/tls.key")
	}
	e.chart.needAddon(addon{Service: api.Service, Secret: secret, APIService: kube.MetricsAPI}, m.live.Namespace)
	m.caBundle = pkiutil.EncodeCertificates(e.Roots...)
	m.annotations[exportedBundle] = sum(m.caBundle)
	return nil
}

// serviceName returns the name by which kube-apiserver verifies the Service NAMESPACE/NAME.
func serviceName(service string) string {
	namespace, name, _ := strings.Cut(service, "/")
	return name + "." + namespace + ".svc"
}

// isAnothers reports whether a Secret exists that the servers did not create.
func (e *export) isAnothers(ctx context.Context, namespace, name string) (bool, error) {
	secret, err := e.Cluster.Client.CoreV1().Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && !kube.IsOwned(&secret.ObjectMeta), err
}

func (e *export) addMetricsServerStep(ctx context.Context, m *metricsServer) error {
	var s step
	if m.isFromItsChart() {
		s = e.addMetricsServerValues(m)
	} else {
		s = e.addMetricsServerComponent(m)
	}
	if m.caBundle != nil {
		s.body = append(s.body, "The metrics API does not answer until the new Pod is ready, which takes about half a minute.")
		s.back += " Go straight to files that have `insecureSkipTLSVerify: true`, so that `caBundle` goes in the same write."
		api, err := e.Cluster.Dynamic.Resource(kube.APIServices()).Get(ctx, kube.MetricsAPI, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if owner.WeManage(api) {
			s.body = slices.Insert(s.body, 0, "The API server counts `caBundle` as kubelet-ca's field, so a server-side rollback could not remove it. "+
				"First upgrade the servers to this command's version, since they then give that field up.")
		}
	}
	if owner.WeManage(m.live) {
		s.body = append(s.body, "kubelet-ca has edited this Deployment, so a server-side apply needs `--force-conflicts` this once.")
	}
	e.verify = append(e.verify, s)
	return nil
}

// isApplied reports whether the owner's files already have all that an export would give them.
func (m *metricsServer) isApplied() bool {
	for key, value := range m.annotations {
		if m.live.Annotations[key] != value {
			return false
		}
	}
	return equality.Semantic.DeepEqual(m.live.Spec, m.wanted.Spec)
}

func hasVolume(d *appsv1.Deployment, name string) bool {
	return slices.ContainsFunc(d.Spec.Template.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })
}

// container returns metrics-server's container in the wanted Deployment.
func (m *metricsServer) container() *corev1.Container {
	return fleet.MetricsServerOf(m.wanted).Container()
}

func (m *metricsServer) verifyKubelets() {
	c := m.container()
	c.Command, c.Args = podspec.WithoutSwitch(c.Command, c.Args, fleet.InsecureFlag)
	if fleet.MetricsServerOf(m.wanted).Flag(fleet.CAFlag) == "" {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: serverconfig.BundleName}}
		m.mount(bundleVolume, bundleMount, corev1.VolumeSource{ConfigMap: source}, "--"+fleet.CAFlag+"="+bundleMount+"/"+serverconfig.BundleKey)
	}
}

// mount adds flags, and the volume that they read. An owner's apply may have taken the flags off, and left the volume.
func (m *metricsServer) mount(name, dir string, source corev1.VolumeSource, flags ...string) {
	spec := &m.wanted.Spec.Template.Spec
	spec.Volumes = slices.DeleteFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	c := m.container()
	c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(v corev1.VolumeMount) bool { return v.Name == name })
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: dir, ReadOnly: true})
	c.Args = append(c.Args, flags...)
}
