// Package server builds and runs the kubelet-ca service.
//
// It is for this module's own commands, and its options are internal types.
// Other programs use the gRPC API, or the client package.
package server

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	grpchealth "google.golang.org/grpc/health"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/host/filelock"
	"github.com/kubeletca/kubelet-ca/internal/host/hostnet"
	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/internal/provider/sources"
	"github.com/kubeletca/kubelet-ca/server/internal/admin"
	"github.com/kubeletca/kubelet-ca/server/internal/agents"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/events"
	"github.com/kubeletca/kubelet-ca/server/internal/guard"
	"github.com/kubeletca/kubelet-ca/server/internal/health"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
	"github.com/kubeletca/kubelet-ca/server/internal/joins"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
	"github.com/kubeletca/kubelet-ca/server/internal/metrics"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
	"github.com/kubeletca/kubelet-ca/server/internal/trial"
)

// A Server is one replica.
type Server struct {
	env      serverconfig.Environment
	config   serverconfig.Config
	log      *slog.Logger
	started  time.Time
	api      *cluster.API      // nil without Kubernetes
	provider provider.Provider // nil without a cloud
	machines *sources.Set
	policy   *policy.Policy
	view     *cluster.View
	keeper   *keyset.Keeper
	audit    *audit.Log
	metrics  *metrics.Metrics
	callers  *guard.Callers
	// admins are counted apart, so that a script on a control-plane host cannot use up its agent's requests.
	admins   *guard.Callers
	events   *events.Writer // nil without Kubernetes
	recorder *issuance.Recorder
	signer   *issuance.Signer
	pipeline *issuance.Pipeline
	joiner   *issuance.Joiner
	trials   *trial.Trials
	addons   *publish.Addons
	admin    *admin.Service
	roster   agents.Roster
	identity tlsIdentity
	// clusterCA is nil unless the server is keyless.
	clusterCA *x509.Certificate
	monitor   *health.Monitor
	// sources are the sources of machines, with an entry for each service that one asks.
	sources  []replica.Source
	standing health.Standing
	clock    *health.Witnesses
	// witnessesAsked is set after the first attempt to hear the API server and the other replicas.
	witnessesAsked atomic.Bool
	// grpcHealth is the health service of both gRPC servers.
	grpcHealth *grpchealth.Server
	// observer is nil without Kubernetes.
	observer *replica.Observer

	listener, httpListener, socket net.Listener
	// closers undo New, last first.
	closers  []func() error
	draining atomic.Bool
	// clusterUnsure is set if the server could not tell at its start whether its state is another cluster's.
	clusterUnsure bool
	// statusChanged has the replica report ahead of time.
	statusChanged loop.Signal
	// identityChanged has a keyless replica publish its certificate ahead of time.
	identityChanged loop.Signal
	// caSeries and crossSeries are the series that the expiry metrics have now.
	caSeries, crossSeries series
}

// New checks the config, opens the state and binds the listeners. It needs neither the provider nor Kubernetes to be up.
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
	if env.ProbeMachine == nil {
		env.ProbeMachine = probe.RemoteChain
	}
	if env.Resolver == nil {
		env.Resolver = net.DefaultResolver
	}
	if config.Replica == "" {
		host, _ := os.Hostname()
		if config.Replica = strings.ToLower(host); !machine.ValidName(config.Replica) {
			config.Replica = "server"
		}
	}
	s := &Server{env: env, config: config, log: env.Log, metrics: metrics.New(), clock: health.NewWitnesses(env.Now), started: env.Now().UTC()}
	s.grpcHealth = grpchealth.NewServer()
	if env.LogLinesDropped != nil {
		s.metrics.CountDropped("log", env.LogLinesDropped)
	}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	for _, step := range []func(context.Context) error{s.readClusterCA, s.openState, s.connect, s.setOldClusterAside, s.openView, s.openMachines, s.openAudit, s.openKeyset, s.listen} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	s.wire()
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
	if errors.Is(err, filelock.ErrHeld) {
		return fmt.Errorf("each server needs a state directory of its own: %w", err)
	} else if err != nil {
		return fmt.Errorf("the state directory cannot be written: %w", err)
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
		s.observer = &replica.Observer{Leases: s.leases()}
		return nil
	}
	if s.config.Keyset.Store == serverconfig.Secret || len(s.config.Addons) > 0 {
		return errors.New("keyset.store: secret and addons need the Kubernetes API; give --kubeconfig")
	}
	if s.config.Keyless() {
		return errors.New("caSource: none only approves requests to the Kubernetes API; give --kubeconfig")
	}
	if s.config.Join.IsOn() {
		return errors.New("join.roles needs the Kubernetes API, where joins are recorded; give --kubeconfig")
	}
	if s.config.Machines.BeyondAWS() {
		return errors.New("machines outside AWS ask through the Kubernetes API; give --kubeconfig")
	}
	s.log.Warn("running with no Kubernetes API: no CSR is answered, and no node can be told from one of its Pods but by its keys")
	return nil
}

func (s *Server) openMachines(ctx context.Context) (err error) {
	if s.config.UsesAWS() {
		if s.provider, err = s.env.OpenProvider(ctx, &s.config, s.metrics.ObserveCall); err != nil {
			return err
		}
		s.provider.Recall(s.view.Backers())
	}
	own := sources.Cluster{Nodes: s.view, Resolver: s.env.Resolver}
	if s.api != nil {
		own.Client, own.Dynamic = s.api.Client, s.api.Dynamic
	}
	if s.machines, err = sources.Open(&s.config, s.provider, own); err != nil {
		return err
	}
	s.metrics.Expect(s.machines.Sources()...)
	s.sources = health.Sources(s.machines.Inventories)
	return nil
}

func (s *Server) openView(context.Context) (err error) {
	s.view, err = cluster.NewView(cluster.Options{
		API: s.api, CacheFile: filepath.Join(s.config.StateDir, clusterCacheFile), APIServerCert: s.config.Policy.APIServerCert, Log: s.log,
		Installed: s.config.Keyset.Store == serverconfig.Secret, // the keyset came from the API
	})
	return err
}

// wire builds the parts that hold no resource of their own, and gives each what it uses.
func (s *Server) wire() {
	c, now := &s.config, s.env.Now
	s.policy = c.Rules()
	s.callers = guard.NewCallers(callerLimits(c))
	s.admins = guard.NewCallers(callerLimits(c))
	s.recorder = issuance.NewRecorder(s.audit, s.metrics, s.log, now)
	s.signer = issuance.NewSigner(s.keeper, s.recorder, s.checkClock)
	s.trials = &trial.Trials{Keeper: s.keeper, Policy: s.policy, Cluster: s.view, Now: now}
	s.monitor = health.NewMonitor(s.checks()...)
	s.pipeline = &issuance.Pipeline{
		Callers: s.callers, Authenticator: cmp.Or[provider.Authenticator](s.provider, provider.NoAgents{}), Cluster: s.view, Policy: s.policy, Signer: s.signer,
		HostAddresses: s.env.HostAddresses, Defer: s.newDeference(),
	}
	if s.api != nil {
		s.events = events.NewWriter(s.api.Client, s.view.Node, s.log, now)
		s.recorder.Events = s.events
		s.pipeline.History = joins.NewHistorian(joined.Store{Client: s.api.Client, Namespace: c.Namespace}, s.view)
	}
	s.joiner = s.newJoiner()
	s.addons = &publish.Addons{API: s.api, Policy: s.policy, Signer: s.signer, Now: now, List: c.Addons}
	s.admin = &admin.Service{
		Config: c, API: s.api, Cluster: s.view, Machines: s.machines, Keeper: s.keeper, Audit: s.audit, Recorder: s.recorder, Log: s.log, Now: now, Replicas: s.replicas,
		ProbeMachine: s.env.ProbeMachine, SimulatedKubelets: s.env.SimulatedKubelets, CheckClock: s.checkClock,
		Rotation: &rotation.Steps{
			Config: c, API: s.api, Cluster: s.view, Keeper: s.keeper, Machines: s.machines, Addons: s.addons, Trials: s.trials, Signer: s.signer, Now: now, Replicas: s.replicas,
			DialKubelet: s.dialKubelet,
		},
	}
}

// callerLimits are off by default where source addresses are hidden, since all nodes may then share one address.
func callerLimits(c *serverconfig.Config) guard.Limits {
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
