package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kubeletca/kubelet-ca/client/agent/internal/install"
)

var errCannotInstall = errors.New("not asking for a certificate that could not be installed")

// checkCanInstall writes where an install would, so that a certificate is never issued only to be thrown away.
func (a *Agent) checkCanInstall(ctx context.Context, n *situation) error {
	err := a.locked(ctx, n, func() error {
		stateDir, err := a.root.Resolve(a.config.StateDir)
		if err == nil {
			err = install.TryDir(stateDir, 0o755)
		}
		return cmp.Or(err, n.target.Try())
	})
	if err != nil {
		return fmt.Errorf("%w: %w", errCannotInstall, err)
	}
	return nil
}

// explainReadOnly names the usual cause of a read-only file system: the agent's own unit.
func explainReadOnly(err error) error {
	failed, ok := errors.AsType[*fs.PathError](err)
	if !ok || !errors.Is(failed, syscall.EROFS) {
		return err
	}
	// systemd needs a folder that exists.
	dir := filepath.Dir(failed.Path)
	for _, statErr := os.Stat(dir); statErr != nil && dir != filepath.Dir(dir); _, statErr = os.Stat(dir) {
		dir = filepath.Dir(dir)
	}
	return fmt.Errorf("%w; under systemd, give kubelet-ca-agent.service and kubelet-ca-bootstrap.service a drop-in with ReadWritePaths=%s", err, dir)
}
