package agent_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/client/agent"
	"github.com/kubeletca/kubelet-ca/internal/config/agentconfig"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	storeEntry = "/var/lib/kubelet/pki/kubelet-server-current.pem"
	certFile   = "/etc/kubelet/serving.crt"
	keyFile    = "/etc/kubelet/serving.key"
	storeMode  = "serverTLSBootstrap: true"
	fileMode   = "tlsCertFile: " + certFile + "\ntlsPrivateKeyFile: " + keyFile
)

// A host is a kubeadm node's file system, on a simulated instance.
type host struct {
	t   *testing.T
	bed *testbed.Bed
	testbed.Member
	root      string
	cert, key string
	config    agentconfig.Config
	env       agentconfig.Environment
	log       expect.Buffer
}

func newHost(t *testing.T, bed *testbed.Bed, mode string) *host {
	t.Helper()
	h := &host{t: t, bed: bed, root: t.TempDir(), config: agentconfig.Default()}
	if h.cert, h.key = h.root+storeEntry, h.root+storeEntry; mode == fileMode {
		h.cert, h.key = h.root+certFile, h.root+keyFile
	}
	// The address keeps the agent's probe on loopback.
	h.write("/var/lib/kubelet/config.yaml", "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\naddress: 127.0.0.1\n"+mode+"\n")
	h.write("/var/lib/kubelet/kubeadm-flags.env", `KUBELET_KUBEADM_ARGS=""`)
	h.write("/etc/kubernetes/pki/ca.crt", string(bed.CA.CertPEM()))
	h.config.Root, h.config.Servers, h.config.ClusterName = h.root, []string{bed.Server.Address}, sandbox.Cluster
	h.config.HTTPListen, h.config.Interval, h.config.Timeout = "", 50*time.Millisecond, time.Minute
	h.config.RestartCommand, h.config.KubeletPort = "echo >>"+h.root+"/restarts", closedPort(t)
	h.env.Log = slog.New(slog.NewTextHandler(&h.log, nil))
	h.moveTo(bed.Launch())
	return h
}

// closedPort returns a port of the test's own on which nothing answers TLS.
func closedPort(t *testing.T) int {
	t.Helper()
	return listen(t, func(net.Conn) {})
}

func listen(t *testing.T, serve func(net.Conn)) int {
	t.Helper()
	listener := testpki.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serve(conn)
			_ = conn.Close()
		}
	}()
	return int(netip.MustParseAddrPort(listener.Addr().String()).Port())
}

func (h *host) moveTo(node testbed.Member) {
	h.Member, h.env.AWS = node, h.bed.AWS.InstanceConfig(node.Credentials, node.ID)
}

func (h *host) write(path, content string) { testpki.Write(h.t, h.root+path, content) }

func (h *host) bootstrap() error {
	return testpki.Must(agent.New(h.config, h.env)).Bootstrap(h.t.Context())
}

// run starts the agent, until stop or the end of the test.
func (h *host) run() (stop func()) {
	ctx, cancel := context.WithCancel(h.t.Context())
	a := testpki.Must(agent.New(h.config, h.env))
	var running sync.WaitGroup
	running.Go(func() {
		if err := a.Run(ctx); err != nil {
			h.t.Error(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	h.t.Cleanup(stop)
	return stop
}

// load reads the pair as a kubelet would.
func (h *host) load() (tls.Certificate, error) { return tls.LoadX509KeyPair(h.cert, h.key) }

func (h *host) names() []string { return pkiutil.Names(testpki.Must(h.load()).Leaf) }

func (h *host) restarts() int {
	data, _ := os.ReadFile(h.root + "/restarts")
	return len(data)
}

// files returns the content of every file and link.
func (h *host) files() map[string]string {
	files := map[string]string{}
	expect.OK(h.t, filepath.WalkDir(h.root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			content, _ := os.ReadFile(path) // none for a link to a directory
			files[path] = string(content)
		}
		return err
	}))
	return files
}

// A kubelet loads its pair at each restart, and serves that until the next.
type kubelet struct {
	mu sync.Mutex
	// reloads makes it follow its files, as 1.36 does. stuck keeps even a restart from helping.
	reloads, stuck bool
	loaded         tls.Certificate
	starts, probes int
}

func (h *host) startKubelet(k *kubelet) *kubelet {
	k.loaded, _ = h.load()
	config := &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.probes++
		if cert, err := h.load(); err == nil && !k.stuck && (k.reloads || h.restarts() > k.starts) {
			k.loaded, k.starts = cert, h.restarts()
		}
		if k.loaded.Leaf == nil {
			return nil, errors.New("no certificate")
		}
		return new(k.loaded), nil
	}}
	h.config.KubeletPort = listen(h.t, func(conn net.Conn) { _ = tls.Server(conn, config).HandshakeContext(h.t.Context()) })
	return k
}

// awaitRounds returns once the agent has looked at the kubelet several more times, so it has had its chance to misbehave.
func (k *kubelet) awaitRounds(t *testing.T) {
	t.Helper()
	count := func() int {
		k.mu.Lock()
		defer k.mu.Unlock()
		return k.probes
	}
	want := count() + 10
	expect.Eventually(t, func() error { return expect.True(count() >= want, "more rounds") })
}

func (h *host) awaitServed(k *kubelet, other tls.Certificate) {
	h.t.Helper()
	expect.Eventually(h.t, func() error {
		k.mu.Lock()
		defer k.mu.Unlock()
		return expect.True(k.loaded.Leaf != nil && !k.loaded.Leaf.Equal(other.Leaf), "a new certificate; the agent says:\n"+h.log.String())
	})
}
