// Package bundle reads the trust bundle where the servers publish it, and says whether a verifier has loaded it.
// Doctor and the rotation gates both ask here, so that they agree.
package bundle

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// Published returns the trust bundle that the servers publish in a namespace.
func Published(ctx context.Context, client kubernetes.Interface, namespace string) ([]*x509.Certificate, error) {
	return ConfigMapCertificates(ctx, client, namespace, serverconfig.BundleName, serverconfig.BundleKey)
}

// Identities returns the TLS certificates that keyless servers have published on the bundle's ConfigMap. One that cannot be read counts as none.
func Identities(object *corev1.ConfigMap) []*x509.Certificate {
	certs, _ := pkiutil.ParseCertificates([]byte(object.Annotations[serverconfig.BundleIdentities]))
	return certs
}

// ConfigMapCertificates returns the certificates under one key of a ConfigMap.
func ConfigMapCertificates(ctx context.Context, client kubernetes.Interface, namespace, name, key string) ([]*x509.Certificate, error) {
	object, err := client.CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("in the namespace %s: %w", namespace, err)
	}
	return CertificatesIn(object, key)
}

// CertificatesIn is ConfigMapCertificates for a ConfigMap that has been read.
func CertificatesIn(object *corev1.ConfigMap, key string) ([]*x509.Certificate, error) {
	certs, err := pkiutil.ParseCertificates([]byte(object.Data[key]))
	if err != nil {
		return nil, fmt.Errorf("%s in the ConfigMap %s/%s %w", key, object.Namespace, object.Name, err)
	}
	return certs, nil
}

// A Location is where a verifier reads its CAs.
type Location int

// The locations. Elsewhere is any file that the servers do not keep.
const (
	Elsewhere Location = iota
	ConfigMap
	HostFile
)

// A Copy is the one copy of the bundle that a verifier reads.
type Copy struct {
	Location Location
	// WrittenAt is zero if no server is known to have written this copy.
	WrittenAt time.Time
	// PEM is what a ConfigMap holds, and Revision is that of the keyset behind a host's file.
	PEM      string
	Revision uint64
}

// LocationOf follows a verifier's CA flag to its volume.
func LocationOf(program fleet.Program, replicas []replica.Status) Location {
	origin := program.CAOrigin()
	if origin.ConfigMap == serverconfig.BundleName && origin.Key == serverconfig.BundleKey {
		return ConfigMap
	}
	if IsHostFile(origin.HostPath, replicas) {
		return HostFile
	}
	return Elsewhere
}

// IsHostFile reports whether some server writes the bundle to that path on its host.
func IsHostFile(path string, replicas []replica.Status) bool {
	return path != "" && slices.ContainsFunc(replicas, func(r replica.Status) bool { return r.BundleFile == path })
}

// CopyReadBy returns the copy that a verifier reads. Its Location is set even with an error.
func CopyReadBy(ctx context.Context, client kubernetes.Interface, program fleet.Program, replicas []replica.Status) (Copy, error) {
	read := Copy{Location: LocationOf(program, replicas)}
	switch read.Location {
	case ConfigMap:
		object, err := client.CoreV1().ConfigMaps(program.Pod.Namespace).Get(ctx, serverconfig.BundleName, metav1.GetOptions{})
		if err != nil {
			return read, err
		}
		read.PEM = object.Data[serverconfig.BundleKey]
		read.WrittenAt, _ = time.Parse(time.RFC3339Nano, object.Annotations[serverconfig.BundlePublishedAt])
	case HostFile:
		return HostFileOf(program, replicas), nil
	}
	return read, nil
}

// HostFileOf returns what the server on a verifier's own host says of the file that the verifier reads.
// No other host's word counts: a new host's file starts out empty, or as a copy of the cluster CA.
func HostFileOf(program fleet.Program, replicas []replica.Status) Copy {
	for i := range replicas {
		if r := &replicas[i]; r.Name == program.Pod.Spec.NodeName && r.BundleFile == program.CAOrigin().HostPath {
			return Copy{Location: HostFile, WrittenAt: r.BundleWrittenAt, Revision: r.Revision}
		}
	}
	return Copy{Location: HostFile}
}

// Loading is whether a verifier has loaded a copy. Most verifiers read their CAs only when they start.
type Loading int

// A gate opens only for Loaded, and doctor complains only of NotLoaded.
const (
	Unknown Loading = iota
	Loaded
	NotLoaded
)

// LoadedSince says whether a container that started at that time has loaded the copy.
// A container's start is known only to the second, so a write within that second is Unknown.
func (c Copy) LoadedSince(started time.Time) Loading {
	switch {
	case c.WrittenAt.IsZero() || started.IsZero():
		return Unknown
	case started.After(c.WrittenAt):
		return Loaded
	case c.WrittenAt.Truncate(time.Second).After(started):
		return NotLoaded
	}
	return Unknown
}
