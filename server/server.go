// Package server builds and runs the kubelet-ca service.
//
// It is for this module's own commands, and its options are internal types.
// Other programs use the gRPC API, or the client package.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/filelock"
	"github.com/kubeletca/kubelet-ca/internal/hostnet"
	"github.com/kubeletca/kubelet-ca/internal/inventory"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/serverconfig"
	"github.com/kubeletca/kubelet-ca/server/internal/admin"
	"github.com/kubeletca/kubelet-ca/server/internal/agents"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
	"github.com/kubeletca/kubelet-ca/server/internal/identity"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
	"github.com/kubeletca/kubelet-ca/server/internal/metrics"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
)

// A Server is one replica.
type Server struct {
	env      serverconfig.Environment
	config   serverconfig.Config
	log      *slog.Logger
	api      *cluster.API // nil without Kubernetes
	pipeline *issuance.Pipeline
	admin    *admin.Service
	roster   agents.Roster
	identity tlsIdentity

	listener, httpListener, socket net.Listener
	// closers undo New, last first.
	closers  []func() error
	draining atomic.Bool
	// clusterUnsure is set if the server could not tell at its start whether its state is another cluster's.
	clusterUnsure bool
	// awsProblem is nil until the first check, and then "" if all is well.
	awsProblem atomic.Pointer[string]
	// statusChanged has the replica report ahead of time.
	statusChanged loop.Signal
	// caSeries are the label pairs of the CA expiry metric.
	caSeries map[[2]string]bool
}

// New checks the config, opens the state and binds the listeners. It needs neither AWS nor Kubernetes to be up.
func New(ctx context.Context, config serverconfig.Config, env serverconfig.Environment) (_ *Server, err error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	if env.Now == nil {
		env.Now = time.Now
	}
	if env.HostAddresses == nil {
		env.HostAddresses = hostnet.Addresses
	}
	if config.Replica == "" {
		host, _ := os.Hostname()
		if config.Replica = strings.ToLower(host); !policy.ValidName(config.Replica) {
			config.Replica = "server"
		}
	}
	s := &Server{env: env, config: config, log: env.Log}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	for _, step := range []func(context.Context) error{s.openState, s.connect, s.setOldClusterAside, s.buildPipeline, s.openKeyset, s.listen} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	s.admin = &admin.Service{
		Pipeline: s.pipeline, Config: &s.config, API: s.api, Replicas: s.replicas,
		Addons: &publish.Addons{API: s.api, Pipeline: s.pipeline, List: config.Addons},
	}
	// So that the first connection finds a certificate. A failure is retried, and shows in readiness.
	_ = s.renewIdentity(ctx)
	return s, nil
}

// Addr returns the gRPC listener's address.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

func (s *Server) close() {
	for _, closer := range slices.Backward(s.closers) {
		if err := closer(); err != nil && !errors.Is(err, net.ErrClosed) {
			s.log.Error("failed at closing", "error", err)
		}
	}
}

func (s *Server) openState(ctx context.Context) (err error) {
	if s.config.StateDir, err = filepath.Abs(s.config.StateDir); err != nil {
		return err
	}
	if err := os.MkdirAll(s.config.StateDir, 0o700); err != nil {
		return fmt.Errorf("the state directory: %w", err)
	}
	// Long enough for a predecessor that was just killed to be gone.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	unlock, err := filelock.Lock(ctx, filepath.Join(s.config.StateDir, "server.lock"))
	if err != nil {
		return fmt.Errorf("each server needs a state directory of its own: %w", err)
	}
	s.closers = append(s.closers, func() error { unlock(); return nil })
	return nil
}

func (s *Server) connect(context.Context) (err error) {
	if s.env.Kubernetes != nil {
		s.api = &cluster.API{Client: s.env.Kubernetes, Dynamic: s.env.Dynamic}
	} else if s.api, err = cluster.Connect(s.config.Kubeconfig, s.env.InCluster); err != nil {
		return err
	}
	if s.api != nil {
		return nil
	}
	if s.config.Keyset.Store == serverconfig.Secret || len(s.config.Addons) > 0 {
		return errors.New("keyset.store: secret and addons need the Kubernetes API; give --kubeconfig")
	}
	s.log.Warn("running with no Kubernetes API: no CSR is answered, and no node is asked for a key proof")
	return nil
}

func (s *Server) buildPipeline(ctx context.Context) (err error) {
	c := &s.config
	p := &issuance.Pipeline{
		Sources: guard.NewSources(sourceLimits(c)), Policy: c.Rules(s.env.AWS.Region), Sampler: audit.NewSampler(),
		Metrics: metrics.New(), Log: s.log, Now: s.env.Now, HostAddresses: s.env.HostAddresses,
	}
	s.pipeline = p
	p.Inventory = inventory.New(s.env.AWS, inventory.Options{Rate: c.Limits.EC2Rate, Batch: c.Limits.EC2Batch, Observe: p.Metrics.ObserveAWS("ec2")})
	p.STS, err = identity.NewSTS(ctx, s.env.AWS, identity.Options{ExtraHosts: c.STS.ExtraHosts, Rate: c.Limits.STSRate, Observe: p.Metrics.ObserveAWS("sts")})
	if err != nil {
		return err
	}
	p.Cluster, err = cluster.NewView(cluster.Options{
		API: s.api, CacheFile: filepath.Join(c.StateDir, clusterCacheFile), APIServerCert: c.Policy.APIServerCert, Log: s.log,
	})
	if err != nil {
		return err
	}
	copyTo := io.Discard
	if c.Audit.Stdout {
		copyTo = s.env.Stdout
	}
	if p.Audit, err = audit.Open(c.AuditFile(), c.Replica, copyTo, s.env.Now); err != nil {
		return err
	}
	s.closers = append(s.closers, p.Audit.Close)
	return nil
}

// sourceLimits are off by default where sources are hidden, since all nodes may then share one address.
func sourceLimits(c *serverconfig.Config) guard.Limits {
	limits := guard.Limits{Rate: c.Limits.PerSourceRate, Connections: c.Limits.PerSourceConnections}
	if c.Policy.SourceAddress != policy.IgnoreSource {
		limits = guard.Limits{Rate: cmp.Or(limits.Rate, 2), Connections: cmp.Or(limits.Connections, 16)}
	}
	return limits
}

func (s *Server) listen(ctx context.Context) (err error) {
	keep := func(listener net.Listener, err error) (net.Listener, error) {
		if err == nil {
			s.closers = append(s.closers, listener.Close)
		}
		return listener, err
	}
	if s.listener, err = keep(new(net.ListenConfig).Listen(ctx, "tcp", s.config.Listen)); err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	if s.config.HTTPListen != "" {
		if s.httpListener, err = keep(new(net.ListenConfig).Listen(ctx, "tcp", s.config.HTTPListen)); err != nil {
			return fmt.Errorf("--http-listen: %w", err)
		}
	}
	if path := s.config.Socket(); path != "" {
		if s.socket, err = keep(admin.ListenSocket(ctx, path)); err != nil {
			return fmt.Errorf("--admin-socket: %w", err)
		}
	}
	return nil
}
