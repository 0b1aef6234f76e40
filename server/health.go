package server

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/metrics"
)

// ready returns why this replica cannot issue, if it cannot. The provider is left out:
// its outage hits all replicas alike, and a ready one at least says "retry".
func (s *Server) ready() error {
	if s.draining.Load() {
		return errors.New("shutting down")
	}
	keys := s.keeper.Current()
	if keys == nil {
		return errors.Join(errors.New("no keyset"), s.keeper.StoreError())
	}
	if _, err := keys.Signer(keys.Active(), s.env.Now()); err != nil {
		return err
	}
	if err := s.audit.Check(); err != nil {
		return fmt.Errorf("the audit log cannot be written: %w", err)
	}
	if s.identity.Load() == nil {
		return errNoIdentity
	}
	if err := s.view.Settled(); err != nil {
		return fmt.Errorf("the cluster's state cannot be read: %w", err)
	}
	return nil
}

func (s *Server) httpServer() *http.Server {
	answer := func(check func() error) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			_, _ = fmt.Fprintln(w, "ok")
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", answer(func() error { return nil }))
	mux.Handle("GET /readyz", answer(s.ready))
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.metrics.Registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	return &http.Server{Handler: mux, ReadTimeout: 5 * time.Second, WriteTimeout: 10 * time.Second, IdleTimeout: time.Minute, MaxHeaderBytes: 8 << 10}
}

// updateHealth keeps gRPC's health service and the gauges current.
func (s *Server) updateHealth(healthServer *health.Server) error {
	err, m := s.ready(), s.metrics
	status := healthpb.HealthCheckResponse_SERVING
	if err != nil {
		status = healthpb.HealthCheckResponse_NOT_SERVING
	}
	healthServer.SetServingStatus("", status)
	healthServer.SetServingStatus(pb.NodeService_ServiceDesc.ServiceName, status)
	m.Ready.Set(metrics.Bool(err == nil))
	m.StoreUp.Set(metrics.Bool(s.keeper.StoreError() == nil))
	return err
}

// updateKeysetMetrics never resets the vector, so that no scrape finds it empty.
func (s *Server) updateKeysetMetrics() {
	keys, m := s.keeper.Current(), s.metrics
	if keys == nil {
		return
	}
	m.Revision.Set(float64(keys.Revision))
	current := map[[2]string]bool{}
	for _, ca := range keys.Trusted() {
		current[[2]string{string(ca.ID), string(ca.State)}] = true
		m.CAExpiry.WithLabelValues(string(ca.ID), string(ca.State)).Set(float64(ca.NotAfter().Unix()))
	}
	for series := range s.caSeries {
		if !current[series] {
			m.CAExpiry.Delete(prometheus.Labels{"id": series[0], "state": series[1]})
		}
	}
	s.caSeries = current
}

// checkProvider finds a missing permission or route before a node does.
func (s *Server) checkProvider(ctx context.Context) {
	checkCtx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	problem := ""
	if err := s.provider.CheckAccess(checkCtx); err != nil {
		problem = err.Error()
	}
	if ctx.Err() != nil {
		return
	}
	if s.providerProblem.Store(&problem); problem != "" {
		s.log.Error("the server's access to AWS is broken", "error", problem)
	}
	s.statusChanged.Fire()
}
