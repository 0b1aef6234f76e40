package publish

import (
	"context"
	"crypto/x509"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// Identity publishes a keyless replica's TLS certificate beside the bundle, in place of its earlier ones and any that have expired.
func Identity(ctx context.Context, client kubernetes.Interface, namespace string, k *keyset.Keyset, own *x509.Certificate, now time.Time) error {
	return editBundle(ctx, client, namespace, func(object *corev1.ConfigMap) bool {
		published := bundle.Identities(object)
		if slices.ContainsFunc(published, own.Equal) {
			return false
		}
		if object.Data == nil { // it may start before any leader has
			setBundle(object, k, now)
		}
		others := slices.DeleteFunc(published, func(cert *x509.Certificate) bool {
			return cert.Subject.CommonName == own.Subject.CommonName || now.After(cert.NotAfter)
		})
		metav1.SetMetaDataAnnotation(&object.ObjectMeta, serverconfig.BundleIdentities, string(pkiutil.EncodeCertificates(append(others, own)...)))
		return true
	})
}

// WithdrawIdentities is for servers that have a CA again.
func WithdrawIdentities(ctx context.Context, client kubernetes.Interface, namespace string) error {
	return editBundle(ctx, client, namespace, func(object *corev1.ConfigMap) bool {
		_, published := object.Annotations[serverconfig.BundleIdentities]
		delete(object.Annotations, serverconfig.BundleIdentities)
		return published
	})
}
