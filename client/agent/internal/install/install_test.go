package install_test

import (
	"crypto/x509"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/client/agent/internal/install"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func pair(name string) client.KeyPair {
	leaf := testpki.Pair{}.Leaf(func(c *x509.Certificate) { c.Subject.CommonName = name })
	return client.KeyPair{Chain: []*x509.Certificate{leaf.Cert}, Key: leaf.Key}
}

func targetIn(dir, kind string, checkpoint install.Checkpoint) install.Target {
	asIs := func(path string) (string, error) { return path, nil }
	switch kind {
	case "store":
		return install.Store{Dir: dir, Resolve: asIs, Checkpoint: checkpoint}
	case "one file":
		return install.Files{Cert: dir + "/kubelet.pem", Key: dir + "/kubelet.pem", Resolve: asIs, Checkpoint: checkpoint}
	}
	return install.Files{Cert: dir + "/kubelet.crt", Key: dir + "/private/kubelet.key", Resolve: asIs, Checkpoint: checkpoint}
}

// TestMain turns the test binary into an agent that is killed at the step it is given.
func TestMain(m *testing.M) {
	if dir := os.Getenv("INSTALL_DIR"); dir != "" {
		left := testpki.Must(strconv.Atoi(os.Getenv("INSTALL_STEPS")))
		err := targetIn(dir, os.Getenv("INSTALL_KIND"), func() {
			if left--; left < 0 {
				_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
				select {}
			}
		}).Write(pair("new"))
		if err != nil {
			panic(err)
		}
		return
	}
	m.Run()
}

func TestKilledAtAnyStepItLeavesAMatchingPair(t *testing.T) {
	for _, kind := range []string{"store", "files", "one file"} {
		for _, before := range []string{"ours", "plain files"} {
			t.Run(kind+"/"+before, func(t *testing.T) {
				var seen []string
				for steps, finished := 0, false; !finished; steps++ {
					dir := t.TempDir()
					target, old := targetIn(dir, kind, nil), pair("old")
					if plain := (testpki.Pair{Cert: old.Chain[0], Key: old.Key}); before == "ours" {
						expect.OK(t, target.Write(old))
					} else {
						testpki.Write(t, target.String(), append(plain.CertPEM(), plain.KeyPEM()...))
						testpki.Write(t, dir+"/private/kubelet.key", plain.KeyPEM())
					}
					cmd := exec.CommandContext(t.Context(), os.Args[0])
					cmd.Env = append(os.Environ(), "INSTALL_DIR="+dir, "INSTALL_KIND="+kind, fmt.Sprint("INSTALL_STEPS=", steps), "GORACE=atexit_sleep_ms=0")
					if output, err := cmd.CombinedOutput(); err == nil {
						finished = true
					} else if cmd.ProcessState.Exited() {
						t.Fatalf("%v: %s", err, output)
					}
					left, err := target.Read()
					expect.OK(t, err)
					seen = append(seen, left.Chain[0].Subject.CommonName)

					expect.OK(t, target.Write(pair("next")))
					expect.Equal(t, testpki.Must(target.Read()).Chain[0].Subject.CommonName, "next")
					expect.Equal(t, len(testpki.Must(filepath.Glob(dir+"/*-agent-*")))+len(testpki.Must(filepath.Glob(dir+"/.*.d/*-agent-*"))), 1)
				}
				if story := strings.Join(seen, " "); !strings.HasPrefix(story, "old old") || !strings.HasSuffix(story, "new new") || strings.Contains(story, "new old") {
					t.Errorf("step by step it left: %s", story)
				}
			})
		}
	}
}

func TestKeysArePrivateAndTheKubeletsEntriesStay(t *testing.T) {
	dir := t.TempDir()
	kubelets := testpki.Write(t, dir+"/kubelet-server-2026-01-01-00-00-00.pem", "the kubelet's own")
	for kind, keyFile := range map[string]string{"store": "/kubelet-server-current.pem", "files": "/private/kubelet.key"} {
		expect.OK(t, targetIn(dir, kind, nil).Write(pair("a")))
		expect.Equal(t, testpki.Must(os.Stat(dir+keyFile)).Mode().Perm(), 0o600)
		expect.Equal(t, filepath.IsAbs(testpki.Must(os.Readlink(dir+keyFile))), false)
	}
	testpki.Must(os.Stat(kubelets))
}
