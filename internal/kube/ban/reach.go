package ban

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube"
)

// PodsOn returns the Pods that are bound to a name. Each gives that node rights until it is gone, even if it has ended.
// Mirror Pods come last, since a thief can file any number.
func PodsOn(ctx context.Context, client kubernetes.Interface, node string) ([]corev1.Pod, error) {
	selector := fields.OneTermEqualSelector("spec.nodeName", node).String()
	pods, err := client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: selector})
	if err != nil {
		return nil, fmt.Errorf("listing the Pods on %s: %w", node, err)
	}
	var bound, mirrors []corev1.Pod
	for _, pod := range pods.Items {
		switch {
		case pod.Spec.NodeName != node:
		case kube.IsMirror(&pod):
			mirrors = append(mirrors, pod)
		default:
			bound = append(bound, pod)
		}
	}
	return append(bound, mirrors...), nil
}

// A reach is the sets of NAMESPACE/NAME that a node's Pods open to it.
type reach struct {
	client            kubernetes.Interface
	secrets, accounts map[string]bool
}

// Reach returns the service accounts and Secrets that Kubernetes lets a node have for these Pods. It reads only specs,
// and passes over mirror Pods, whose specs a node writes and which give it nothing. With an error, it still returns all that it found.
func Reach(ctx context.Context, client kubernetes.Interface, pods []corev1.Pod) (found []audit.Exposure, failure error) {
	r := reach{client: client, secrets: map[string]bool{}, accounts: map[string]bool{}}
	for i := range pods {
		if kube.IsMirror(&pods[i]) {
			continue
		}
		if err := r.addPod(ctx, &pods[i]); err != nil {
			failure = fmt.Errorf("reading the volumes of the Pod %s/%s: %w", pods[i].Namespace, pods[i].Name, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.accounts)) {
		found = append(found, audit.Exposure{Kind: audit.ExposedAccount, Name: name})
	}
	for _, name := range slices.Sorted(maps.Keys(r.secrets)) {
		found = append(found, audit.Exposure{Kind: audit.ExposedSecret, Name: name})
	}
	return found, failure
}

func (r reach) addPod(ctx context.Context, pod *corev1.Pod) error {
	// The node can ask for a token whether or not the Pod mounts one.
	if account := pod.Spec.ServiceAccountName; account != "" {
		r.accounts[pod.Namespace+"/"+account] = true
	}
	if err := r.addSpec(&pod.Spec, pod.Namespace); err != nil {
		return err
	}
	for _, volume := range pod.Spec.Volumes {
		var err error
		switch {
		case volume.PersistentVolumeClaim != nil:
			err = r.addClaim(ctx, pod.Namespace, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			err = r.addClaim(ctx, pod.Namespace, pod.Name+"-"+volume.Name)
		}
		if kube.UnlessGone(err) != nil {
			return err
		}
	}
	return nil
}

func (r reach) addClaim(ctx context.Context, namespace, name string) error {
	claim, err := r.client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil || claim.Spec.VolumeName == "" {
		return err
	}
	volume, err := r.client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	return r.addSpec(&volume.Spec, namespace)
}

// addSpec goes by the fields' names, since some thirty kinds of variable and volume each have their own way to a Secret.
func (r reach) addSpec(spec any, namespace string) error {
	tree, err := runtime.DefaultUnstructuredConverter.ToUnstructured(spec)
	r.walk("", tree, namespace)
	return err
}

func (r reach) walk(field string, value any, namespace string) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			r.walk(field, item, namespace)
		}
	case map[string]any:
		r.addSecret(value["secretNamespace"], value["secretName"], namespace)
		if refersToSecret(field) {
			r.addSecret(value["namespace"], value["name"], namespace)
		}
		for field, inner := range value {
			r.walk(field, inner, namespace)
		}
	}
}

// refersToSecret leaves out those Secrets of a CSI volume that only its controller gets.
func refersToSecret(field string) bool {
	forNode := strings.HasPrefix(field, "node") && strings.HasSuffix(field, "SecretRef")
	return forNode || slices.Contains([]string{"secret", "secretRef", "secretKeyRef", "imagePullSecrets"}, field)
}

func (r reach) addSecret(namespaceField, nameField any, namespace string) {
	if own, _ := namespaceField.(string); own != "" {
		namespace = own
	}
	name, _ := nameField.(string)
	// A tenant can write anything in these fields, and no Secret has such a name.
	if len(validation.IsDNS1123Subdomain(name))+len(validation.IsDNS1123Label(namespace)) == 0 {
		r.secrets[namespace+"/"+name] = true
	}
}
