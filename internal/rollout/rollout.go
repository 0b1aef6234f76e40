// Package rollout turns verification on and off in a running cluster, with the operator's own credentials.
//
// Each plan is worked out from what the cluster looks like now, and each step
// leaves it working, so a command can be interrupted anywhere and run again.
package rollout

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/export"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
)

// A Rollout is a cluster, and what the operator has asked for.
type Rollout struct {
	*doctor.Cluster

	Selector       string
	MaxUnavailable int
	// Image is the agent's. If it is empty, the chart says.
	Image string
	// Timeout is how long each kubelet or other program has to come back.
	Timeout time.Duration

	APIServer, ControllerManager Want
	// APIServerCA is the file that kube-apiserver is to trust. If it is empty, the plan looks for one that has only the bundle's CAs.
	APIServerCA string

	// IgnoreMonitors has disable go on though Prometheus may verify kubelets. Any tenant can make a monitor that says so.
	IgnoreMonitors bool

	Progress *term.Progress

	// chosen has the names of the Nodes that Selector matches.
	chosen map[string]bool
}

// A Want is whether a component of the control plane is to be changed.
type Want int

const (
	// IfPossible changes it where the cluster allows that, and otherwise only says so.
	IfPossible Want = iota
	// Always makes it a failure if it cannot be changed.
	Always
	// Never leaves it as it is.
	Never
)

// A Plan is what a command would do and, once it has run, what came of it. Its JSON form is a promise.
type Plan struct {
	Cluster string `json:"cluster"`
	Steps   []Step `json:"steps"`
	// Left is what the command cannot do, each with its cause or with what to do by hand.
	Left []string `json:"left"`
	// Open is what enable does not close, since the operator opted out or the cluster does not allow it. It is no failure.
	Open  []string `json:"open"`
	Notes []string `json:"notes"`
	// Ban is set in the plan to expel a node.
	Ban *ban.Ban `json:"ban,omitempty"`

	ran bool
	// keyless is set if the servers only approve.
	keyless bool
	// hosts is the tool that set the hosts up.
	hosts owner.Tool
	// record is nil in a plan that switches nothing.
	record *record
	// export, if set, collects the changes to the control plane in place of steps.
	export *export.Request
}

// A Step is one change.
type Step struct {
	Summary string `json:"summary"`
	// Writes has each value that the step sets or removes, unless Summary has them all.
	Writes []string `json:"writes,omitempty"`
	Done   bool     `json:"done"`

	run func(context.Context) error
}

func newPlan(cluster string) *Plan {
	return &Plan{Cluster: cluster, Steps: []Step{}, Left: []string{}, Open: []string{}, Notes: []string{}}
}

// startPlan returns an empty plan that knows who set the hosts up, and what enable has changed before.
func (r *Rollout) startPlan(ctx context.Context) (*Plan, error) {
	plan := newPlan(r.Host)
	nodes, err := fleet.List(ctx, r.Client)
	if err != nil {
		return nil, err
	}
	plan.hosts, err = owner.OfHosts(ctx, r.Client, nodes)
	if err != nil {
		return nil, err
	}
	plan.record, err = r.readRecord(ctx)
	return plan, err
}

func (p *Plan) add(run func(context.Context) error, format string, args ...any) {
	p.Steps = append(p.Steps, Step{Summary: fmt.Sprintf(format, args...), run: run})
}

// writes adds to the latest step.
func (p *Plan) writes(values ...string) {
	step := &p.Steps[len(p.Steps)-1]
	step.Writes = append(step.Writes, values...)
}

func (p *Plan) leaveOpen(format string, args ...any) {
	p.Open = append(p.Open, fmt.Sprintf(format, args...))
}

// cannot returns the way to say that enable, or else disable, cannot change a component.
func (p *Plan) cannot(want Want, enabling bool) func(format string, args ...any) {
	switch {
	case want == Always:
		return p.leave
	case enabling:
		return p.leaveOpen
	}
	return func(format string, args ...any) { p.note("Not changed: "+format, args...) }
}

func (p *Plan) leave(format string, args ...any) {
	p.Left = append(p.Left, fmt.Sprintf(format, args...))
}
func (p *Plan) note(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

// errLeft means that a step has put what it could not do in Left. The later steps still run, since each checks what it needs.
var errLeft = errors.New("left undone")

// Run takes the steps in order, and stops at one that fails.
func (r *Rollout) Run(ctx context.Context, plan *Plan) error {
	defer r.Progress.Done()
	plan.ran = true
	if plan.record != nil && len(plan.Steps) > 0 {
		if err := r.storeRecord(ctx, plan.record); err != nil {
			return fmt.Errorf("recording the plan in the ConfigMap %s: %w", recordName, err)
		}
	}
	for i := range plan.Steps {
		step := &plan.Steps[i]
		r.Progress.Notef("Step %d of %d: %s.", i+1, len(plan.Steps), step.Summary)
		switch err := step.run(ctx); {
		case ctx.Err() != nil:
			return errors.New("interrupted; a host that was being changed finishes by itself, and running this again carries on")
		case err == nil:
			step.Done = true
		case !errors.Is(err, errLeft):
			return err
		}
	}
	return nil
}

// Print implements term.Report.
func (p *Plan) Print(page *term.Page) {
	page.Linef("Cluster: %s", p.Cluster)
	for i, step := range p.Steps {
		switch {
		case !p.ran:
			page.Linef("%d. %s.", i+1, step.Summary)
			for _, value := range step.Writes {
				page.Linef("     %s", value)
			}
		case step.Done:
			page.Verdictf(true, "Done: %s.", step.Summary)
		default:
			page.Verdictf(false, "Not finished: %s.", step.Summary)
		}
	}
	if len(p.Steps)+len(p.Left) == 0 {
		page.Linef("There is nothing to do.")
	}
	for _, left := range p.Left {
		page.Verdictf(false, "Left: %s.", left)
	}
	for _, open := range p.Open {
		page.Verdictf(false, "Still open: %s.", open)
	}
	for _, note := range p.Notes {
		page.Linef("%s.", note)
	}
	if p.Ban != nil {
		printRemains(page, p.Ban)
	}
}

// A final error is one that trying again cannot mend.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

// persist repeats attempt until it returns nil or a final error, since this very command restarts kubelets and API servers.
func (r *Rollout) persist(ctx context.Context, limit time.Duration, attempt func() error) error {
	deadline := time.Now().Add(limit)
	return wait.PollUntilContextCancel(ctx, 500*time.Millisecond, true, func(context.Context) (bool, error) {
		err := attempt()
		if _, stop := errors.AsType[final](err); err == nil || stop || apierrors.IsInvalid(err) || time.Now().After(deadline) {
			return true, err
		}
		return false, nil
	})
}
