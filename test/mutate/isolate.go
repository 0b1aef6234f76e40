package main

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// isolated returns a command that runs in a network namespace of its own, which has only loopback.
// A mutant may lack the very guard that keeps a test from dialling out. It may also loop, so its memory is capped at 2 GiB.
func isolated(ctx context.Context, dir string, command ...string) *exec.Cmd {
	args := []string{"--net"}
	if os.Geteuid() != 0 {
		args = append(args, "--map-current-user", "--keep-caps")
	}
	args = append(args, "sh", "-c", `PATH=$PATH:/usr/sbin:/sbin ip link set lo up && ulimit -d 2097152 && exec "$@"`, "sh")
	cmd := exec.CommandContext(ctx, "unshare", append(args, command...)...)
	cmd.Dir = dir
	// A test may have children, and they end with it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	return cmd
}
