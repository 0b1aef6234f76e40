package fleet

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/kube"
)

// A role is what a Node's labels make it. NodeRestriction keeps a kubelet from setting the control plane's.
type role int

const (
	noNode role = iota
	worker
	controlPlane
)

// authors tells who wrote a Pod. It reads each Node once.
type authors struct {
	client kubernetes.Interface
	roles  map[string]role
}

// vouchedFor reports whether a Pod may be taken for a component's, and clears the part of it that may not.
//
// A kubelet writes all of a mirror Pod, so one counts only on a control-plane Node. Of any other Pod it writes only the status.
// A worker's word on that is no fact about the control plane. It has to do for metrics-server, which usually runs on a worker
// and is then in that worker's hands anyway.
func (a authors) vouchedFor(ctx context.Context, pod *corev1.Pod, component Component) (bool, error) {
	mirror := kube.IsMirror(pod)
	if !mirror && component == MetricsServer {
		return true, nil
	}
	host, err := a.roleOf(ctx, pod.Spec.NodeName)
	if err != nil {
		return false, fmt.Errorf("reading the Node of %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	if host == worker {
		pod.Status = corev1.PodStatus{}
	}
	return !mirror || host == controlPlane, nil
}

func (a authors) roleOf(ctx context.Context, name string) (role, error) {
	if known, ok := a.roles[name]; ok || name == "" {
		return known, nil
	}
	node, found, err := Read(ctx, a.client, name)
	switch {
	case err != nil:
		return noNode, err
	case !found:
		a.roles[name] = noNode
	case node.ControlPlane:
		a.roles[name] = controlPlane
	default:
		a.roles[name] = worker
	}
	return a.roles[name], nil
}
