//go:build e2e

package hosts

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	storeFile  = "/var/lib/kubelet/pki/kubelet-server-current.pem"
	tlsFile    = "/var/lib/kubelet/pki/serving.crt"
	tlsKeyFile = "/var/lib/kubelet/pki/serving.key"
)

// TestNewestKubernetes installs, renews and rotates, and tries how Kubernetes 1.36 reloads files and chooses a mode.
func TestNewestKubernetes(t *testing.T) {
	vpc.Run(t, vpc.Newest, func(v *vpc.VPC) {
		v.Step("a cluster of Kubernetes %s", v.Version)
		c := newCluster(v)
		worker := c.launch(vpc.Worker)
		c.first.PatientWithNodes = true
		c.init()
		worker.Join()
		follow(c.first, guide, "cli")
		c.turnOn("role/nodes")
		c.awaitDoctor("metrics-server", "kubelets", "rival-signer", "kubeadm-upgrade", "kube-apiserver", "apiservice")
		c.renewInStoreMode(worker)

		c.Step("a rotation")
		c.Must(c.fromLaptop("kubelet-ca ca rotate --renew-nodes --restart-verifiers --poll 1s").Succeeds("neither metrics-server nor kube-apiserver trusts a retired CA"))
		c.awaitVerified()
		c.first.Until("pgrep --list-full --exact kube-apiserver", "--kubelet-certificate-authority="+bundleFile)

		// This comes early, because kube-apiserver takes up to five minutes to read the new CA.
		wantSameAPIServer := noteProcess(c.first, "kube-apiserver")
		c.first.Sh("kubelet-ca ca stage && kubelet-ca ca promote")
		c.renewInFileMode(worker)
		c.setBothModes(worker)

		c.Step("kube-apiserver accepts a CA that it can know only by reading its file again")
		newest := c.stealActiveKey()
		newest.cross = ""
		newest.forge(worker)
		worker.Sh("systemctl disable --now kubelet-ca-agent kubelet-ca-bootstrap")
		serveForgery(worker)
		c.first.Until(logsAndExec(c.first, worker), "logged", "executed")
		wantServed(worker, forgery)
		wantSameAPIServer()
	})
}

// renewInStoreMode gives a kubelet a certificate that ends soon, so that it renews by itself.
func (c *cluster) renewInStoreMode(node *vpc.Machine) {
	c.Step("a kubelet in store mode renews")
	ca := testpki.Pair{
		Cert: testpki.Must(pkiutil.ParseCertificates([]byte(c.first.Sh("cat " + clusterCA))))[0],
		Key:  testpki.Must(pkiutil.ParsePrivateKey([]byte(c.first.Sh("cat /etc/kubernetes/pki/ca.key")))),
	}
	brief := leafFor(node, ca, func(cert *x509.Certificate) {
		cert.NotBefore = time.Now()
		cert.NotAfter = cert.NotBefore.Add(45 * time.Second)
	})
	node.Put(forgery, string(brief.CertPEM())+string(brief.KeyPEM()))
	serveForgery(node)
	c.awaitNextCertificate(node, func() {})
	c.wantDoors(node, "csr")
}

// awaitNextCertificate waits until, after cause, the same kubelet shows another good certificate to a client that dials by IP.
func (c *cluster) awaitNextCertificate(node *vpc.Machine, cause func()) {
	c.T.Helper()
	wantSameKubelet := noteProcess(node, "kubelet")
	old := servedSerial(node)
	cause()
	c.Await("the next certificate", func() error { return expect.True(servedSerial(node) != old, "another serial") })
	c.awaitVerdict("ok")
	c.first.Until(logsAndExec(c.first, node), "logged", "executed")
	wantSameKubelet()
}

func (c *cluster) renewInFileMode(node *vpc.Machine) {
	c.Step("a kubelet in file mode takes up the agent's certificate with no restart")
	follow(node, "agent.md", "agent")
	node.Put("/etc/kubelet-ca/agent.yaml", c.Manual("agent.md", "config")+c.pins())
	node.Sh(`sed -i 's|^serverTLSBootstrap:.*|tlsCertFile: ` + tlsFile + `\ntlsPrivateKeyFile: ` + tlsKeyFile + `|' ` + kubeletConfig + `
		kubelet-ca-agent bootstrap && systemctl restart kubelet && systemctl enable --now kubelet-ca-agent kubelet-ca-bootstrap`)
	node.Until("kubelet-ca-agent status --output json", `"mode": "file"`)
	wantServed(node, tlsFile)
	reissue := "kubelet-ca nodes reissue " + node.Name + " --within 1s"
	c.first.Until(reissue+" --dry-run", "Agents: 1.")
	c.awaitNextCertificate(node, func() { c.T.Log(c.first.Sh(reissue)) })
	wantServed(node, tlsFile)
	node.Until("kubelet-ca-agent status")
}

func (c *cluster) setBothModes(node *vpc.Machine) {
	c.Step("store mode wins over a file, for the kubelet and for the agent")
	node.Sh("echo 'serverTLSBootstrap: true' >>" + kubeletConfig + " && systemctl restart kubelet")
	node.Until("kubelet-ca-agent status --output json", `"mode": "store"`)
	wantServed(node, storeFile)
	if serialIn(node, storeFile) == serialIn(node, tlsFile) {
		c.T.Error("both files have one certificate, so this shows nothing")
	}
}
