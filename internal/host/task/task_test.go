package task_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kubeletca/kubelet-ca/internal/host/hostfs"
	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A host has a kubelet that serves good once it has restarted in store mode.
type host struct {
	task.Host
	t        *testing.T
	ca       testpki.Pair
	address  string
	good     testpki.Pair
	served   atomic.Pointer[tls.Certificate]
	restarts int
}

const link = "var/lib/kubelet/pki/kubelet-server-current.pem"

func newHost(t *testing.T) *host {
	h := &host{t: t, ca: testpki.CA("ca")}
	h.good = h.ca.Leaf(func(c *x509.Certificate) { c.IPAddresses = []net.IP{{127, 0, 0, 1}} })
	h.Root, h.Systemctl = hostfs.Root(t.TempDir()), h.systemctl
	h.put("etc/systemd/system/kubelet.service", "[Service]\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nEnvironmentFile=-/etc/default/kubelet\n"+
		"ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml $KUBELET_EXTRA_ARGS\n")
	h.put("etc/default/kubelet", "# mine\nKUBELET_EXTRA_ARGS=\"--v=2\"")
	h.put("var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\n")
	h.put("var/lib/kubelet/pki/kubelet.crt", "own")
	h.served.Store(new(testpki.Pair{}.Leaf().TLS()))
	h.address = testpki.Must(kubesim.Serve(t.Context(), func() (tls.Certificate, error) { return *h.served.Load(), nil })).String()
	return h
}

func (h *host) path(name string) string  { return filepath.Join(string(h.Root), name) }
func (h *host) put(name, content string) { testpki.Write(h.t, h.path(name), content) }

func (h *host) systemctl(_ context.Context, args ...string) error {
	if args[0] != "restart" {
		return nil
	}
	h.restarts++
	if testpki.Must(kubelet.Read(kubelet.Source{Root: h.Root})).Mode != kubelet.Store {
		h.served.Store(new(testpki.Pair{}.Leaf().TLS()))
	} else if !h.Root.Exists(link) {
		entry := fmt.Sprintf("kubelet-server-%d.pem", h.restarts)
		h.put(filepath.Dir(link)+"/"+entry, "entry")
		h.served.Store(new(h.good.TLS()))
		return os.Symlink(entry, h.path(link))
	}
	return nil
}

func (h *host) files() map[string]string {
	all := map[string]string{}
	expect.OK(h.t, filepath.WalkDir(string(h.Root), func(name string, _ fs.DirEntry, err error) error {
		data, _ := os.ReadFile(name)
		target, _ := os.Readlink(name)
		all[name] = string(data) + target
		return err
	}))
	return all
}

// run cuts the wait short where the change is meant to fail, by ending its context at the restart.
func (h *host) run(t task.Task, want task.Outcome, texts ...string) {
	h.t.Helper()
	ctx, cancel := context.WithCancel(h.t.Context())
	defer cancel()
	under := h.Host
	if want == task.Undone && t.Component == "" {
		under.Systemctl = func(ctx context.Context, args ...string) error {
			if args[0] == "restart" {
				time.AfterFunc(500*time.Millisecond, cancel)
			}
			return h.Systemctl(ctx, args...)
		}
	}
	t.Address, t.Roots, t.Timeout = h.address, string(h.ca.CertPEM()), time.Minute
	if got := t.Run(ctx, under); got.Outcome != want || expect.Contains(got.Message, texts...) != nil {
		h.t.Fatalf("got %+v, want %s with %q", got, want, texts)
	}
}

func TestDisableGivesBackTheFilesThatEnableChanged(t *testing.T) {
	h := newHost(t)
	before := h.files()
	h.run(task.Task{Kind: task.Renew}, task.ByHand, "not in store mode")
	h.run(task.Task{Kind: task.Enable}, task.Changed)
	h.run(task.Task{Kind: task.Enable}, task.Unchanged)
	h.run(task.Task{Kind: task.Renew}, task.Changed)
	h.run(task.Task{Kind: task.Disable}, task.Changed)
	expect.Equal(t, h.restarts, 3)
	expect.Equal(t, h.files(), before)
}

func TestDisableKeepsLaterEditsAndOtherPeoplesSettings(t *testing.T) {
	h := newHost(t)
	h.run(task.Task{Kind: task.Enable}, task.Changed)
	h.put("etc/default/kubelet", "KUBELET_EXTRA_ARGS=\"--v=4 --rotate-server-certificates=true\"\n")
	h.put("var/lib/kubelet/config.yaml", "serverTLSBootstrap: true\nkind: KubeletConfiguration\n")
	edited := h.files()
	h.run(task.Task{Kind: task.Disable}, task.ByHand, "another setting")
	expect.Equal(t, h.files(), edited)
	h.run(task.Task{Kind: task.Disable, FromConfig: true}, task.Changed)
	expect.Equal(t, h.files()[h.path("etc/default/kubelet")], "KUBELET_EXTRA_ARGS=\"--v=4\"\n")

	h.put("etc/default/kubelet", "KUBELET_EXTRA_ARGS=--rotate-server-certificates=true\n")
	h.run(task.Task{Kind: task.Disable}, task.ByHand, "did not put")
}

func TestAKubeletThatDoesNotVerifyIsPutBack(t *testing.T) {
	for _, kind := range []task.Kind{task.Enable, task.Renew} {
		h := newHost(t)
		if kind == task.Renew {
			h.run(task.Task{Kind: task.Enable}, task.Changed)
		}
		before := h.files()
		h.good = testpki.CA("another").Leaf()
		h.run(task.Task{Kind: kind}, task.Undone)
		expect.Equal(t, h.files(), before)
	}
}

func TestAHostThatCannotBeChangedIsLeftWithTheSetting(t *testing.T) {
	for advice, spoil := range map[string]func(*host){
		"no systemd; set serverTLSBootstrap": func(h *host) { h.Systemctl = task.Live(h.Root).Systemctl },
		"server-tls-bootstrap":               func(h *host) { h.put("etc/os-release", "NAME=x\nID=bottlerocket\n") },
		"machine.kubelet.extraArgs":          func(h *host) { h.put("etc/os-release", "ID=\"talos\"") },
		"k3s gives":                          func(h *host) { h.put("var/lib/rancher/k3s/agent/x", "") },
		"args/kubelet":                       func(h *host) { h.put("var/snap/microk8s/current/args/kubelet", "") },
		"recording the change":               func(h *host) { h.put(kubelet.UndoDir, "a file") },
		"/usr/bin/docker, which is not the kubelet": func(h *host) {
			h.put("etc/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/docker logs --follow kubelet\n")
		},
	} {
		h := newHost(t)
		spoil(h)
		before := h.files()
		h.run(task.Task{Kind: task.Enable}, task.ByHand, advice)
		expect.Equal(t, h.files(), before)
	}
}

const manifestFile = "etc/kubernetes/manifests/kube-apiserver.yaml"

// withAPIServer plays the kubelet at each health check and each change: it runs the manifest, unless that names /absent.
func (h *host) withAPIServer(command string) {
	health := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	h.t.Cleanup(health.Close)
	_, port, _ := net.SplitHostPort(health.Listener.Addr().String())
	h.put(manifestFile, "spec:\n  containers:\n  - command:"+command+"\n    readinessProbe: {httpGet: {port: web}}\n    ports: [{name: web, containerPort: "+port+"}]\n")
	h.put("proc/7/cmdline", "kube-apiserver\x00--another-cluster\x00")
	h.put("proc/9/cmdline", "")
	var running sync.WaitGroup
	h.t.Cleanup(running.Wait)
	running.Go(func() {
		for tick := time.Tick(5 * time.Millisecond); h.t.Context().Err() == nil; <-tick {
			var pod struct {
				Spec struct{ Containers []struct{ Command []string } }
			}
			data, _ := h.Root.ReadFile(manifestFile)
			_ = yaml.Unmarshal(data, &pod)
			line := strings.Join(pod.Spec.Containers[0].Command, "\x00")
			if strings.Contains(line, "/absent") && !h.Root.Exists("var/log") {
				h.put("next/pods/kube-system_kube-apiserver-a_1/kube-apiserver/2.log", "now stderr F open /absent: no such file\n")
				_ = os.Rename(h.path("next"), h.path("var/log"))
			}
			if !strings.Contains(line, "/absent") {
				_ = pkiutil.WriteFile(h.path("proc/9/cmdline"), []byte(line), 0o600)
			}
		}
	})
}

func setFlags(flags ...task.Flag) task.Task {
	return task.Task{Kind: task.SetFlags, Component: "kube-apiserver", Flags: flags}
}

func TestAStaticPodChangesInNothingButItsFlags(t *testing.T) {
	h := newHost(t)
	h.withAPIServer("\n    - kube-apiserver\n    - --old=1\n    # why\n    - \"--mine=a b\" # by hand")
	read := func() string { return string(testpki.Must(h.Root.ReadFile(manifestFile))) }
	before := read()
	h.run(setFlags(task.Flag{Name: "new", Value: "/x"}, task.Flag{Name: "old"}), task.Changed)
	expect.Equal(t, read(), strings.NewReplacer("--old=1", "--old=", "by hand\n", "by hand\n    - \"--new=/x\"\n").Replace(before))
	h.run(setFlags(task.Flag{Name: "new", Value: "/x"}), task.Unchanged)
	h.run(setFlags(task.Flag{Name: "new", Unset: true}, task.Flag{Name: "old", Value: "1"}), task.Changed)
	expect.Equal(t, read(), before)

	h.run(setFlags(task.Flag{Name: "new", Value: "/absent"}), task.Undone, "did not come back", "Its log ends: open /absent")
	expect.Equal(t, read(), before)
	expect.Equal(t, h.Root.Exists(kubelet.UndoDir), false)

	h.put("other.crt", string(testpki.CA("other").CertPEM()))
	wrongCA := setFlags(task.Flag{Name: "new", Value: "/other.crt"})
	wrongCA.TrustFile = "/other.crt"
	h.run(wrongCA, task.ByHand, "would reject this host's kubelet")
	expect.Equal(t, read(), before)

	h.served.Store(new(h.good.TLS()))
	h.put("both.crt", string(h.ca.CertPEM())+string(testpki.CA("users").CertPEM()))
	broad := setFlags(task.Flag{Name: "new", Value: "/both.crt"})
	broad.TrustFile = "/both.crt"
	h.run(broad, task.ByHand, "could trust more than the bundle", `the CA "users"`)
	expect.Equal(t, read(), before)

	h.Kill = func(pid int) error { return fmt.Errorf("not killing %d", pid) }
	h.run(task.Task{Kind: task.Restart, Component: "kube-apiserver"}, task.ByHand, "not killing 9")
}

func TestAManifestOfAnotherShapeIsNotEdited(t *testing.T) {
	for _, command := range []string{" [kube-apiserver, --a=1]", "\n    - sh\n    - -c\n    - kube-apiserver", "\n    - kube-apiserver\n    - --new\n    - /y", "\n    - kube-apiserver\n    - --a=1\n      more"} {
		h := newHost(t)
		h.withAPIServer(command)
		before := testpki.Must(h.Root.ReadFile(manifestFile))
		h.run(setFlags(task.Flag{Name: "new", Value: "/x"}), task.ByHand, "--new=/x")
		expect.Equal(t, testpki.Must(h.Root.ReadFile(manifestFile)), before)
	}
}

func TestATaskOfALaterReleaseIsRefusedWhole(t *testing.T) {
	_, err := task.Parse(`{"kind": "enable", "timeout": 1, "onlyIf": true}`)
	expect.Error(t, err, "onlyIf")
}
