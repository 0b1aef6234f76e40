//go:build e2e

package kubeadm_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/expirycmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	pki = "/etc/kubernetes/pki/"

	// With a version and an address given, kubeadm has nothing to ask of the network.
	baseConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.10}
nodeRegistration: {name: host-1, criSocket: "unix:///absent.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
`
)

// A row has the fields of kubeadm's report, and two of ours.
type row struct {
	Name              string    `json:"name"`
	ExpirationDate    time.Time `json:"expirationDate"`
	ResidualTime      int64     `json:"residualTime"`
	ExternallyManaged bool      `json:"externallyManaged"`
	CAName            string    `json:"caName"`
	Missing           bool      `json:"missing"`

	Path   string `json:"path"`
	Status string `json:"status"`
}

type report struct {
	Host         struct{ Kind, Layout string } `json:"host"`
	Certificates []row                         `json:"certificates"`
	Authorities  []row                         `json:"certificateAuthorities"`
}

// A host is a temporary directory that kubeadm takes for "/".
type host struct {
	t    *testing.T
	root string
}

func newHost(t *testing.T, clusterConfig string) host {
	h := host{t, t.TempDir()}
	testpki.Write(t, h.path("kubeadm.yaml"), baseConfig+clusterConfig)
	return h
}

func (h host) path(name string) string { return filepath.Join(h.root, name) }

func (h host) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h host) read(name string) []byte {
	h.t.Helper()
	data, err := os.ReadFile(h.path(name))
	h.must(err)
	return data
}

func (h host) remove(names ...string) {
	h.t.Helper()
	for _, name := range names {
		h.must(os.Remove(h.path(name)))
	}
}

// run fails the test if the tool fails, or is not on PATH.
func (h host) run(stdin []byte, tool string, args ...string) []byte {
	h.t.Helper()
	cmd := exec.CommandContext(h.t.Context(), tool, args...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = bytes.NewReader(stdin), &stderr
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + h.root}
	out, err := cmd.Output()
	if err != nil {
		h.t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return out
}

// kubeadm runs with no network, and --rootfs is a chroot, so it can write nowhere else.
func (h host) kubeadm(command string) []byte {
	h.t.Helper()
	args := []string{"--net"}
	if os.Geteuid() != 0 {
		args = append(args, "--map-root-user")
	}
	args = append(args, "kubeadm", "--rootfs", h.root)
	return h.run(nil, "unshare", append(append(args, strings.Fields(command)...), "--config", "/kubeadm.yaml")...)
}

func (h host) phases(phases ...string) {
	h.t.Helper()
	for _, phase := range phases {
		h.kubeadm("init phase " + phase)
	}
}

func (h host) decode(data []byte) report {
	h.t.Helper()
	var r report
	h.must(json.Unmarshal(data, &r))
	return r
}

// checkExpiration runs our command, and fails the test on any other exit code than the one wanted.
func (h host) checkExpiration(format string, wantExit int) []byte {
	h.t.Helper()
	var out bytes.Buffer
	root := &cobra.Command{Use: "kubelet-ca"}
	root.AddCommand(expirycmd.New())
	root.SetOut(&out)
	root.SetArgs([]string{"check-expiration", "--root", h.root, "-o", format})
	if exit := term.Main(root); exit != wantExit {
		h.t.Fatalf("exit code %d, want %d:\n%s", exit, wantExit, &out)
	}
	return out.Bytes()
}

var embeddedCert = regexp.MustCompile(`client-certificate-data: (\S+)`)

// opensslDate returns the expiry of the certificate in a PEM file or a kubeconfig.
func (h host) opensslDate(name string) time.Time {
	h.t.Helper()
	data := h.read(name)
	if match := embeddedCert.FindSubmatch(data); match != nil {
		var err error
		data, err = base64.StdEncoding.DecodeString(string(match[1]))
		h.must(err)
	}
	date, err := time.Parse("notAfter=Jan _2 15:04:05 2006 GMT\n", string(h.run(data, "openssl", "x509", "-noout", "-enddate")))
	h.must(err)
	return date
}
