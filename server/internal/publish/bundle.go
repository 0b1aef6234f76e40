// Package publish puts the trust bundle, and add-ons' certificates, where their readers look.
package publish

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// File writes the bundle to path, unless it is there.
func File(path string, k *keyset.Keyset) error {
	if !WrittenAt(path, k).IsZero() {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return pkiutil.WriteFile(path, pkiutil.EncodeCertificates(k.Bundle()...), 0o644)
}

// WrittenAt returns when a file came to hold k's bundle, or zero if it does not hold it.
func WrittenAt(path string, k *keyset.Keyset) time.Time {
	have, err := bounded.ReadFile(path, bounded.Small)
	if err != nil || !bytes.Equal(have, pkiutil.EncodeCertificates(k.Bundle()...)) {
		return time.Time{}
	}
	info, err := os.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime().UTC()
}

// ConfigMaps writes the bundle to the ConfigMap in each namespace, unless it is there.
func ConfigMaps(ctx context.Context, client kubernetes.Interface, namespaces []string, k *keyset.Keyset, now time.Time) error {
	want := string(pkiutil.EncodeCertificates(k.Bundle()...))
	var failures []error
	for _, namespace := range namespaces {
		configMaps := client.CoreV1().ConfigMaps(namespace)
		object, err := configMaps.Get(ctx, serverconfig.BundleName, metav1.GetOptions{})
		absent := apierrors.IsNotFound(err)
		if absent {
			object, err = &corev1.ConfigMap{ObjectMeta: kube.Owned(serverconfig.BundleName)}, nil
		}
		if err == nil && object.Data[serverconfig.BundleKey] != want {
			object.Data = map[string]string{serverconfig.BundleKey: want}
			metav1.SetMetaDataAnnotation(&object.ObjectMeta, serverconfig.BundlePublishedAt, now.UTC().Format(time.RFC3339Nano))
			if absent {
				_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
			} else {
				_, err = configMaps.Update(ctx, object, metav1.UpdateOptions{})
			}
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("in %s: %w", namespace, err))
		}
	}
	return errors.Join(failures...)
}
