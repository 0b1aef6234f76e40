package kubelet

import (
	"encoding/base64"
	"slices"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestClientCredentials(t *testing.T) {
	ca := testpki.CA("cluster")
	stored, other := ca.Leaf(testpki.AsClient("stored")), ca.Leaf(testpki.AsClient("other"))
	const current = defaultCertDir + "/kubelet-client-current.pem"
	encode := base64.StdEncoding.EncodeToString
	for name, test := range map[string]struct {
		user string
		want []string
	}{
		"duplicate":   {"{client-certificate: " + current + ", client-key: " + current + "}", []string{"stored"}},
		"embedded":    {"{client-certificate-data: " + encode(other.CertPEM()) + ", client-key-data: " + encode(other.KeyPEM()) + "}", []string{"stored", "other"}},
		"relative":    {"{client-certificate: pki/a.crt, client-key: pki/a.key}", []string{"stored", "other"}},
		"wrong key":   {"{client-certificate: pki/a.crt, client-key: " + current + "}", []string{"stored"}},
		"exec plugin": {"{exec: {command: aws}}", []string{"stored"}},
		"broken":      {"{", []string{"stored"}},
	} {
		t.Run(name, func(t *testing.T) {
			root := tree{
				current:                       "-> " + defaultCertDir + "/dated.pem",
				defaultCertDir + "/dated.pem": string(stored.CertPEM()) + string(stored.KeyPEM()),
				"/etc/kubernetes/pki/a.crt":   string(other.CertPEM()),
				"/etc/kubernetes/pki/a.key":   string(other.KeyPEM()),
				kubeadmKubeconfig: "current-context: b\ncontexts: [{name: a, context: {user: a}}, {name: b, context: {user: b}}]\n" +
					"users:\n- {name: a, user: {client-certificate: pki/a.crt, client-key: pki/a.key}}\n- name: b\n  user: " + test.user,
			}.write(t)
			var got []string
			for _, c := range ClientCredentials(root, Setup{CertDir: defaultCertDir, Kubeconfig: kubeadmKubeconfig}) {
				got = append(got, c.Chain[0].Subject.CommonName)
			}
			if !slices.Equal(got, test.want) {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
	if got := ClientCredentials(tree{}.write(t), Setup{}); len(got) != 0 {
		t.Errorf("a new node has %v", got)
	}
}
