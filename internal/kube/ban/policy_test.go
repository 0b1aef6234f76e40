package ban_test

import (
	"testing"

	"github.com/google/cel-go/cel"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// holds evaluates an expression with the library that kube-apiserver uses.
func holds(t *testing.T, expression string, variables map[string]any) bool {
	t.Helper()
	env := testpki.Must(cel.NewEnv(cel.Variable("request", cel.DynType), cel.Variable("object", cel.DynType)))
	compiled, issues := env.Compile(expression)
	expect.OK(t, issues.Err())
	result, _, err := testpki.Must(env.Program(compiled)).Eval(variables)
	expect.OK(t, err)
	return result.Value().(bool)
}

func TestABanRefusesItsNodeAndPodsBoundToIt(t *testing.T) {
	client := fake.NewSimpleClientset()
	expect.OK(t, ban.Put(t.Context(), client, &ban.Ban{Node: "lost"}))
	stored := testpki.Must(client.AdmissionregistrationV1().ValidatingAdmissionPolicies().Get(t.Context(), ban.ObjectName("lost"), metav1.GetOptions{}))
	for name, c := range map[string]struct {
		user, operation, group, kind, object string
		refused                              bool
	}{
		"its registration":        {"system:node:lost", "CREATE", "", "Node", `{}`, true},
		"its Lease":               {"system:node:lost", "UPDATE", "coordination.k8s.io", "Lease", `{}`, true},
		"its deletion":            {"system:node:lost", "DELETE", "", "Pod", `null`, true},
		"a Pod pinned to it":      {"tenant", "CREATE", "", "Pod", `{"spec": {"nodeName": "lost"}}`, true},
		"a Pod scheduled to it":   {"scheduler", "CREATE", "", "Binding", `{"target": {"name": "lost"}}`, true},
		"a node of a longer name": {"system:node:lost2", "CREATE", "", "Node", `{}`, false},
		"a Pod elsewhere":         {"tenant", "CREATE", "", "Pod", `{"spec": {"nodeName": "other"}}`, false},
		"a Pod with no node":      {"tenant", "CREATE", "", "Pod", `{"spec": {}}`, false},
		"a binding elsewhere":     {"scheduler", "CREATE", "", "Binding", `{"target": {"name": "other"}}`, false},
		"another group's Binding": {"tenant", "CREATE", "example.com", "Binding", `{}`, false},
		"the removal of its Pod":  {"admin", "DELETE", "", "Pod", `null`, false},
	} {
		t.Run(name, func(t *testing.T) {
			variables := map[string]any{"object": *decode[any](t, c.object), "request": map[string]any{
				"userInfo": map[string]any{"username": c.user}, "operation": c.operation, "kind": map[string]any{"group": c.group, "kind": c.kind},
			}}
			matches := holds(t, stored.Spec.MatchConditions[0].Expression, variables)
			valid := holds(t, stored.Spec.Validations[0].Expression, variables)
			expect.Equal(t, matches && !valid, c.refused)
		})
	}
}
