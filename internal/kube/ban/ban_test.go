package ban_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const key = "kubelet-ca.internal/ban"

func decode[T any](t *testing.T, text string) *T {
	object := new(T)
	expect.OK(t, json.Unmarshal([]byte(text), object))
	return object
}

func TestReachFindsEveryWayToASecret(t *testing.T) {
	pod := decode[corev1.Pod](t, `{"metadata": {"namespace": "shop", "name": "web"}, "spec": {
		"serviceAccountName": "web", "automountServiceAccountToken": false, "imagePullSecrets": [{"name": "pull"}],
		"initContainers": [{"envFrom": [{"secretRef": {"name": "all-keys"}}, {"configMapRef": {"name": "public"}}]}],
		"ephemeralContainers": [{"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "one-key"}}}]}],
		"volumes": [
			{"secret": {"secretName": "mounted"}}, {"secret": {"secretName": "no\nname"}},
			{"projected": {"sources": [{"secret": {"name": "projected"}}]}},
			{"csi": {"nodePublishSecretRef": {"name": "inline"}}},
			{"persistentVolumeClaim": {"claimName": "data"}}, {"persistentVolumeClaim": {"claimName": "gone"}},
			{"name": "scratch", "ephemeral": {}}]}}`)
	client := fake.NewSimpleClientset(
		decode[corev1.PersistentVolumeClaim](t, `{"metadata": {"namespace": "shop", "name": "data"}, "spec": {"volumeName": "disk"}}`),
		decode[corev1.PersistentVolumeClaim](t, `{"metadata": {"namespace": "shop", "name": "web-scratch"}, "spec": {"volumeName": "share"}}`),
		decode[corev1.PersistentVolume](t, `{"metadata": {"name": "disk"}, "spec": {"csi": {
			"nodeStageSecretRef": {"namespace": "csi", "name": "stage"}, "controllerPublishSecretRef": {"namespace": "csi", "name": "controller"}}}}`),
		decode[corev1.PersistentVolume](t, `{"metadata": {"name": "share"}, "spec": {"azureFile": {"secretNamespace": "azure", "secretName": "share"}}}`),
	)
	var found []string
	for _, e := range testpki.Must(ban.Reach(t.Context(), client, []corev1.Pod{*pod})) {
		found = append(found, string(e.Kind)+" "+e.Name)
	}
	expect.Equal(t, found, []string{
		"serviceAccount shop/web", "secret azure/share", "secret csi/stage", "secret shop/all-keys", "secret shop/inline",
		"secret shop/mounted", "secret shop/one-key", "secret shop/projected", "secret shop/pull",
	})
}

func TestATenantCannotMakeABanTooLargeToStore(t *testing.T) {
	var many []audit.Exposure
	for i := range 5000 {
		many = append(many, audit.Exposure{Kind: audit.ExposedSecret, Name: fmt.Sprint("shop/", strings.Repeat("s", 200), i)})
	}
	b := &ban.Ban{Node: "rack1"}
	b.Add(many...)
	b.Add(audit.Exposure{Kind: audit.ExposedCertificate, Name: "serving 1"})
	client := fake.NewSimpleClientset()
	expect.OK(t, ban.Put(t.Context(), client, b))
	stored := testpki.Must(client.AdmissionregistrationV1().ValidatingAdmissionPolicies().Get(t.Context(), ban.ObjectName("rack1"), metav1.GetOptions{}))
	expect.OK(t, apivalidation.ValidateAnnotationsSize(stored.Annotations))
	expect.OK(t, expect.Contains(stored.Annotations[key], "no room for everything", "serving 1"))
}

func TestABanThatCannotBeReadIsReported(t *testing.T) {
	for want, edit := range map[string]func(*metav1.ObjectMeta){
		"format version": func(meta *metav1.ObjectMeta) { meta.Labels[key] = "2" },
		"is damaged":     func(meta *metav1.ObjectMeta) { meta.Annotations[key] = `{"node": "another"}` },
	} {
		client := fake.NewSimpleClientset()
		expect.OK(t, ban.Put(t.Context(), client, &ban.Ban{Node: "rack1"}))
		policies := client.AdmissionregistrationV1().ValidatingAdmissionPolicies()
		stored := testpki.Must(policies.Get(t.Context(), ban.ObjectName("rack1"), metav1.GetOptions{}))
		edit(&stored.ObjectMeta)
		testpki.Must(policies.Update(t.Context(), stored, metav1.UpdateOptions{}))
		expect.OK(t, ban.Put(t.Context(), client, &ban.Ban{Node: "rack2"}))
		bans, err := ban.List(t.Context(), client)
		expect.Error(t, err, want)
		expect.Equal(t, bans.Nodes(), []string{"rack2"})
	}
}
