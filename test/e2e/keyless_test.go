//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

// Whoever hosts a keyless server has its token.
func TestAKeylessServersAccountCanWriteOnlyItsOwnObjects(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		c := h.NewCluster()
		c.StartControlPlane()
		c.InstallChart(lab.KeylessValues)
		c.StartServers(1)
		asServer := func(manifest string) lab.Result {
			return c.Try("kubectl", "--kubeconfig", c.TokenKubeconfig("kubelet-ca"), "--namespace", "kube-system", "create", "--validate=false",
				"--filename", c.Write(c.Dir+"/object.yaml", manifest))
		}
		const secret, configMap, lease = "{apiVersion: v1, kind: Secret, ", "{apiVersion: v1, kind: ConfigMap, ", "{apiVersion: coordination.k8s.io/v1, kind: Lease, "
		for manifest, want := range map[string]string{
			secret + "metadata: {name: bootstrap-token-abcdef}, type: bootstrap.kubernetes.io/token}":                                                              "no Secret but its keyset",
			secret + "metadata: {name: kubelet-ca-keyset, annotations: {kubernetes.io/service-account.name: default}}, type: kubernetes.io/service-account-token}": "no Secret but its keyset",
			configMap + "metadata: {name: kubelet-ca-enabled}}":                                                                                                    "no ConfigMap but",
			lease + "metadata: {name: kube-controller-manager}}":                                                                                                   "only its own Leases",
		} {
			c.Await("the policy to refuse "+manifest, func() error { return asServer(manifest).Fails(want) })
		}
		c.Must(asServer(lease + "metadata: {name: kubelet-ca-other}}").Err())

		c.Step("Helm keeps the Pods off the workers if there is any other Node")
		pinned := func() bool {
			rendered := c.Run("helm", "template", "kubelet-ca", c.Repo+"/deploy/helm/kubelet-ca", "--dry-run=server", "--take-ownership", "--namespace", "kube-system",
				"--values", c.Dir+"/values.yaml", "--show-only", "templates/server.yaml")
			return strings.Contains(rendered, `node-role.kubernetes.io/control-plane: ""`)
		}
		c.Apply("{apiVersion: v1, kind: Node, metadata: {name: worker}}")
		expect.Equal(c.T, pinned(), false)
		c.Apply(`{apiVersion: v1, kind: Node, metadata: {name: cp, labels: {node-role.kubernetes.io/control-plane: ""}}}`)
		expect.Equal(c.T, pinned(), true)
	})
}
