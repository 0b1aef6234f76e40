package term

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/host/spool"
)

// DaemonLog returns standard error for a program that must outlive the reader of its output. Close it before returning.
func DaemonLog(cmd *cobra.Command) *spool.Writer {
	// Otherwise Go ends a program that writes to a closed pipe on stdout or stderr.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return spool.New(cmd.ErrOrStderr())
}
