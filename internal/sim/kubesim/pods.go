package kubesim

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// PKI is the folder that every Mirror mounts from its host.
const PKI = "/etc/kubernetes/pki"

// Worker returns a Node with no label.
func Worker(name string) *corev1.Node { return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}} }

// ControlPlane returns a Node with the label that a kubelet cannot give itself.
func ControlPlane(name string) *corev1.Node {
	node := Worker(name)
	node.Labels = map[string]string{"node-role.kubernetes.io/control-plane": ""}
	return node
}

// Mirror returns what a node's kubelet files for a static Pod that is ready. Any kubelet may file it.
func Mirror(node, component string, flags ...string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceSystem, Name: component + "-" + node,
			Labels:      map[string]string{"component": component, "app.kubernetes.io/name": component},
			Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "hash"},
		},
		Spec: corev1.PodSpec{
			NodeName: node,
			Containers: []corev1.Container{{
				Name: component, Command: append([]string{component}, flags...), VolumeMounts: []corev1.VolumeMount{{Name: "pki", MountPath: PKI}},
			}},
			Volumes: []corev1.Volume{{Name: "pki", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: PKI}}}},
		},
		Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{
			Name: component, Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}},
		}}},
	}
}
