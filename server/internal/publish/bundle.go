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
	"k8s.io/client-go/util/retry"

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
	var failures []error
	for _, namespace := range namespaces {
		failures = append(failures, editBundle(ctx, client, namespace, func(object *corev1.ConfigMap) bool { return setBundle(object, k, now) }))
	}
	return errors.Join(failures...)
}

func setBundle(object *corev1.ConfigMap, k *keyset.Keyset, now time.Time) (changed bool) {
	want := string(pkiutil.EncodeCertificates(k.Bundle()...))
	if object.Data[serverconfig.BundleKey] == want {
		return false
	}
	object.Data = map[string]string{serverconfig.BundleKey: want}
	metav1.SetMetaDataAnnotation(&object.ObjectMeta, serverconfig.BundlePublishedAt, now.UTC().Format(time.RFC3339Nano))
	return true
}

// editBundle stores a namespace's ConfigMap, or a new one, if edit changes it. Several replicas may write it at once.
func editBundle(ctx context.Context, client kubernetes.Interface, namespace string, edit func(*corev1.ConfigMap) (changed bool)) error {
	configMaps := client.CoreV1().ConfigMaps(namespace)
	lostRace := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err := retry.OnError(retry.DefaultRetry, lostRace, func() error {
		object, err := configMaps.Get(ctx, serverconfig.BundleName, metav1.GetOptions{})
		absent := apierrors.IsNotFound(err)
		if absent {
			object, err = &corev1.ConfigMap{ObjectMeta: kube.Owned(serverconfig.BundleName)}, nil
		}
		switch {
		case err != nil || !edit(object):
		case absent:
			_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
		default:
			_, err = configMaps.Update(ctx, object, metav1.UpdateOptions{})
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("in %s: %w", namespace, err)
	}
	return nil
}
