package server_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/admin"
)

func TestTheAdminSocketIsPrivate(t *testing.T) {
	bed := testbed.New(t)
	bed.Config.AdminSocket = filepath.Join(bed.Config.StateDir, "run", "admin.sock")
	bed.Start()
	for path, want := range map[string]os.FileMode{bed.Config.AdminSocket: 0o600, filepath.Dir(bed.Config.AdminSocket): 0o700} {
		if mode := testpki.Must(os.Stat(path)).Mode().Perm(); mode != want {
			t.Errorf("%s has the mode %s, want %s", path, mode, want)
		}
	}
}

func TestOnlyADeadSocketIsReplaced(t *testing.T) {
	bed := testbed.New(t).Start()
	_, err := admin.ListenSocket(t.Context(), bed.Config.AdminSocket)
	expect.Error(t, err, "another server listens")
	_, err = admin.ListenSocket(t.Context(), filepath.Join(bed.Config.StateDir, "keyset.json"))
	expect.Error(t, err, "address already in use")

	path := filepath.Join(bed.Config.StateDir, "dead.sock")
	// Bound, and never listening.
	dead := testpki.Must(syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	expect.OK(t, errors.Join(syscall.Bind(dead, &syscall.SockaddrUnix{Name: path}), syscall.Close(dead)))
	expect.OK(t, testpki.Must(admin.ListenSocket(t.Context(), path)).Close())
}

// dialAs connects from a thread that has another user ID, and that ends with its goroutine.
func dialAs(t *testing.T, uid int, path string) net.Conn {
	t.Helper()
	var conn net.Conn
	dialled := make(chan error)
	go func() {
		runtime.LockOSThread()
		const unchanged = ^uintptr(0)
		_, _, errno := syscall.RawSyscall(syscall.SYS_SETRESUID, unchanged, uintptr(uid), unchanged)
		var err error = errno
		if errno == 0 {
			conn, err = new(net.Dialer).DialContext(t.Context(), "unix", path)
		}
		dialled <- err
	}()
	expect.OK(t, <-dialled)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// The socket is open to all for a moment, before its mode is set.
func TestTheAdminSocketAsksTheKernelWhoIsCalling(t *testing.T) {
	// A directory of its own, since another user must be able to reach the socket.
	dir := testpki.Must(os.MkdirTemp("/tmp", "socket")) //nolint:usetesting // See above.
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	bed := testbed.New(t)
	bed.Config.AdminSocket = filepath.Join(dir, "admin.sock")
	bed.Start()
	expect.OK(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(bed.Config.AdminSocket, 0o666)))

	served := map[int]bool{os.Geteuid(): true}
	if os.Geteuid() == 0 { // nobody else can become another user
		served[65534] = false
	}
	for uid, want := range served {
		// A gRPC server speaks first.
		_, err := dialAs(t, uid, bed.Config.AdminSocket).Read(make([]byte, 1))
		if (err == nil) != want || (err != nil && !errors.Is(err, io.EOF)) {
			t.Errorf("the user %d read from the socket with the error %v; want it served: %t", uid, err, want)
		}
	}
}
