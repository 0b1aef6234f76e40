package rollout

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/monitors"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// PlanRestarts has each verifier read the current bundle, and stop trusting a CA that has left it.
func (r *Rollout) PlanRestarts(ctx context.Context) (*Plan, error) { return r.planRestarts(ctx, false) }

// A refresh is the planning of restarts.
type refresh struct {
	*Rollout
	plan     *Plan
	roots    []*x509.Certificate
	replicas []replica.Status
	// pointAll points a verifier at the bundle even if the bundle has all that it trusts now, as when no cross certificate leads to a new CA.
	pointAll bool
}

func (r *Rollout) planRestarts(ctx context.Context, pointAll bool) (*Plan, error) {
	plan, err := r.startPlan(ctx)
	if err != nil {
		return nil, err
	}
	f := &refresh{Rollout: r, plan: plan, pointAll: pointAll}
	f.roots, err = bundle.Published(ctx, r.Client, r.Namespace)
	if err != nil {
		return nil, fmt.Errorf("reading the bundle %w", err)
	}
	f.replicas, err = replica.Leases{Client: r.Client, Namespace: r.Namespace}.Live(ctx)
	if err != nil {
		return nil, err
	}
	if err := f.planMetricsServerRefresh(ctx); err != nil {
		return nil, err
	}
	if err := f.planAPIServersRefresh(ctx); err != nil {
		return nil, err
	}
	return plan, nil
}

// A need is what it takes for a verifier to trust the current bundle and no more.
type need int

const (
	nothing need = iota
	restart
	pointing
)

// needOf leaves open a verifier whose CAs it cannot read.
func (f *refresh) needOf(ctx context.Context, p fleet.Program) (need, error) {
	if p.Unreadable != nil {
		f.plan.leaveOpen("%s may trust a retired CA, since %v", p, p.Unreadable)
		return nothing, nil
	}
	if !p.Verifies() || p.Pod.DeletionTimestamp != nil {
		return nothing, nil
	}
	read, err := bundle.CopyReadBy(ctx, f.Client, p, f.replicas)
	switch {
	case err != nil:
		return nothing, err
	case read.Location != bundle.Elsewhere && read.WrittenAt.IsZero():
		f.plan.leaveOpen("%s reads a copy of the bundle that no live server keeps", p)
		return nothing, nil
	case read.Location != bundle.Elsewhere && read.LoadedSince(p.Started()) == bundle.Loaded:
		return nothing, nil
	case read.Location != bundle.Elsewhere:
		return restart, nil
	}
	trusted, err := f.TrustedBy(ctx, p, f.replicas)
	if err != nil {
		f.plan.leaveOpen("%s reads a file of your own, so give that the CAs of `kubelet-ca ca bundle`, and restart it", p)
		return nothing, nil
	}
	if f.pointAll || probe.FirstOutside(trusted, f.roots) != nil {
		return pointing, nil
	}
	return nothing, nil
}

func (f *refresh) planMetricsServerRefresh(ctx context.Context) error {
	m, found := f.findMetricsServer(ctx, f.plan)
	if !found {
		return nil
	}
	most := nothing
	for _, p := range m.Programs {
		needed, err := f.needOf(ctx, p)
		if err != nil {
			return err
		}
		most = max(most, needed)
	}
	switch most {
	case restart:
		f.planRollingRestart(f.plan, m)
	case pointing:
		f.pointMetricsServer(ctx, m)
	case nothing:
	}
	return nil
}

func (f *refresh) pointMetricsServer(ctx context.Context, m *metricsServer) {
	const problem = "%s does not read the published bundle"
	switch {
	case m.deployment == nil || m.program.Flag(fleet.CAFlag) != "":
		f.plan.leave(problem+"; mount the ConfigMap %s, and name its ca.crt in --%s", m, serverconfig.BundleName, fleet.CAFlag)
	case owner.OfObject(m.deployment) != "":
		f.plan.leave(problem+", and belongs to %s; %s", m, owner.OfObject(m.deployment), exportAdvice)
	default:
		if _, err := bundle.Published(ctx, f.Client, m.deployment.Namespace); err != nil {
			f.plan.leave(problem+", which is not in its namespace; add that to the chart's config.bundle.namespaces", m)
			return
		}
		if hasStrayCertificate(m.deployment) {
			f.planMetricsAPI(ctx, f.plan, m, false) // the edit takes that certificate away
		}
		f.planMetricsServer(ctx, f.plan, m, true)
	}
}

// findAPIServers leaves out what is on the Node without. If a control-plane Node shows no kube-apiserver, unseen says so.
func (r *Rollout) findAPIServers(ctx context.Context, without string) (programs []fleet.Program, unseen string, _ error) {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.APIServer)
	if err != nil {
		return nil, "", err
	}
	nodes, err := fleet.List(ctx, r.Client)
	if err != nil {
		return nil, "", err
	}
	programs = slices.DeleteFunc(programs, func(p fleet.Program) bool { return p.Pod.Spec.NodeName == without })
	nodes = slices.DeleteFunc(nodes, func(n fleet.Node) bool { return n.Name == without })
	if hosts := fleet.HostsWithout(programs, nodes); len(hosts) > 0 || len(programs) == 0 {
		unseen = "kube-apiserver shows no Pod on " + cmp.Or(text.List(hosts, 5), "any Node")
	}
	return programs, unseen, nil
}

func restartOf(apiServer fleet.Program) job {
	return job{apiServer.Pod.Spec.NodeName, task.Task{Kind: task.Restart, Component: string(fleet.APIServer)}}
}

func (f *refresh) planAPIServersRefresh(ctx context.Context) error {
	programs, unseen, err := f.findAPIServers(ctx, "")
	if err != nil {
		return err
	}
	if unseen != "" {
		f.plan.leaveOpen("%s; if it verifies kubelets, point it at the bundle and restart it (docs/rotation.md)", unseen)
	}
	change := flagChange{what: "Have kube-apiserver read the bundle", component: fleet.APIServer}
	var toPoint, pointed []fleet.Program
	for _, p := range programs {
		needed, err := f.needOf(ctx, p)
		if err != nil {
			return err
		}
		if bundle.IsHostFile(p.Flag(fleet.CAFlag), f.replicas) && settled(p) {
			pointed = append(pointed, p)
		}
		switch {
		case needed == restart:
			change.jobs = append(change.jobs, restartOf(p))
		case needed == pointing && !editable(p):
			f.plan.leave("%s, %s; point its --%s at the bundle (docs/rotation.md)", p, notEditable, fleet.CAFlag)
		case needed == pointing:
			toPoint = append(toPoint, p)
		}
	}
	if err := f.planFlags(ctx, f.plan, change); err != nil {
		return err
	}
	// If every host reads the bundle, an interrupted run may have left only kubeadm's config to do.
	if len(toPoint) == 0 && (len(pointed) == 0 || len(pointed) < len(programs)) {
		return nil
	}
	return f.pointAPIServers(ctx, slices.Concat(toPoint, pointed))
}

func (f *refresh) pointAPIServers(ctx context.Context, programs []fleet.Program) error {
	files, err := f.readTrustFiles(ctx, f.roots)
	if err != nil {
		return err
	}
	file := files.bundles[programs[0].Pod.Spec.NodeName]
	if file == "" {
		f.plan.leave("%s, since no server on its host keeps the bundle", programs[0])
		return nil
	}
	if !f.believesHosts(ctx, f.plan, programs, "") {
		return nil
	}
	return f.planTrustFile(ctx, f.plan, programs, files, file, f.roots)
}

// monitorsOffTheBundle returns a sentence for each monitor that verifies kubelets against CAs which no rotation changes.
func (r *Rollout) monitorsOffTheBundle(ctx context.Context) ([]string, error) {
	found, err := monitors.Find(ctx, r.Dynamic)
	var said []string
	for _, monitor := range found {
		if slices.ContainsFunc(monitor.Endpoints, func(e monitors.Endpoint) bool { return e.Verifies && !e.ReadsBundle }) {
			said = append(said, fmt.Sprintf("%s does not read the published bundle; %s", monitor, exportAdvice))
		}
	}
	return said, err
}
