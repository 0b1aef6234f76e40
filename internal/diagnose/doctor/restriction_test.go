package doctor

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// answeringNodes returns an API server that refuses a node's dry run with these words or, with none, lets it through.
func answeringNodes(t *testing.T, refusal string) *rest.Config {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("dryRun") != "All" || r.Header.Get("Impersonate-Group") != "system:nodes" {
			t.Errorf("%s is no dry run as a node", r.URL)
		}
		w.Header().Set("Content-Type", "application/json")
		if refusal == "" {
			_, _ = fmt.Fprint(w, `{"apiVersion": "v1", "kind": "Node"}`)
			return
		}
		w.WriteHeader(http.StatusForbidden)
		_, _ = fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Forbidden", "code": 403, "message": %q}`, refusal)
	}))
	t.Cleanup(api.Close)
	return &rest.Config{Host: api.URL}
}

func TestNodeRestrictionIsSeenAtWorkOrElseReadFromTrustedFlags(t *testing.T) {
	const restricted, mayNotTry = `node "x" is not allowed to set the following labels: y`, `User "viewer" cannot impersonate`
	with := func(node string) runtime.Object {
		return kubesim.Mirror(node, "kube-apiserver", "--enable-admission-plugins=Other,NodeRestriction")
	}
	without := func(node string) runtime.Object {
		return kubesim.Mirror(node, "kube-apiserver", "--enable-admission-plugins=Other")
	}
	for name, tc := range map[string]struct {
		refusal string
		pods    []runtime.Object
		want    result
	}{
		"seen on":                    {restricted, nil, pass},
		"seen on, with no flag":      {restricted, []runtime.Object{without("cp1")}, pass},
		"seen on, but not all hosts": {restricted, []runtime.Object{with("cp1"), without("cp2")}, fail},
		"seen off, despite the flag": {"", []runtime.Object{with("cp1")}, fail},
		"the flag":                   {mayNotTry, []runtime.Object{with("cp1"), without("worker")}, pass},
		"no flag":                    {mayNotTry, []runtime.Object{without("cp1")}, fail},
		"only a worker's word":       {mayNotTry, []runtime.Object{with("worker")}, notRun},
	} {
		t.Run(name, func(t *testing.T) {
			client := fake.NewSimpleClientset(append(tc.pods, kubesim.ControlPlane("cp1"), kubesim.ControlPlane("cp2"), kubesim.Worker("worker"))...)
			e := &exam{Cluster: &Cluster{Client: client, config: answeringNodes(t, tc.refusal)}}
			c := &check{Result: pass}
			if err := e.checkRestriction(t.Context(), c); err != nil {
				expect.Error(t, err, "cannot tell")
				c.Result = notRun
			}
			expect.Equal(t, c.Result, tc.want)
		})
	}
}

func TestWithoutNodeRestrictionTheAnswerIsNo(t *testing.T) {
	const pod = "{apiVersion: v1, kind: Pod, metadata: {namespace: kube-system, name: a, labels: {component: kube-apiserver}}, spec: {containers: [{name: kube-apiserver}]}}"
	expect.OK(t, expect.Contains(examine(t, testpki.CA("ca"), nil, pod), `"answer":"no"`, `"name":"node-restriction","result":"fail"`))
}
