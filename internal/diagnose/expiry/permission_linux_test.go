package expiry

import (
	"os"
	"runtime"
	"syscall"
	"testing"
	"unsafe"
)

// dropCapabilities makes file modes bind the test's goroutine, even as root. Capabilities belong
// to a thread. This one stays locked to the goroutine, so it ends with the test and runs no other.
func dropCapabilities(t *testing.T) {
	t.Helper()
	runtime.LockOSThread()
	const version3 = 0x20080522
	header := struct{ version, thread uint32 }{version: version3}
	var none [2]struct{ effective, permitted, inheritable uint32 }
	if _, _, errno := syscall.RawSyscall(syscall.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&none)), 0); errno != 0 {
		t.Fatalf("dropping capabilities: %v", errno)
	}
}

func TestWithoutPermission(t *testing.T) {
	root := kubeadmWorker().write(t)
	for _, dir := range []string{pki, store} {
		must(t, os.Chmod(string(root)+dir, 0))
		t.Cleanup(func() { must(t, os.Chmod(string(root)+dir, 0o700)) })
	}
	dropCapabilities(t)
	r := checkRoot(t, root)
	wantProblems(t, r, "/var/lib/kubelet/pki=UNREADABLE kubelet.conf=UNREADABLE pki=UNREADABLE ca=UNREADABLE")
	if row := rowOf(t, r, clusterCA); row.Error != "permission denied" || r.Host.Kind != Worker {
		t.Errorf("got %+v on %v", row, r.Host)
	}
}
