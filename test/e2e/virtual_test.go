//go:build e2e

package e2e

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

const virtualNode = "virtual-1"

// startVirtualPod replaces the virtual kubelet's pod, and returns a client with a token bound to it.
func startVirtualPod(c *lab.Cluster, ip string) kubernetes.Interface {
	c.DeletePod("virtual")
	c.CreatePod(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "virtual"},
		Spec:       corev1.PodSpec{ServiceAccountName: "virtual", Containers: []corev1.Container{{Name: "main", Image: "none"}}},
	}, ip)
	return c.WithToken(c.Token("virtual", "--bound-object-kind=Pod", "--bound-object-name=virtual"))
}

func checkVirtualKubelet(c *lab.Cluster, signer *lab.Process) {
	c.Step("kubectl logs works against a virtual kubelet")
	const firstIP, secondIP = "192.0.2.200", "192.0.2.201"
	c.Apply(`
{apiVersion: v1, kind: ServiceAccount, metadata: {name: virtual, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: virtual}
rules:
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests, certificatesigningrequests/approval], verbs: [create, update]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: virtual}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: virtual}
subjects: [{kind: ServiceAccount, name: virtual, namespace: kube-system}]
---
apiVersion: v1
kind: Node
metadata: {name: ` + virtualNode + `}
status: {addresses: [{type: InternalIP, address: ` + firstIP + `}], daemonEndpoints: {kubeletEndpoint: {Port: 10250}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: remote, namespace: kube-system}, spec: {nodeName: ` + virtualNode + `, containers: [{name: app, image: none}]}}`)
	c.AddAddress(firstIP)
	client, key := startVirtualPod(c, firstIP), rsaKey()
	chain, refusal := c.AwaitCSR(c.FileCSR(client, key, virtualNode, firstIP).Name)
	if refusal != "" || !c.Audited(chain[0]) {
		c.T.Fatalf("not issued by us: %s", refusal)
	}
	logs := func(cert tls.Certificate) lab.Result {
		listener, err := new(net.ListenConfig).Listen(c.Ctx(), "tcp", firstIP+":10250")
		c.Must(err)
		kubelet := &http.Server{ReadTimeout: time.Minute, TLSConfig: &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}}
		kubelet.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "served "+r.URL.Path) })
		go func() { _ = kubelet.ServeTLS(listener, "", "") }()
		defer func() { c.Must(kubelet.Close()) }()
		return c.Try("kubectl", "-n", "kube-system", "logs", "remote")
	}
	c.Must(logs(testpki.Pair{}.Leaf().TLS()).Fails("x509"))
	c.Must(logs(testpki.Pair{Cert: chain[0], Key: key}.TLS()).Succeeds("served /containerLogs/kube-system/remote/app"))

	c.Step("after a restart it gets its new IP only, and never a real node's name")
	client = startVirtualPod(c, secondIP)
	wants := map[string]string{
		c.FileCSR(client, key, virtualNode, secondIP).Name:                          "",
		c.FileCSR(client, key, virtualNode, firstIP).Name:                           "Denied SAN_NOT_BACKED",
		c.FileCSR(client, key, nodeA, secondIP).Name:                                "Denied REQUESTER_MISMATCH",
		c.FileCSR(c.WithToken(c.Token("virtual")), key, virtualNode, secondIP).Name: "Denied POD_NOT_LIVE",
	}
	for name, want := range wants {
		if _, refusal := c.AwaitCSR(name); strings.Split(refusal, ":")[0] != want {
			c.T.Errorf("got %q, want %q", refusal, want)
		}
	}

	c.Step("with the other signer off, policy binds one that approves its own requests")
	signer.Stop()
	for ip, want := range map[string]string{secondIP: "", "192.0.2.31": "Failed SAN_NOT_BACKED"} {
		// Like Admiralty, it updates the object that it created, and cannot take a conflict.
		request := c.FileCSR(client, key, virtualNode, ip)
		request.Status.Conditions = []certsv1.CertificateSigningRequestCondition{{Type: certsv1.CertificateApproved, Status: corev1.ConditionTrue}}
		_, err := client.CertificatesV1().CertificateSigningRequests().UpdateApproval(c.Ctx(), request.Name, request, metav1.UpdateOptions{})
		c.Must(err)
		if _, refusal := c.AwaitCSR(request.Name); strings.Split(refusal, ":")[0] != want {
			c.T.Errorf("for %s got %q, want %q", ip, refusal, want)
		}
	}
	c.StartSigner()
}
