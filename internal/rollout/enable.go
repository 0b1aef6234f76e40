package rollout

import (
	"context"
	"crypto/x509"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/monitors"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// PlanEnable returns the steps from the cluster as it is to verified kubelets.
func (r *Rollout) PlanEnable(ctx context.Context) (*Plan, error) {
	plan, roots, err := r.begin(ctx)
	if err != nil {
		return nil, err
	}
	kubelets, err := r.selected(ctx, roots)
	if err != nil {
		return nil, err
	}
	previews, err := r.previews(ctx)
	if err != nil {
		return nil, err
	}
	if plan.keyless {
		// A kubelet that is restarted with no signer would serve nothing.
		if signs, err := r.planSignerForKeyless(ctx, plan); err != nil || !signs {
			return plan, err
		}
	}
	metrics, hasMetrics := r.findMetricsServer(ctx, plan)
	if hasMetrics {
		r.planMetricsAPI(ctx, plan, metrics, true)
	}
	if err := r.planKubelets(ctx, plan, kubelets, previews, roots); err != nil {
		return nil, err
	}
	if hasMetrics {
		r.planMetricsServer(ctx, plan, metrics, true)
	}
	if err := r.planAPIServersOn(ctx, plan, roots); err != nil {
		return nil, err
	}
	if !plan.keyless && (r.ControllerManager == Never || r.mayReachEveryNode(plan, "kube-controller-manager's signer", previews)) {
		if err := r.planSigners(ctx, plan, true); err != nil {
			return nil, err
		}
	}
	if len(plan.Steps) > 0 && !plan.record.stored {
		plan.note("The ConfigMap %s/%s tells disable which changes were kubelet-ca's", r.Namespace, recordName)
	}
	return plan, nil
}

// mayReachEveryNode reports whether a change may be made that also affects the nodes which this run leaves, and otherwise says why not.
// An upgrade would put a refused node in store mode, and it would have no other signer to turn to.
func (r *Rollout) mayReachEveryNode(plan *Plan, what string, previews map[string]*pb.Trial) bool {
	// A denied node is meant to have no signer. If it counted, one hostile worker could keep the other signer on.
	refused := slices.DeleteFunc(slices.Sorted(maps.Keys(previews)), func(node string) bool {
		reason := previews[node].GetReason()
		return reason == "" || reason == string(refusal.NodeDenied)
	})
	switch {
	case len(refused) > 0:
		plan.leave("%s, since the server would refuse %s (%s)", what, text.List(refused, 5), previews[refused[0]].GetReason())
	case r.Selector != "":
		plan.note("With --selector, %s stays as it is", what)
	default:
		return true
	}
	return false
}

// planKubelets gives a certificate to each kubelet that lacks one, and makes the setting last.
func (r *Rollout) planKubelets(ctx context.Context, plan *Plan, kubelets []kubelet, previews map[string]*pb.Trial, roots []*x509.Certificate) error {
	var verified, others []kubelet
	for _, k := range kubelets {
		if k.verdict == probe.OK {
			verified = append(verified, k)
		} else {
			others = append(others, k)
		}
	}
	if plan.hosts.WritesKubelets() {
		if len(others) > 0 {
			plan.leave("%s, since %s writes the kubelets' config; %s", text.List(namesOf(others), 5), plan.hosts, exportAdvice)
		}
		return nil
	}
	jobs := planCertificates(plan, task.Enable, others, previews, roots)
	if r.mayReachEveryNode(plan, "the setting for new and upgraded nodes", previews) {
		if err := r.planStoreSetting(ctx, plan, true); err != nil {
			return err
		}
	}
	if err := r.addJobs(ctx, plan, jobs, "Give certificates to %s"); err != nil {
		return err
	}
	return r.planMovingSetting(ctx, plan, verified)
}

// PlanDisable returns PlanEnable's steps in reverse. It keeps the kubelets' certificates while anything would still verify them.
func (r *Rollout) PlanDisable(ctx context.Context) (*Plan, error) {
	plan, err := r.startPlan(ctx)
	if err != nil {
		return nil, err
	}
	r.noteBans(ctx, plan)
	metrics, hasMetrics := r.findMetricsServer(ctx, plan)
	if hasMetrics {
		r.planMetricsAPI(ctx, plan, metrics, false)
	}
	if r.Selector != "" && r.ControllerManager == IfPossible {
		plan.note("With --selector, kube-controller-manager's signer stays as it is")
	} else if err := r.planSigners(ctx, plan, false); err != nil {
		return nil, err
	}
	if err := r.planAPIServersOff(ctx, plan); err != nil {
		return nil, err
	}
	if hasMetrics {
		r.planMetricsServer(ctx, plan, metrics, false)
	}
	if !r.IgnoreMonitors {
		r.leaveMonitors(ctx, plan)
	}
	if len(plan.Left) > 0 {
		plan.leave("every kubelet, until nothing verifies them")
		return plan, nil
	}
	verifiers := len(plan.Steps)
	if err := r.planSelfSigning(ctx, plan); err != nil {
		return nil, err
	}
	for i := verifiers; i < len(plan.Steps); i++ {
		run := plan.Steps[i].run
		plan.Steps[i].run = func(ctx context.Context) error {
			if slices.ContainsFunc(plan.Steps[:i], func(s Step) bool { return !s.Done }) {
				return errLeft
			}
			return run(ctx)
		}
	}
	return plan, nil
}

// leaveMonitors names each monitor whose scrapes would fail on self-signed kubelets.
func (r *Rollout) leaveMonitors(ctx context.Context, plan *Plan) {
	found, err := monitors.Find(ctx, r.Dynamic)
	if err != nil {
		plan.leave("Prometheus, which may verify kubelets: %v; --ignore-monitors goes on", err)
	}
	for _, monitor := range found {
		if slices.ContainsFunc(monitor.Endpoints, func(e monitors.Endpoint) bool { return e.Verifies }) {
			plan.leave("%s, which verifies kubelets; give its endpoints insecureSkipVerify: true, or give --ignore-monitors", monitor)
		}
	}
}

func (r *Rollout) planSelfSigning(ctx context.Context, plan *Plan) error {
	kubelets, err := r.selected(ctx, nil)
	if err != nil {
		return err
	}
	ours, err := r.storeSettingIsOurs(ctx)
	if err != nil {
		return err
	}
	var jobs []job
	for _, k := range kubelets {
		switch {
		case k.verdict == probe.SelfSigned || !k.Machine:
		case k.whyNoPod() != "":
			plan.leave("%s, since %s", k.Name, k.whyNoPod())
		default:
			jobs = append(jobs, job{k.Name, task.Task{Kind: task.Disable, Address: k.address, FromConfig: ours}})
		}
	}
	if err := r.addJobs(ctx, plan, jobs, "Go back to self-signed certificates on %s"); err != nil {
		return err
	}
	// A later run needs the records for the nodes that are left.
	if r.Selector != "" || len(plan.Left) > 0 {
		return nil
	}
	if err := r.planStoreSetting(ctx, plan, false); err != nil {
		return err
	}
	if r.ControllerManager != Never {
		r.planForgetting(plan)
	}
	return nil
}

// patience is how long a kubelet, or the way to it, may take to come back from an earlier step.
const patience = 30 * time.Second

// gate returns nil if a verifier with these flags would accept every kubelet that it dials.
func (r *Rollout) gate(ctx context.Context, plan *Plan, program fleet.Program, roots []*x509.Certificate) error {
	var rejected []doctor.NodeReport
	err := r.persist(ctx, min(r.Timeout, patience), func() (err error) {
		rejected, err = r.Rejected(ctx, program, roots)
		if slices.ContainsFunc(rejected, func(k doctor.NodeReport) bool { return k.Verdict == probe.Unreachable }) {
			return errors.New("a kubelet does not answer")
		}
		return err
	})
	if len(rejected) == 0 {
		return err
	}
	var names []string
	for _, report := range rejected {
		names = append(names, report.Name)
	}
	say := plan.leave
	if r.Selector != "" && !slices.ContainsFunc(names, func(name string) bool { return r.chosen[name] }) {
		say = plan.note // the operator asked for only a part
	}
	say("%s stays as it is, since it would reject %s (%s)", program.Component, text.List(names, 5), rejected[0].Detail)
	return errLeft
}
