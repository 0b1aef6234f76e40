package rollout

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// A flagChange is one to a component of the control plane, on each host and then in kubeadm's config.
type flagChange struct {
	what, section string
	jobs          []job
	// stored are the flags for kubeadm's config.
	stored []task.Flag
	// gate, if set, must pass before any host is changed.
	gate func(context.Context) error
}

// editable reports whether a task can change a program's flags.
func editable(p fleet.Program) bool { return kube.IsMirror(p.Pod) && p.Unreadable == nil }

const (
	noPod       = "which has no Pod on a Node with the control-plane label"
	notEditable = "which is not a static Pod with plain flags"
)

// believesHosts reports whether the control plane's Pods are known to be its own, and leaves a component if they are not.
func (r *Rollout) believesHosts(ctx context.Context, plan *Plan, component fleet.Component, flag string) bool {
	restriction, _ := r.NodeRestriction(ctx) // where nothing tells, doctor says so
	if restriction.Off {
		plan.leave("%s, since NodeRestriction is off, so any worker can pose as its host; give --%s=false, or %s", component, flag, doctor.RestrictionFix)
	}
	return !restriction.Off
}

func (r *Rollout) planFlags(ctx context.Context, plan *Plan, change flagChange) error {
	// kubeadm gets the flags only once they have worked.
	worked := len(change.jobs) == 0
	if !worked {
		runner, err := r.newRunner(ctx)
		if err != nil {
			return err
		}
		plan.add(func(ctx context.Context) (err error) {
			if change.gate != nil {
				err = change.gate(ctx)
			}
			if err == nil {
				err = runner.runAll(ctx, plan, change.jobs, 1)
			}
			worked = err == nil
			return err
		}, "%s on %s, restarting one at a time", change.what, text.Count(len(change.jobs), "host"))
		var hosts []string
		for _, j := range change.jobs {
			hosts = append(hosts, j.node)
		}
		plan.writes("on " + strings.Join(hosts, ", ") + ", through Pods of " + runner.image)
		// The hosts agree, so they all get the same.
		for _, flag := range change.jobs[0].task.Flags {
			plan.writes(change.jobs[0].task.ManifestFile() + ": " + flag.String())
		}
	}
	if change.stored == nil {
		return nil
	}
	var entries []string
	for _, flag := range change.stored {
		entries = append(entries, change.section+".extraArgs: "+flag.String())
	}
	return r.planEdit(ctx, plan, kubeadmConfig, kubeadmKey, func(object *corev1.ConfigMap) error {
		edited, err := withExtraArgs(object.Data[kubeadmKey], change.section, change.stored)
		if err == nil {
			object.Data[kubeadmKey] = edited
		}
		return err
	}, func(context.Context) error {
		if !worked {
			return errLeft
		}
		return nil
	}, change.what, entries...)
}

func flagJob(p fleet.Program, flags []task.Flag) job {
	return job{p.Pod.Spec.NodeName, task.Task{Kind: task.SetFlags, Component: string(p.Component), Flags: flags}}
}

// settled is false of a mirror Pod that shows flags which its host may yet take back.
func settled(p fleet.Program) bool {
	return slices.ContainsFunc(p.Pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.Ready })
}

// PlanRestarts restarts each verifier that reads the published bundle, unless it is known to have read the current one.
func (r *Rollout) PlanRestarts(ctx context.Context) (*Plan, error) {
	plan := newPlan(r.Host)
	replicas, err := replica.Leases{Client: r.Client, Namespace: r.Namespace}.Live(ctx, time.Now())
	if err != nil {
		return nil, err
	}
	for _, component := range []fleet.Component{fleet.MetricsServer, fleet.APIServer} {
		programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, component)
		if err != nil {
			return nil, err
		}
		var stale []fleet.Program
		for _, p := range programs {
			read, err := bundle.CopyReadBy(ctx, r.Client, p, replicas)
			if err != nil {
				return nil, err
			}
			if p.Verifies() && p.Pod.DeletionTimestamp == nil && !read.WrittenAt.IsZero() && read.LoadedSince(p.Started()) != bundle.Loaded {
				stale = append(stale, p)
			}
		}
		switch {
		case len(stale) == 0:
		case component == fleet.MetricsServer:
			err = r.planRollingRestart(ctx, plan, stale[0])
		default:
			change := flagChange{what: "Have kube-apiserver read the bundle"}
			for _, p := range stale {
				change.jobs = append(change.jobs, job{p.Pod.Spec.NodeName, task.Task{Kind: task.Restart, Component: string(component)}})
			}
			err = r.planFlags(ctx, plan, change)
		}
		if err != nil {
			return nil, err
		}
	}
	return plan, nil
}
