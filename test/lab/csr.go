//go:build e2e

package lab

import (
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net/netip"
	"strings"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// NewCSR returns the request that a kubelet would file.
func NewCSR(key crypto.Signer, node string, sans ...string) *certsv1.CertificateSigningRequest {
	var names policy.Names
	for _, san := range sans {
		if addr, err := netip.ParseAddr(san); err == nil {
			names.IPs = append(names.IPs, addr)
		} else {
			names.DNS = append(names.DNS, san)
		}
	}
	return &certsv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Spec: certsv1.CertificateSigningRequestSpec{
		SignerName: certsv1.KubeletServingSignerName, Usages: []certsv1.KeyUsage{certsv1.UsageDigitalSignature, certsv1.UsageServerAuth},
		Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: testpki.Must(policy.NewCSR(key, node, names))}),
	}}
}

// File creates a request as the user of client.
func (c *Cluster) File(client kubernetes.Interface, request *certsv1.CertificateSigningRequest) *certsv1.CertificateSigningRequest {
	c.T.Helper()
	request, err := client.CertificatesV1().CertificateSigningRequests().Create(c.Ctx(), request, metav1.CreateOptions{})
	c.Must(err)
	return request
}

// FileCSR is File on NewCSR.
func (c *Cluster) FileCSR(client kubernetes.Interface, key crypto.Signer, node string, sans ...string) *certsv1.CertificateSigningRequest {
	c.T.Helper()
	return c.File(client, NewCSR(key, node, sans...))
}

// CSR returns a request as it is now.
func (c *Cluster) CSR(name string) *certsv1.CertificateSigningRequest {
	c.T.Helper()
	request, err := c.Client.CertificatesV1().CertificateSigningRequests().Get(c.Ctx(), name, metav1.GetOptions{})
	c.Must(err)
	return request
}

// AwaitCSR waits for a request to close. It returns its chain, or else the reason and message of its refusal.
func (c *Cluster) AwaitCSR(name string) (chain []*x509.Certificate, refusal string) {
	c.T.Helper()
	var request *certsv1.CertificateSigningRequest
	c.Await("an answer to "+name, func() error {
		if request = c.CSR(name); kube.Open(request) {
			return errors.New("it is open")
		}
		return nil
	})
	for _, condition := range request.Status.Conditions {
		if condition.Type != certsv1.CertificateApproved {
			return nil, string(condition.Type) + " " + condition.Reason + ": " + condition.Message
		}
	}
	return testpki.Must(pkiutil.ParseCertificates(request.Status.Certificate)), ""
}

// AsNode returns a client that the API server takes for a node's kubelet.
func (c *Cluster) AsNode(name string) kubernetes.Interface {
	config := rest.CopyConfig(c.REST)
	config.Impersonate = rest.ImpersonationConfig{UserName: policy.NodePrefix + name, Groups: []string{policy.NodeGroup}}
	return kubernetes.NewForConfigOrDie(config)
}

// WithToken returns a client that has only a bearer token.
func (c *Cluster) WithToken(token string) kubernetes.Interface {
	config := rest.AnonymousClientConfig(c.REST)
	config.BearerToken = token
	return kubernetes.NewForConfigOrDie(config)
}

// TokenKubeconfig writes a kubeconfig for a service account in kube-system, and returns its path.
func (c *Cluster) TokenKubeconfig(account string) string {
	return c.Write(c.Dir+"/"+account+".conf", `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": "`+c.REST.Host+`", "certificate-authority": "`+CAFile+`"}}],
		"users": [{"name": "u", "user": {"token": "`+c.Token(account)+`"}}],
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]}`)
}

// Token returns a token of a service account in kube-system.
func (c *Cluster) Token(account string, flags ...string) string {
	return strings.TrimSpace(c.Run(append([]string{"kubectl", "-n", "kube-system", "create", "token", account}, flags...)...))
}
