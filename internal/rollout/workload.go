package rollout

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	workloadName    = "kubelet-ca"
	imageAnnotation = "kubelet-ca.internal/agent-image"
)

// A workload is what the chart runs the servers in: a DaemonSet, or a Deployment if they are keyless.
type workload struct {
	agentImage string
	pod        corev1.PodSpec
	// taskNamespace is where the Pods of tasks go. A keyless server's namespace may not admit them.
	taskNamespace string
}

// readWorkload sets taskNamespace even with an error.
func (r *Rollout) readWorkload(ctx context.Context) (workload, error) {
	daemons, err := r.Client.AppsV1().DaemonSets(r.Namespace).Get(ctx, workloadName, metav1.GetOptions{})
	if err == nil {
		return workload{daemons.Annotations[imageAnnotation], daemons.Spec.Template.Spec, r.Namespace}, nil
	}
	if apierrors.IsNotFound(err) {
		if keyless, err := r.Client.AppsV1().Deployments(r.Namespace).Get(ctx, workloadName, metav1.GetOptions{}); err == nil {
			return workload{keyless.Annotations[imageAnnotation], keyless.Spec.Template.Spec, metav1.NamespaceSystem}, nil
		}
	}
	return workload{taskNamespace: r.Namespace}, err
}
