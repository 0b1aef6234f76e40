//go:build e2e

package dist_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"net/netip"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	cluster = "dist"
	account = "111122223333"
	role    = "node"

	// patience bounds a whole enrolment, which may share its cores with a linker.
	patience = 2 * time.Minute
)

// programs are the paths of one installation's binaries.
type programs struct{ admin, agent, server string }

// enrol has the agent get a certificate from the server, and verifies it with the bundle that the admin CLI prints.
func enrol(t *testing.T, p programs) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	cloud := awssim.New(awssim.Options{Region: "us-west-2", Account: account})
	aws, err := cloud.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(aws.Close)
	ip := netip.MustParseAddr("10.0.1.11")
	node := awssim.Instance{
		ID: "i-0a1b2c3d4e5f60001", Role: role, PrivateDNSName: cloud.PrivateDNSName(ip),
		Tags:       map[string]string{"kubernetes.io/cluster/" + cluster: "owned"},
		Interfaces: []awssim.Interface{{IPv4: []netip.Addr{ip}}},
	}
	cloud.Put(node)

	ca, state, root := testpki.CA("kubernetes"), t.TempDir(), t.TempDir()
	caCert, caKey := ca.Files(t)
	serverEnv := aws.Env(cloud.NewCredentials(awssim.Principal{Role: "control-plane", Session: "server"}))
	address := serve(t, isolated(ctx, t,
		append(serverEnv, "KUBELET_CA_POLICY_SOURCE_ADDRESS=ignore", "KUBELET_CA_POLICY_API_SERVER_CERT="+filepath.Join(state, "none.crt")),
		p.server, "--cluster-name", cluster, "--node-role", "arn:aws:iam::"+account+":role/"+role,
		"--ca-cert", caCert, "--ca-key", caKey, "--state-dir", state,
		"--listen", "127.0.0.1:0", "--http-listen", "", "--log-format", "json"))

	testpki.Write(t, filepath.Join(root, "ca.crt"), ca.CertPEM())
	output(t, isolated(ctx, t, aws.InstanceEnv(node.ID),
		p.agent, "bootstrap", "--root", root, "--config", testpki.Write(t, filepath.Join(root, "agent.yaml"), "clusterName: "+cluster),
		"--server", address, "--ca-file", "/ca.crt", "--cert-dir", "/pki", "--node-name", node.PrivateDNSName))

	bundle := output(t, isolated(ctx, t, serverEnv, p.admin, "ca", "bundle", "--socket", filepath.Join(state, "admin.sock")))
	verify(t, read(t, filepath.Join(root, "pki/kubelet-server-current.pem")), []byte(bundle), node.PrivateDNSName, ip.String())
}

func verify(t *testing.T, pair, bundle []byte, hosts ...string) {
	t.Helper()
	installed, err := tls.X509KeyPair(pair, pair)
	if err != nil {
		t.Fatal(err)
	}
	roots, err := pkiutil.ParseCertificates(bundle)
	if err != nil {
		t.Fatal(err)
	}
	for _, host := range hosts {
		if _, err := installed.Leaf.Verify(x509.VerifyOptions{Roots: pkiutil.NewPool(roots...), DNSName: host}); err != nil {
			t.Errorf("as %s: %v", host, err)
		}
	}
}

// isolated inherits no variable, so that no real credential, endpoint, proxy or cluster is within reach.
func isolated(ctx context.Context, t *testing.T, env []string, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = t.TempDir()
	cmd.Env = append([]string{"HOME=" + cmd.Dir}, env...)
	return cmd
}

// serve starts a server, and returns the address that it logs. It stops with its command's context.
func serve(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 30 * time.Second
	stderr, err := cmd.StderrPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	serving, exited := make(chan string, 1), make(chan struct{})
	go func() {
		defer close(exited)
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			t.Log("server:", lines.Text())
			var record struct{ Msg, Address string }
			if json.Unmarshal(lines.Bytes(), &record) == nil && record.Msg == "serving" {
				serving <- record.Address
			}
		}
		_ = cmd.Wait() // after a cancellation it reports that, so the exit code is checked instead
	}()
	t.Cleanup(func() {
		<-exited
		if !cmd.ProcessState.Success() {
			t.Errorf("the server ended with %s", cmd.ProcessState)
		}
	})
	select {
	case address := <-serving:
		return address
	case <-exited:
		t.Fatal("the server ended before it served")
		return ""
	}
}
