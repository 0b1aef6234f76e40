package admin

import (
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// peerUser names the caller for the audit log, if it is root or the server's own user.
func peerUser(conn net.Conn) (user string, allowed bool) {
	unix, ok := conn.(*net.UnixConn)
	if !ok {
		return "", false
	}
	raw, err := unix.SyscallConn()
	if err != nil {
		return "", false
	}
	var peer *syscall.Ucred
	if raw.Control(func(fd uintptr) {
		peer, err = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	}) != nil || err != nil {
		return "", false
	}
	user = fmt.Sprintf("unix:uid=%d", peer.Uid)
	// The login user survives sudo. It cannot be read across PID namespaces.
	const unset = "4294967295"
	if login, err := bounded.ReadFile(fmt.Sprintf("/proc/%d/loginuid", peer.Pid), bounded.Small); err == nil && string(login) != unset {
		user += ",loginuid=" + string(login)
	}
	return user, peer.Uid == 0 || int(peer.Uid) == os.Geteuid()
}
