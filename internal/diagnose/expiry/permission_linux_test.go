package expiry

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// runWithoutCapabilities runs the test again in a process that file modes bind, even as root. Capabilities
// belong to a thread. This one stays locked to the goroutine, so it ends with the test and runs no other.
func runWithoutCapabilities(t *testing.T) {
	t.Helper()
	runtime.LockOSThread()
	var none [2]unix.CapUserData
	must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]))
	must(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	again := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
	again.Env = append(os.Environ(), powerless+"=1")
	if output, err := again.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS") {
		t.Fatalf("%v\n%s", err, output)
	}
}

const powerless = "TEST_WITHOUT_CAPABILITIES"

func TestWithoutPermission(t *testing.T) {
	if os.Getenv(powerless) == "" {
		runWithoutCapabilities(t)
		return
	}
	root := kubeadmWorker().write(t)
	for _, dir := range []string{pki, store} {
		must(t, os.Chmod(string(root)+dir, 0))
		t.Cleanup(func() { must(t, os.Chmod(string(root)+dir, 0o700)) })
	}
	r := checkRoot(t, root)
	wantProblems(t, r, "/var/lib/kubelet/pki=UNREADABLE kubelet.conf=UNREADABLE pki=UNREADABLE ca=UNREADABLE")
	if row := rowOf(t, r, clusterCA); row.Error != "permission denied" || r.Host.Kind != Worker {
		t.Errorf("got %+v on %v", row, r.Host)
	}
}
