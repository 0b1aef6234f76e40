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
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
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
	trials, err := r.trials(ctx)
	if err != nil {
		return nil, err
	}
	jobs := planCertificates(plan, task.Enable, slices.DeleteFunc(kubelets, func(k kubelet) bool { return k.verdict == probe.OK }), trials, roots)
	// A denied node is meant to have no signer. If it counted, one hostile worker could keep the other signer on.
	refused := slices.DeleteFunc(slices.Sorted(maps.Keys(trials)), func(node string) bool {
		reason := trials[node].GetReason()
		return reason == "" || reason == string(refusal.NodeDenied)
	})
	// An upgrade would put a refused node in store mode, and it would have no other signer to turn to.
	forEveryNode := func(what string, wanted bool, add func(context.Context, *Plan, bool) error) func() error {
		return func() error {
			switch {
			case wanted && len(refused) > 0:
				plan.leave("%s, since the server would refuse %s (%s)", what, text.List(refused, 5), trials[refused[0]].GetReason())
			case wanted && r.Selector != "":
				plan.note("With --selector, %s stays as it is", what)
			default:
				return add(ctx, plan, true)
			}
			return nil
		}
	}
	for _, part := range []func() error{
		forEveryNode("the setting for new and upgraded nodes", true, r.planStoreSetting),
		func() error { return r.addJobs(ctx, plan, jobs, "Give certificates to %s") },
		func() error { return r.planMetricsServer(ctx, plan, roots, true) },
		func() error { return r.planAPIServersOn(ctx, plan, roots) },
		forEveryNode("kube-controller-manager's signer", r.ControllerManager != Never, r.planSigners),
	} {
		if err := part(); err != nil {
			return nil, err
		}
	}
	return plan, nil
}

// PlanDisable returns PlanEnable's steps in reverse. It keeps the kubelets' certificates while anything would still verify them.
func (r *Rollout) PlanDisable(ctx context.Context) (*Plan, error) {
	plan := newPlan(r.Host)
	for _, part := range []func() error{
		func() error {
			if r.Selector != "" && r.ControllerManager == IfPossible {
				plan.note("With --selector, kube-controller-manager's signer stays as it is")
				return nil
			}
			return r.planSigners(ctx, plan, false)
		},
		func() error { return r.planAPIServersOff(ctx, plan) },
		func() error { return r.planMetricsServer(ctx, plan, nil, false) },
	} {
		if err := part(); err != nil {
			return nil, err
		}
	}
	if len(plan.Left) > 0 {
		plan.leave("every kubelet, until nothing verifies them")
		return plan, nil
	}
	kubelets, err := r.selected(ctx, nil)
	if err != nil {
		return nil, err
	}
	ours, err := r.storeSettingIsOurs(ctx)
	if err != nil {
		return nil, err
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
	verifiers := len(plan.Steps)
	if err := r.addJobs(ctx, plan, jobs, "Go back to self-signed certificates on %s"); err != nil {
		return nil, err
	}
	// The ConfigMap also records that the setting is ours, which a later run needs for the nodes that are left.
	if r.Selector == "" && len(plan.Left) == 0 {
		err = r.planStoreSetting(ctx, plan, false)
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
	return plan, err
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
