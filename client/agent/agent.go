// Package agent installs a kubelet's serving certificate, and keeps it valid.
//
// It is for this module's own commands, and its options are internal types.
// Other programs use the client package.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/agentconfig"
	"github.com/kubeletca/kubelet-ca/internal/host/filelock"
	"github.com/kubeletca/kubelet-ca/internal/host/hostfs"
)

const (
	// lockTimeout is ample, since the lock is never held across a call to the server or a restart.
	lockTimeout = 10 * time.Second
	kubeletDir  = "/var/lib/kubelet"
)

// An Agent looks after one kubelet. Its methods are not for concurrent use, but several processes may run at once.
type Agent struct {
	config  agentconfig.Config
	env     agentconfig.Environment
	log     *slog.Logger
	root    hostfs.Root
	metrics *metrics
}

// New checks the config, and touches nothing.
func New(config agentconfig.Config, env agentconfig.Environment) (*Agent, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	if env.Now == nil {
		env.Now = time.Now
	}
	root, err := filepath.Abs(config.Root)
	if err != nil {
		return nil, err
	}
	// On the host itself, a relative path means what it does in a shell.
	for _, path := range []*string{&config.CAFile, &config.CertDir, &config.CertFile, &config.KeyFile, &config.KubeletConfig, &config.StateDir} {
		if *path != "" && root == "/" {
			if *path, err = filepath.Abs(*path); err != nil {
				return nil, err
			}
		}
	}
	return &Agent{config: config, env: env, log: env.Log, root: hostfs.Root(root), metrics: newMetrics()}, nil
}

// locked runs work while no other agent may change the node's files. It finishes even if ctx has ended.
func (a *Agent) locked(ctx context.Context, n *situation, work func() error) (err error) {
	defer func() { err = explainReadOnly(err) }()
	if err := a.makeDir(filepath.Dir(n.target.LockFile())); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lockTimeout)
	defer cancel()
	unlock, err := filelock.Lock(ctx, n.target.LockFile())
	if err != nil {
		return err
	}
	defer unlock()
	return work()
}

// makeDir makes the certificate's directory. If that means making the kubelet's own, which
// will hold every Pod's Secrets, it gives it kubeadm's mode: kubeadm leaves one that exists as it is.
func (a *Agent) makeDir(dir string) error {
	if private, err := a.root.Resolve(kubeletDir); err == nil && strings.HasPrefix(dir+"/", private+"/") {
		if err := errors.Join(os.MkdirAll(filepath.Dir(private), 0o755), os.MkdirAll(private, 0o700)); err != nil {
			return err
		}
	}
	return os.MkdirAll(dir, 0o755)
}

// prepare makes the kubelet startable, and returns whatever keeps the agent from calling a server.
// The operator's bad input changes no file that exists, but a kubelet with none still gets its placeholder.
func (a *Agent) prepare(ctx context.Context, n *situation, configErr, stateErr error) error {
	_, _, anchorErr := n.trust()
	if badInput := cmp.Or(configErr, anchorErr); badInput != nil && a.examine(n).defect != missing {
		return cmp.Or(configErr, stateErr, anchorErr)
	}
	return errors.Join(cmp.Or(configErr, stateErr, anchorErr), a.makeStartable(ctx, n))
}

// makeStartable removes what would stop the kubelet from starting, or make it pose as another instance.
// It comes before any call to the server, so that it has happened however the agent ends.
func (a *Agent) makeStartable(ctx context.Context, n *situation) error {
	blocks := func(found finding) bool {
		return found.defect == broken || found.defect == foreign || (found.defect == missing && n.mode == agentconfig.File)
	}
	if !blocks(a.examine(n)) && !n.state.inherited {
		return nil
	}
	return a.locked(ctx, n, func() error {
		if found := a.examine(n); blocks(found) {
			if found.defect != missing {
				a.log.Warn("discarding the certificate", "file", n.target.String(), "why", found.detail)
			}
			if err := n.target.Reset(); err != nil {
				return fmt.Errorf("making %s safe to start with: %w", n.target, err)
			}
		}
		// What was stored on another instance has now been acted on, and must not condemn this one's certificates.
		if n.state.inherited {
			return a.changeState(n, func(*state) {})
		}
		return nil
	})
}

var errKops = errors.New("kOps manages this kubelet's certificate, and it is left alone; --manage-kops overrides that")
