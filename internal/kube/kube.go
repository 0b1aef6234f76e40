// Package kube is how the server and the admin CLI reach Kubernetes, and name what they keep there.
//
// The folders below read a cluster: its Nodes and verifiers (fleet), the servers (replica), the published
// bundle (bundle), who holds which address (hold), who has joined (joined), what is remembered of each node name (noderecord),
// what a kubelet serves (probe), which tool keeps an object (owner), how Prometheus scrapes kubelets (monitors), and
// a Pod's flags and mounts (podspec).
package kube

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/config/version"
)

// ManagedByLabel has the value "kubelet-ca" on every object that the server creates.
const ManagedByLabel = "app.kubernetes.io/managed-by"

// Owned returns the metadata of a new object of the server's.
func Owned(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{ManagedByLabel: "kubelet-ca"}}
}

// IsOwned reports whether the server created an object, or was given it.
func IsOwned(meta *metav1.ObjectMeta) bool { return meta.Labels[ManagedByLabel] == "kubelet-ca" }

// FieldManager is the name under which the API server notes who wrote a field. It takes it from the user agent.
const FieldManager = "kubelet-ca"

// Tune suits config to large clusters. It leaves pacing to the API server's priority and fairness.
func Tune(config *rest.Config) *rest.Config {
	config.UserAgent = FieldManager + "/" + version.String()
	config.QPS = -1
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	return config
}

// ServerLabel selects the chart's Pods.
const ServerLabel = "app.kubernetes.io/name=kubelet-ca"

// IsMirror reports whether a kubelet filed the Pod. Any kubelet may file one, in any namespace and with any name and labels.
// The API server lets nobody add or remove this annotation afterwards.
func IsMirror(pod *corev1.Pod) bool {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return mirror
}

// ServerPods returns the chart's Pods.
func ServerPods(ctx context.Context, client kubernetes.Interface, namespace string) ([]corev1.Pod, error) {
	pods, err := client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: ServerLabel})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return IsMirror(&pod) }), nil
}

// Precedes reports whether a resource version is known to be older than another. Only a restore of etcd makes versions go back.
func Precedes(version, other string) bool {
	order, err := resourceversion.CompareResourceVersion(version, other)
	return err == nil && order < 0
}

// UnlessGone returns err, or nil if that only says that the object does not exist.
func UnlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
