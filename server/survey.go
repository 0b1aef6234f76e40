package server

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// surveyKubelets feeds the metrics that show a kubelet's trouble where it has no agent to tell of it.
func (s *Server) surveyKubelets(ctx context.Context) {
	const interval = 5 * time.Minute
	m := s.metrics
	defer m.Kubelets.Reset()
	defer m.KubeletsLate.Reset()
	defer m.KubeletsOverdue.Set(0)
	var last time.Time
	loop.Every(ctx, time.Second, nil, func() {
		if keys := s.keeper.Current(); keys != nil && s.view.Synced() && time.Since(last) >= interval {
			last = time.Now()
			s.survey(ctx, keys.Bundle())
		}
	})
}

// noSource is the label of a node that no source owns, or whose source could not say.
const noSource machine.Source = "unknown"

func (s *Server) survey(ctx context.Context, bundle []*x509.Certificate) {
	counts, overdue, late, owners := map[probe.Verdict]int{}, 0, map[machine.Source][]string{}, s.machines.Owners(ctx)
	// Gently, since it shares the CPU with nodes that are waiting; and in parts, to hold few chains at once.
	for nodes := range slices.Chunk(s.view.Nodes(), 256) {
		for _, seen := range (fleet.Survey{Concurrency: 16, Dial: s.dialKubelet}).Run(ctx, nodes) {
			now := s.env.Now()
			verdict, _ := seen.Judge(bundle, now)
			counts[verdict]++
			if verdict == probe.Expired || (verdict == probe.OK && probe.Overdue(seen.Chain[0], now)) {
				overdue++
			}
			if verdict == probe.Expired || (verdict == probe.OK && now.After(probe.RenewedBy(seen.Chain[0]))) {
				source, _ := owners.OfNode(&seen.Node) // the health check reports a source that fails
				late[cmp.Or(source, noSource)] = append(late[cmp.Or(source, noSource)], seen.Node.Name)
			}
		}
	}
	m := s.metrics
	for _, verdict := range probe.Verdicts() {
		m.Kubelets.WithLabelValues(string(verdict)).Set(float64(counts[verdict]))
	}
	m.KubeletsOverdue.Set(float64(overdue))
	for _, source := range append(s.machines.Sources(), machine.Virtual, noSource) {
		if m.KubeletsLate.WithLabelValues(string(source)).Set(float64(len(late[source]))); len(late[source]) > 0 {
			s.log.Warn("kubelets have not renewed their certificates, which end soon", "machineSource", source, "nodes", text.List(late[source], 10))
		}
	}
}

// dialKubelet keeps a worker, which writes its Node's addresses, from pointing the server at what listens only on this host.
func (s *Server) dialKubelet(ctx context.Context, address string) ([]*x509.Certificate, error) {
	if s.env.SimulatedKubelets {
		return probe.Chain(ctx, address)
	}
	return probe.RemoteChain(ctx, address)
}
