// Package ban keeps the admission policies that refuse every write by an expelled node.
//
// Only the admin command uses it, with the operator's credentials. No node and no server can write a ban.
package ban

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

const (
	// key is both a label, whose value is the format's version, and the annotation that has the Ban.
	key     = "kubelet-ca.internal/ban"
	version = "1"
)

// LiftAll is the command that needs no server.
const LiftAll = "kubectl delete validatingadmissionpolicybindings,validatingadmissionpolicies --selector " + key

// A Ban is one expelled node. Its JSON is stored.
type Ban struct {
	Node   string    `json:"node"`
	At     time.Time `json:"at"`
	Reason string    `json:"reason,omitempty"`
	// Exposed is kept here because a second run can no longer see the node's Pods.
	Exposed []audit.Exposure `json:"exposed"`
	// APIServers are the containers that ran when the node was seen to be out. Each may still serve a watch that it opened.
	APIServers []string `json:"apiServers,omitempty"`
	// OutAt is about when that was, by the control plane's clocks.
	OutAt time.Time `json:"outAt,omitzero"`
	// WatchesEnded is set once all of those have gone.
	WatchesEnded bool `json:"watchesEnded"`
}

// These keep a Ban within Kubernetes' limit on annotations, whatever a tenant's Pods refer to.
const (
	maxNamed = 180 << 10
	maxAll   = 230 << 10
)

// Add notes exposures. Of one that it has already, it keeps the later expiry.
func (b *Ban) Add(exposures ...audit.Exposure) {
	idOf := func(e audit.Exposure) string { return string(e.Kind) + " " + e.Name }
	index := map[string]int{}
	size := 0
	for i, e := range b.Exposed {
		index[idOf(e)] = i
		size += sizeOf(e)
	}
	for _, e := range exposures {
		_, known := index[idOf(e)]
		named := e.Kind == audit.ExposedSecret || e.Kind == audit.ExposedAccount
		if named && !known && size > maxNamed {
			e = audit.Exposure{Kind: audit.ExposedMore, Name: "the list had no room for everything, so treat every Secret and service account as exposed"}
		}
		switch i, known := index[idOf(e)]; {
		case known && e.Until.After(b.Exposed[i].Until):
			b.Exposed[i] = e
		case !known && size+sizeOf(e) <= maxAll:
			index[idOf(e)] = len(b.Exposed)
			size += sizeOf(e)
			b.Exposed = append(b.Exposed, e)
		}
	}
}

func sizeOf(e audit.Exposure) int {
	encoded, _ := json.Marshal(e) // Put reports the error
	return len(encoded) + len(",")
}

// ObjectName returns the name of a node's policy and of its binding. A node's own name may be too long to be part of it.
func ObjectName(node string) string {
	return fmt.Sprintf("kubelet-ca-ban-%.8x", sha256.Sum256([]byte(node)))
}

func metaOf(node string) metav1.ObjectMeta {
	meta := kube.Owned(ObjectName(node))
	meta.Labels[key] = version
	return meta
}

// concernsNode matches the node's own writes, and any that binds a Pod to it, which would give it that Pod's Secrets.
const concernsNode = `request.userInfo.username == %q || (request.operation == "CREATE" && request.kind.group == "" && (
  (request.kind.kind == "Pod" && has(object.spec.nodeName) && object.spec.nodeName == %[2]q) ||
  (request.kind.kind == "Binding" && has(object.target.name) && object.target.name == %[2]q)))`

func (b *Ban) policy() (*admissionv1.ValidatingAdmissionPolicy, error) {
	stored, err := json.Marshal(b)
	meta := metaOf(b.Node)
	meta.Annotations = map[string]string{key: string(stored)}
	everything := admissionv1.RuleWithOperations{
		Operations: []admissionv1.OperationType{admissionv1.OperationAll},
		Rule:       admissionv1.Rule{APIGroups: []string{"*"}, APIVersions: []string{"*"}, Resources: []string{"*/*"}},
	}
	return &admissionv1.ValidatingAdmissionPolicy{ObjectMeta: meta, Spec: admissionv1.ValidatingAdmissionPolicySpec{
		FailurePolicy:    new(admissionv1.Fail),
		MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: everything}}},
		MatchConditions:  []admissionv1.MatchCondition{{Name: "the-expelled-node", Expression: fmt.Sprintf(concernsNode, policy.NodePrefix+b.Node, b.Node)}},
		// A new machine with the same name finds this in its kubelet's log.
		Validations: []admissionv1.Validation{{
			Expression: "false",
			Reason:     new(metav1.StatusReasonForbidden),
			Message:    fmt.Sprintf("an operator has expelled the node %s; join under another name, or have them run `kubelet-ca nodes allow %[1]s`", b.Node),
		}},
	}}, err
}

// Put stores a ban, and puts back whatever someone has changed in its objects.
func Put(ctx context.Context, client kubernetes.Interface, b *Ban) error {
	object, err := b.policy()
	if err != nil {
		return err
	}
	api := client.AdmissionregistrationV1()
	if err := replace(ctx, api.ValidatingAdmissionPolicies(), object); err != nil {
		return err
	}
	return replace(ctx, api.ValidatingAdmissionPolicyBindings(), &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: metaOf(b.Node),
		Spec:       admissionv1.ValidatingAdmissionPolicyBindingSpec{PolicyName: object.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny}},
	})
}

type objects[T metav1.Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

func replace[T metav1.Object](ctx context.Context, api objects[T], object T) error {
	old, err := api.Get(ctx, object.GetName(), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		_, err = api.Create(ctx, object, metav1.CreateOptions{})
	case err == nil:
		object.SetResourceVersion(old.GetResourceVersion())
		_, err = api.Update(ctx, object, metav1.UpdateOptions{})
	}
	return err
}

// Bans are in the order of their nodes' names.
type Bans []*Ban

// List returns the cluster's bans. One that cannot be read is an error, but does not hide the rest.
func List(ctx context.Context, client kubernetes.Interface) (bans Bans, damage error) {
	policies, err := client.AdmissionregistrationV1().ValidatingAdmissionPolicies().List(ctx, metav1.ListOptions{LabelSelector: key})
	if err != nil {
		return nil, fmt.Errorf("listing the bans: %w", err)
	}
	for i := range policies.Items {
		if b, err := decode(&policies.Items[i]); err != nil {
			damage = err
		} else {
			bans = append(bans, b)
		}
	}
	slices.SortFunc(bans, func(a, b *Ban) int { return strings.Compare(a.Node, b.Node) })
	return bans, damage
}

// Get returns a node's ban, or nil.
func Get(ctx context.Context, client kubernetes.Interface, node string) (*Ban, error) {
	object, err := client.AdmissionregistrationV1().ValidatingAdmissionPolicies().Get(ctx, ObjectName(node), metav1.GetOptions{})
	if err != nil {
		return nil, kube.UnlessGone(err)
	}
	return decode(object)
}

func decode(object *admissionv1.ValidatingAdmissionPolicy) (*Ban, error) {
	if got := object.Labels[key]; got != version {
		return nil, fmt.Errorf("the ban %s has format version %q, so use a newer kubelet-ca", object.Name, got)
	}
	b := &Ban{}
	if json.Unmarshal([]byte(object.Annotations[key]), b) != nil || ObjectName(b.Node) != object.Name {
		return nil, fmt.Errorf("the annotation of the ValidatingAdmissionPolicy %s is damaged; delete that policy, and expel its node again", object.Name)
	}
	return b, nil
}

// Of returns a node's ban, or nil.
func (bans Bans) Of(node string) *Ban {
	if i := slices.IndexFunc(bans, func(b *Ban) bool { return b.Node == node }); i >= 0 {
		return bans[i]
	}
	return nil
}

// Nodes returns the names that are banned.
func (bans Bans) Nodes() (names []string) {
	for _, b := range bans {
		names = append(names, b.Node)
	}
	return names
}

// Bound reports whether a node's policy has the binding without which it does nothing.
func Bound(ctx context.Context, client kubernetes.Interface, node string) (bool, error) {
	binding, err := client.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Get(ctx, ObjectName(node), metav1.GetOptions{})
	if err != nil {
		return false, kube.UnlessGone(err)
	}
	return binding.Spec.PolicyName == binding.Name && slices.Contains(binding.Spec.ValidationActions, admissionv1.Deny), nil
}

// Lift removes a ban. The policy goes last, since a second run finds the ban by it.
func Lift(ctx context.Context, client kubernetes.Interface, node string) error {
	api := client.AdmissionregistrationV1()
	if err := api.ValidatingAdmissionPolicyBindings().Delete(ctx, ObjectName(node), metav1.DeleteOptions{}); kube.UnlessGone(err) != nil {
		return err
	}
	return kube.UnlessGone(api.ValidatingAdmissionPolicies().Delete(ctx, ObjectName(node), metav1.DeleteOptions{}))
}
