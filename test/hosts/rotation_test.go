//go:build e2e

package hosts

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"net"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const runbook = "runbooks.md"

// rotate runs a block of the manual that rotates with a reissue, and meanwhile renews by hand where there is no agent.
func (c *cluster) rotate(page, block, flags string) (said string) {
	const active = `kubelet-ca ca status | awk '$1 == "*" {print $2}'`
	old := strings.TrimSpace(c.first.Until(active))
	rotated := make(chan error, 1)
	command := strings.Replace(strings.TrimSpace(c.Manual(page, block)), "30m", "5s", 1) + " --poll 1s " + flags
	go func() {
		result := c.first.Try(command)
		said = result.Output()
		rotated <- result.Err()
	}()
	c.first.Until("now=$(" + active + `) && [ "$now" != ` + old + " ]")
	c.first.Until("kubelet-ca doctor || true", "PASS     replicas")
	for _, node := range c.nodes {
		if !hasAgent(node) {
			follow(node, "rotation.md", "no-agent")
		}
	}
	c.Must(<-rotated)
	c.T.Log(said)
	return said
}

func hasAgent(m *vpc.Machine) bool { return m.Try("systemctl is-active kubelet-ca-agent").Err() == nil }

func (c *cluster) pins() string {
	return "caPins: [" + strings.Join(strings.Fields(c.first.Sh("kubelet-ca ca bundle --pins")), ", ") + "]\n"
}

// A thief has the active CA's key, and its cross certificate by the cluster CA.
type thief struct {
	ca    testpki.Pair
	cross string
}

func (c *cluster) stealActiveKey() thief {
	var stolen struct {
		CAs []struct {
			Chain string
			Key   struct{ Generated string }
			Cross []struct{ Certificate string }
		}
	}
	c.Must(json.Unmarshal([]byte(c.first.Sh("cat /var/lib/kubelet-ca/keyset-cache.json")), &stolen))
	ca := stolen.CAs[len(stolen.CAs)-1]
	return thief{cross: ca.Cross[0].Certificate, ca: testpki.Pair{
		Cert: testpki.Must(pkiutil.ParseCertificates([]byte(ca.Chain)))[0], Key: testpki.Must(pkiutil.ParsePrivateKey([]byte(ca.Key.Generated))),
	}}
}

// leafFor makes a certificate that a kubelet takes for its own. It would replace one with another subject at once.
func leafFor(m *vpc.Machine, ca testpki.Pair, edit func(*x509.Certificate)) testpki.Pair {
	return ca.Leaf(func(cert *x509.Certificate) {
		cert.Subject = pkix.Name{CommonName: policy.NodePrefix + m.Name, Organization: []string{policy.NodeGroup}}
		cert.DNSNames = []string{m.Name}
		cert.IPAddresses = []net.IP{net.ParseIP(m.IP)}
		edit(cert)
	})
}

const forgery = "/tmp/forged.pem"

// forge leaves a certificate for a host and for the server's name in /tmp/forged.pem there, with its chain and key.
func (t thief) forge(m *vpc.Machine) {
	leaf := leafFor(m, t.ca, func(c *x509.Certificate) { c.DNSNames = append(c.DNSNames, policy.ServerName) })
	m.Put(forgery, string(leaf.CertPEM())+t.cross+string(leaf.KeyPEM()))
}

func serveForgery(m *vpc.Machine) {
	m.Sh("ln -sf /tmp/forged.pem /var/lib/kubelet/pki/kubelet-server-current.pem && systemctl restart kubelet")
	wantServed(m, forgery)
}

// falseServer is a script in which an agent, with a copy of its state, dials a server that has the forgery.
const falseServer = `openssl s_server -quiet -www -accept 127.0.0.1:9447 -alpn h2 -cert /tmp/forged.pem -cert_chain /tmp/forged.pem >/tmp/false-server.log 2>&1 &
	trap "kill $!" EXIT
	until openssl s_client -connect 127.0.0.1:9447 </dev/null >/dev/null 2>&1; do sleep 0.1; done
	rm -rf /tmp/agent && cp -a /var/lib/kubelet-ca-agent /tmp/agent
	kubelet-ca-agent bootstrap --server 127.0.0.1:9447 --state-dir /tmp/agent --cert-dir /tmp/agent/pki --timeout 2s 2>&1 || true`

const distrusted = "it is not this cluster's kubelet-ca server"

// recoverFromLeak runs the runbook for a leaked key. The thief's kubelet is on the second control-plane host, which has no agent.
func (c *cluster) recoverFromLeak(second *vpc.Machine) {
	c.Step("the key of a generated CA leaks, and everyone accepts the thief")
	c.first.Sh("kubelet-ca ca stage && kubelet-ca ca promote")
	thief, worker := c.stealActiveKey(), c.nodes[1]
	thief.forge(second)
	thief.forge(worker)
	serveForgery(second)
	c.awaitLogsAndExec()
	wantServed(second, forgery)
	if said := worker.Sh(falseServer); strings.Contains(said, distrusted) || !strings.Contains(said, "no certificate") {
		c.T.Errorf("the agent should not be able to tell the false server yet:\n%s", said)
	}

	c.Step("rotate, with no verifier restarted")
	if said := c.rotate(runbook, "leak-rotate", ""); !strings.Contains(said, "will not reach 2 nodes") {
		c.T.Error("the rotation did not say which nodes would hold it up")
	}
	c.awaitLogsAndExec()
	c.Must(c.first.Try(c.Manual(runbook, "leak-forget")).Fails("kube-apiserver-"+second.Name, "metrics-server"))

	c.Step("restart the verifiers, forget the old CAs, and reset the agents")
	c.first.Until("kubelet-ca doctor", "kube-apiserver-"+c.first.Name+" reads the cluster CA's file")
	follow(c.first, runbook, "leak-restart")
	restartAPIServer(second, "rotation.md", "bundle-manifest")
	restartAPIServer(c.first, "rotation.md", "bundle-manifest")
	c.first.Until(c.Manual(runbook, "leak-forget"), "Done: forget")
	for _, node := range c.nodes {
		if hasAgent(node) {
			node.Sh("cat >>/etc/kubelet-ca/agent.yaml <<<'" + c.pins() + "'")
			follow(node, runbook, "leak-agent")
			node.Until("test -s /var/lib/kubelet-ca-agent/agent.json && kubelet-ca-agent status")
		}
	}
	c.wantThiefRejected(second, worker)
	follow(second, "rotation.md", "no-agent")
}

func (c *cluster) wantThiefRejected(second, worker *vpc.Machine) {
	c.Step("every verifier rejects the thief")
	serveForgery(second)
	for _, through := range []*vpc.Machine{c.first, second} {
		c.Await("logs to fail", func() error { return c.first.Try(logsAndExec(through, second)).Fails("signed by unknown authority") })
	}
	worker.Until(falseServer, distrusted)
	c.first.Until("kubelet-ca nodes list || true", "1 unknown-ca")
	for _, trusted := range []string{
		"cat " + bundleFile,
		kubectl + "get apiservice v1beta1.metrics.k8s.io --output 'jsonpath={.spec.caBundle}' | base64 --decode",
	} {
		second.Until(trusted+" >/tmp/trusted.pem; ! openssl verify -CAfile /tmp/trusted.pem -untrusted /tmp/forged.pem /tmp/forged.pem 2>&1", "unable to get local issuer")
	}
	c.first.Until(kubectl+"logs deployment/metrics-server | grep "+second.IP, "signed by unknown authority")
}

// useClusterAPIsCA gives a host a cluster CA like Cluster API's, which `kubeadm init` then keeps.
func useClusterAPIsCA(m *vpc.Machine) {
	m.Sh(`mkdir -p /etc/kubernetes/pki && cd /etc/kubernetes/pki
		openssl req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out ca.crt -subj /CN=kubernetes -days 3650 \
			-addext basicConstraints=critical,CA:TRUE,pathlen:0 -addext keyUsage=critical,digitalSignature,keyEncipherment,keyCertSign`)
}
