package fleet

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
)

// Component is a Kubernetes program that bears on kubelet certificates.
type Component string

// The components that can be found from their Pods.
const (
	APIServer         Component = "kube-apiserver"
	ControllerManager Component = "kube-controller-manager"
	MetricsServer     Component = "metrics-server"
)

// CAFlag is how kube-apiserver and metrics-server are told what to trust.
const CAFlag = "kubelet-certificate-authority"

// A Program is a component's container in a live Pod.
type Program struct {
	Component Component
	Pod       *corev1.Pod
	container *corev1.Container
}

// FindPrograms returns the Pods of a component, by the labels that kubeadm, kOps and Helm charts give it.
func FindPrograms(ctx context.Context, client kubernetes.Interface, apiServices dynamic.Interface, component Component) ([]Program, error) {
	// Anyone can label a Pod in their own namespace as one of these.
	namespace, home := metav1.NamespaceSystem, metav1.NamespaceSystem
	if component == MetricsServer {
		namespace, home = metav1.NamespaceAll, metricsNamespace(ctx, apiServices)
	}
	var programs []Program
	for _, label := range []string{"component", "k8s-app", "app.kubernetes.io/name"} {
		pods, err := client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: label + "=" + string(component), ResourceVersion: "0"})
		if err != nil {
			return nil, fmt.Errorf("listing the Pods of %s: %w", component, err)
		}
		for i := range pods.Items {
			pod := &pods.Items[i]
			seen := slices.ContainsFunc(programs, func(p Program) bool { return p.Pod.Namespace == pod.Namespace && p.Pod.Name == pod.Name })
			if seen || (home != metav1.NamespaceAll && pod.Namespace != home) || Ended(pod) || len(pod.Spec.Containers) == 0 {
				continue
			}
			named := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == string(component) })
			programs = append(programs, Program{Component: component, Pod: pod, container: &pod.Spec.Containers[max(named, 0)]})
		}
	}
	return programs, nil
}

// metricsNamespace returns where the APIService says that the real metrics-server is. If that cannot be read, it could be anywhere.
func metricsNamespace(ctx context.Context, apiServices dynamic.Interface) string {
	service, err := kube.GetAPIService(ctx, apiServices, kube.MetricsAPI)
	if err != nil && !apierrors.IsNotFound(err) {
		return metav1.NamespaceAll
	}
	namespace, _, _ := strings.Cut(service.Service, "/")
	return cmp.Or(namespace, metav1.NamespaceSystem)
}

// Ended reports whether a Pod's containers will never run again.
func Ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func (p Program) String() string { return p.Pod.Namespace + "/" + p.Pod.Name }

// Flag returns the last value of a flag. A flag with no value gives "true".
func (p Program) Flag(name string) (value string, set bool) {
	value, set = podspec.Flags(slices.Concat(p.container.Command, p.container.Args))[name]
	return value, set
}

// Enabled reports whether a boolean flag is on. Such a flag never takes the next word.
func (p Program) Enabled(name string) bool {
	value, set := p.Flag(name)
	on, err := strconv.ParseBool(value)
	return set && (on || err != nil)
}

// Verifies reports whether the program checks kubelets' certificates at all.
func (p Program) Verifies() bool {
	if p.Component == MetricsServer {
		return !p.Enabled("kubelet-insecure-tls") && !p.Enabled("deprecated-kubelet-completely-insecure")
	}
	file, _ := p.Flag(CAFlag)
	return file != ""
}

// Preference returns the address types that the program dials, in order.
func (p Program) Preference() (Preference, error) {
	if list, set := p.Flag("kubelet-preferred-address-types"); set {
		return ParsePreference(list)
	}
	return Preference{corev1.NodeHostName, corev1.NodeInternalDNS, corev1.NodeInternalIP, corev1.NodeExternalDNS, corev1.NodeExternalIP}, nil
}

// Started returns when the container last started, or zero if it is not running.
func (p Program) Started() time.Time {
	for _, status := range p.Pod.Status.ContainerStatuses {
		if status.Name == p.container.Name && status.State.Running != nil {
			return status.State.Running.StartedAt.Time
		}
	}
	return time.Time{}
}

// An Origin is where a file in a container comes from. All of it is empty if that is unknown.
type Origin struct {
	HostPath string
	// ConfigMap is in the Pod's namespace.
	ConfigMap, Key string
}

// CAOrigin returns where the file that CAFlag names comes from.
func (p Program) CAOrigin() Origin {
	file, _ := p.Flag(CAFlag)
	mounts := make([]podspec.Mount, len(p.container.VolumeMounts))
	for i, m := range p.container.VolumeMounts {
		mounts[i] = podspec.Mount{Name: m.Name, MountPath: m.MountPath, SubPath: m.SubPath}
	}
	name, inside := podspec.Locate(mounts, file)
	for _, volume := range p.Pod.Spec.Volumes {
		switch {
		case volume.Name != name:
		case volume.HostPath != nil:
			return Origin{HostPath: path.Join(volume.HostPath.Path, inside)}
		case volume.ConfigMap != nil:
			for _, item := range volume.ConfigMap.Items {
				if item.Path == inside {
					return Origin{ConfigMap: volume.ConfigMap.Name, Key: item.Key}
				}
			}
			return Origin{ConfigMap: volume.ConfigMap.Name, Key: inside}
		}
	}
	return Origin{}
}
