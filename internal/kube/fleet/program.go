package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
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

// A Program is a component's container in a live Pod.
type Program struct {
	Component Component
	Pod       *corev1.Pod
	// Unreadable says why the flags that the program runs with cannot be known, if they cannot.
	Unreadable error

	container *corev1.Container
	flags     *pflag.FlagSet
}

// ProgramIn returns a component's container in a Pod that has at least one.
func ProgramIn(pod *corev1.Pod, component Component) Program {
	containers, name := pod.Spec.Containers, string(component)
	i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == name })
	if i < 0 {
		i = slices.IndexFunc(containers, func(c corev1.Container) bool {
			return strings.Contains(path.Base(c.Image)+" "+strings.Join(c.Command, " "), name)
		})
	}
	p := Program{Component: component, Pod: pod, container: &containers[max(i, 0)]}
	p.flags, p.Unreadable = readFlags(component, p.container)
	if i < 0 && component == MetricsServer && !strings.Contains(p.container.Name, name) {
		p.Unreadable = errors.New("none of its containers has the name or image of metrics-server")
	}
	return p
}

// Container returns the program's part of its Pod.
func (p Program) Container() *corev1.Container { return p.container }

// FindPrograms returns the Pods of a component. Those of metrics-server are the ones behind its APIService.
// The others, and a metrics-server with no APIService, are found by the labels that kubeadm, kOps and Helm charts give them.
//
// It leaves out what only a worker says. See authors.vouchedFor.
func FindPrograms(ctx context.Context, client kubernetes.Interface, apiServices dynamic.Interface, component Component) ([]Program, error) {
	programs, err := findPods(ctx, client, apiServices, component)
	return slices.DeleteFunc(programs, Program.isAdapter), err
}

func findPods(ctx context.Context, client kubernetes.Interface, apiServices dynamic.Interface, component Component) ([]Program, error) {
	// Anyone can label a Pod in their own namespace as one of these.
	namespace, name := metav1.NamespaceSystem, string(component)
	selectors := []string{"component=" + name, "k8s-app=" + name, "app.kubernetes.io/name=" + name}
	var doubt error
	if component == MetricsServer {
		var selector string
		if namespace, selector, doubt = behindMetricsAPI(ctx, client, apiServices); selector != "" {
			selectors = []string{selector}
		}
	}
	var programs []Program
	hosts := authors{client: client, roles: map[string]role{}}
	for _, selector := range selectors {
		pods, err := client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: selector, ResourceVersion: "0"})
		if err != nil {
			return nil, fmt.Errorf("listing the Pods of %s: %w", component, err)
		}
		for i := range pods.Items {
			pod := &pods.Items[i]
			believed, err := hosts.vouchedFor(ctx, pod, component)
			if err != nil {
				return nil, err
			}
			seen := slices.ContainsFunc(programs, func(p Program) bool { return p.Pod.Namespace == pod.Namespace && p.Pod.Name == pod.Name })
			if believed && !seen && !Ended(pod) && len(pod.Spec.Containers) > 0 {
				programs = append(programs, ProgramIn(pod, component))
			}
		}
	}
	if len(programs) == 0 && doubt != nil {
		return nil, fmt.Errorf("finding metrics-server: %w", doubt)
	}
	return programs, nil
}

// behindMetricsAPI returns where the real metrics-server is. With an error, it returns as much as is known.
func behindMetricsAPI(ctx context.Context, client kubernetes.Interface, apiServices dynamic.Interface) (namespace, selector string, _ error) {
	api, err := kube.GetAPIService(ctx, apiServices, kube.MetricsAPI)
	if apierrors.IsNotFound(err) {
		return metav1.NamespaceSystem, "", nil
	} else if err != nil {
		return metav1.NamespaceAll, "", err
	}
	namespace, name, _ := strings.Cut(api.Service, "/")
	namespace = cmp.Or(namespace, metav1.NamespaceSystem)
	service, err := client.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return namespace, "", err
	}
	if len(service.Spec.Selector) == 0 {
		return namespace, "", fmt.Errorf("the Service %s selects no Pods", api.Service)
	}
	return namespace, labels.Set(service.Spec.Selector).String(), nil
}

// Agreed returns the value that all the programs have for a setting, or "" if there are none. It fails if they differ.
func Agreed(programs []Program, setting string, value func(Program) string) (string, error) {
	if len(programs) == 0 {
		return "", nil
	}
	first := programs[0]
	for _, other := range programs[1:] {
		if value(other) != value(first) {
			return "", fmt.Errorf("the control-plane hosts disagree on %s: %s has %q, and %s has %q", setting, first, value(first), other, value(other))
		}
	}
	return value(first), nil
}

// HostsWithout returns the control-plane Nodes that show none of a component's Pods. A mirror Pod is gone for a moment
// whenever its manifest changes, and nothing is known of that host meanwhile.
func HostsWithout(programs []Program, nodes []Node) (names []string) {
	for _, node := range nodes {
		onIt := func(p Program) bool { return p.Pod.Spec.NodeName == node.Name && p.Pod.DeletionTimestamp == nil }
		if node.ControlPlane && !slices.ContainsFunc(programs, onIt) {
			names = append(names, node.Name)
		}
	}
	return names
}

// Newest returns the program whose flags will stay once a rollout has ended.
func Newest(programs []Program) Program {
	return slices.MaxFunc(programs, func(a, b Program) int {
		if leaving := a.Pod.DeletionTimestamp != nil; leaving != (b.Pod.DeletionTimestamp != nil) {
			return map[bool]int{true: -1, false: 1}[leaving]
		}
		return a.Pod.CreationTimestamp.Compare(b.Pod.CreationTimestamp.Time)
	})
}

// Ended reports whether a Pod's containers will never run again.
func Ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func (p Program) String() string { return p.Pod.Namespace + "/" + p.Pod.Name }

// Stuck returns why a Pod's container does not run, or "" if there is no sign that it will not.
func Stuck(pod *corev1.Pod) string {
	for _, status := range pod.Status.ContainerStatuses {
		if waiting := status.State.Waiting; waiting != nil && waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing" {
			return strings.TrimSuffix(waiting.Reason+": "+waiting.Message, ": ")
		}
		if ended := status.State.Terminated; ended != nil && ended.ExitCode != 0 && pod.DeletionTimestamp == nil {
			return fmt.Sprintf("it exited with the code %d", ended.ExitCode)
		}
	}
	return ""
}

// running returns the container's status, if it is running.
func (p Program) running() (corev1.ContainerStatus, bool) {
	for _, status := range p.Pod.Status.ContainerStatuses {
		if status.Name == p.container.Name && status.State.Running != nil {
			return status, true
		}
	}
	return corev1.ContainerStatus{}, false
}

// Started returns when the container last started, or zero if it is not running.
func (p Program) Started() time.Time {
	if status, ok := p.running(); ok {
		return status.State.Running.StartedAt.Time
	}
	return time.Time{}
}

// ContainerID changes at each restart. It is empty if the container is not running.
func (p Program) ContainerID() string {
	status, _ := p.running()
	return status.ContainerID
}

// An Origin is where a file in a container comes from. All of it is empty if that is unknown.
type Origin struct {
	HostPath string
	// ConfigMap is in the Pod's namespace.
	ConfigMap, Key string
	// Secret is in the Pod's namespace.
	Secret string
}

// CAOrigin returns where the file that CAFlag names comes from.
func (p Program) CAOrigin() Origin { return p.OriginOf(p.Flag(CAFlag)) }

// OriginOf returns where a file in the program's container comes from.
func (p Program) OriginOf(file string) Origin {
	name, inside := podspec.Locate(p.mounts(), file)
	for _, volume := range p.Pod.Spec.Volumes {
		switch {
		case volume.Name != name:
		case volume.HostPath != nil:
			return Origin{HostPath: path.Join(volume.HostPath.Path, inside)}
		case volume.ConfigMap != nil:
			return originIn(volume.ConfigMap.Name, volume.ConfigMap.Items, inside)
		case volume.Secret != nil:
			return Origin{Secret: volume.Secret.SecretName}
		case volume.Projected != nil:
			for _, source := range volume.Projected.Sources {
				if c := source.ConfigMap; c != nil && (len(volume.Projected.Sources) == 1 || len(c.Items) > 0) && originIn(c.Name, c.Items, inside) != (Origin{}) {
					return originIn(c.Name, c.Items, inside)
				}
			}
		}
	}
	return Origin{}
}

func (p Program) mounts() []podspec.Mount {
	mounts := make([]podspec.Mount, len(p.container.VolumeMounts))
	for i, m := range p.container.VolumeMounts {
		mounts[i] = podspec.Mount{Name: m.Name, MountPath: m.MountPath, SubPath: m.SubPath}
	}
	return mounts
}

// originIn knows that a volume with items has no other file.
func originIn(configMap string, items []corev1.KeyToPath, file string) Origin {
	if len(items) == 0 {
		return Origin{ConfigMap: configMap, Key: file}
	}
	if i := slices.IndexFunc(items, func(item corev1.KeyToPath) bool { return item.Path == file }); i >= 0 {
		return Origin{ConfigMap: configMap, Key: items[i].Key}
	}
	return Origin{}
}
