package server_test

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// Uninstalling deletes by this label.
func TestEveryObjectThatTheServerMakesHasItsLabel(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.Config.Keyset.Store = serverconfig.Secret
	c.start()
	expect.Eventually(t, func() error {
		var made []string
		for _, action := range c.api.Actions() {
			if create, ok := action.(k8stesting.CreateAction); ok {
				object := create.GetObject().(metav1.Object)
				if made = append(made, object.GetName()); object.GetLabels()["app.kubernetes.io/managed-by"] != "kubelet-ca" {
					t.Fatalf("%s has the labels %v", object.GetName(), object.GetLabels())
				}
			}
		}
		return expect.Contains(strings.Join(made, " "), "kubelet-ca-leader", "kubelet-ca-replica-", "kubelet-ca-keyset", "kubelet-ca-bundle")
	})
}
