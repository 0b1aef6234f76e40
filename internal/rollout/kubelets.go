package rollout

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A kubelet is a Node, and what it serves now.
type kubelet struct {
	fleet.Node
	address string
	verdict probe.Verdict
}

// selected returns the kubelets that the operator has asked for, with the control plane's last.
func (r *Rollout) selected(ctx context.Context, roots []*x509.Certificate) ([]kubelet, error) {
	nodes, err := fleet.Select(ctx, r.Client, r.Selector)
	if err == nil && len(nodes) == 0 {
		err = fmt.Errorf("no Node matches %q", r.Selector)
	}
	if err != nil {
		return nil, err
	}
	nodes = slices.DeleteFunc(nodes, func(n fleet.Node) bool { return n.Deleting })
	reports, err := r.Probe(ctx, nodes, fleet.Route{}, roots)
	var workers, controlPlane []kubelet
	r.chosen = map[string]bool{}
	for i, report := range reports {
		r.chosen[report.Name] = true
		if k := (kubelet{nodes[i], report.Address, report.Verdict}); k.ControlPlane {
			controlPlane = append(controlPlane, k)
		} else {
			workers = append(workers, k)
		}
	}
	return append(workers, controlPlane...), err
}

func namesOf(kubelets []kubelet) []string {
	names := make([]string, len(kubelets))
	for i := range kubelets {
		names[i] = kubelets[i].Name
	}
	return names
}

// whyNoPod returns why a node cannot run a task, or "".
func (k *kubelet) whyNoPod() string {
	switch {
	case !k.Machine:
		return "it is a virtual kubelet (docs/virtual-kubelets.md)"
	case k.Windows:
		return "it runs Windows, so change serverTLSBootstrap in its kubelet's config by hand"
	case k.ReadySince.IsZero():
		return "it is NotReady, so run this again when it is back"
	case k.address == "":
		return "its Node has no address"
	}
	return ""
}

// previews returns what the server would answer to each kubelet.
func (r *Rollout) previews(ctx context.Context) (map[string]*pb.Trial, error) {
	previews := map[string]*pb.Trial{}
	err := r.persist(ctx, r.Timeout, func() error {
		server, err := r.Server(ctx)
		if err != nil {
			return final{err}
		}
		response, err := server.ListNodes(ctx, &pb.ListNodesRequest{Trial: true})
		for _, node := range response.GetNodes() {
			previews[node.GetName()] = node.GetTrial()
		}
		if refused, ok := rpc.RefusalIn(err); err != nil && (!ok || refused.Retry == 0) && status.Code(err) != codes.Unavailable {
			return final{rpc.Explain(err)}
		}
		return rpc.Explain(err)
	})
	if err != nil {
		return nil, fmt.Errorf("asking the server what each node would get: %w", err)
	}
	return previews, nil
}

// refusalOf adds what the server says now, since a Pod cannot see why its kubelet got nothing.
func (r *Rollout) refusalOf(ctx context.Context, j job) string {
	if j.task.Kind != task.Enable && j.task.Kind != task.Renew {
		return ""
	}
	if previews, _ := r.previews(ctx); previews[j.node].GetReason() != "" {
		return ". The server says " + previews[j.node].GetReason() + ": " + previews[j.node].GetMessage()
	}
	return ""
}

// planCertificates returns a job for each of the kubelets that can run it and would not be refused, and leaves the rest.
func planCertificates(plan *Plan, kind task.Kind, kubelets []kubelet, previews map[string]*pb.Trial, roots []*x509.Certificate) []job {
	var jobs []job
	for _, k := range kubelets {
		switch preview := previews[k.Name]; {
		case k.whyNoPod() != "":
			plan.leave("%s, since %s", k.Name, k.whyNoPod())
		case preview == nil:
			plan.leave("%s, since the server did not try it; it may be older than this command", k.Name)
		case preview.GetReason() != "":
			plan.leave("%s, which would be refused with %s: %s", k.Name, preview.GetReason(), strings.TrimSuffix(preview.GetMessage(), "."))
		default:
			jobs = append(jobs, job{k.Name, task.Task{Kind: kind, Address: k.address, Roots: string(pkiutil.EncodeCertificates(roots...))}})
		}
	}
	return jobs
}

// addJobs adds a step that restarts kubelets. what has a %s for them.
func (r *Rollout) addJobs(ctx context.Context, plan *Plan, jobs []job, what string) error {
	if len(jobs) == 0 {
		return nil
	}
	runner, err := r.newRunner(ctx)
	if err != nil {
		return err
	}
	var names []string
	for _, j := range jobs {
		names = append(names, j.node)
	}
	plan.add(func(ctx context.Context) error { return runner.runAll(ctx, plan, jobs, r.MaxUnavailable) },
		what+" (%s), restarting one and then up to %d at a time", text.Count(len(jobs), "kubelet"), text.List(names, 3), r.MaxUnavailable)
	plan.writes("through Pods of " + runner.image)
	plan.writes(filesOf(jobs[0].task.Kind)...)
	return nil
}

// filesOf returns the files that a task on a kubelet changes. Only the host knows its kubelet's paths, and it reports them.
func filesOf(kind task.Kind) []string {
	const (
		config = "/var/lib/kubelet/config.yaml, or the file in the kubelet's --config"
		dropIn = "if the kubelet has a --config-dir, 99-kubelet-ca.conf there instead"
		flags  = "/etc/default/kubelet, /etc/sysconfig/kubelet or kubelet.service.d/99-kubelet-ca.conf: no --rotate-server-certificates, if kubelet-ca put that there"
		store  = "/var/lib/kubelet/pki/kubelet-server-*.pem, or those in the kubelet's --cert-dir"
	)
	switch kind {
	case task.Enable:
		return []string{config + ": serverTLSBootstrap: true", dropIn, undoFiles}
	case task.MoveSetting:
		return []string{config + ": serverTLSBootstrap: true", dropIn, flags, undoFiles}
	case task.Disable:
		return []string{config + ": no serverTLSBootstrap, if kubelet-ca put that there", dropIn, flags, store + ": removed", undoFiles}
	}
	return []string{store + ": replaced", undoFiles}
}

const undoFiles = "/var/lib/kubelet-ca-undo, and for the time of the change /etc/systemd/system/kubelet-ca-undo.service: what it takes to undo it"

// planMovingSetting mends hosts whose store mode would be lost if their operator wrote the kubelet's environment file again.
func (r *Rollout) planMovingSetting(ctx context.Context, plan *Plan, verified []kubelet) error {
	if !plan.record.FlagOnHosts {
		return nil
	}
	var jobs []job
	whole := r.Selector == ""
	for _, k := range verified {
		switch {
		case k.whyNoPod() == "":
			jobs = append(jobs, job{k.Name, task.Task{Kind: task.MoveSetting, Address: k.address}})
		case k.Machine && !k.Windows:
			plan.leave("the setting on %s, since %s", k.Name, k.whyNoPod())
			whole = false
		}
	}
	if len(jobs) == 0 {
		return nil
	}
	runner, err := r.newRunner(ctx)
	if err != nil {
		return err
	}
	plan.add(func(ctx context.Context) error {
		err := runner.runAll(ctx, plan, jobs, r.MaxUnavailable)
		if err != nil || !whole {
			return err
		}
		plan.record.FlagOnHosts = false
		return r.storeRecord(ctx, plan.record)
	}, "Move store mode from a flag into the config of %s, with no restart", text.Count(len(jobs), "kubelet"))
	plan.writes("through Pods of " + runner.image)
	plan.writes(filesOf(task.MoveSetting)...)
	return nil
}

// begin returns an empty plan, and the bundle. It waits for servers that have only just been installed.
func (r *Rollout) begin(ctx context.Context) (*Plan, []*x509.Certificate, error) {
	var roots []*x509.Certificate
	var keyless bool
	_, noChart := r.readWorkload(ctx)
	err := r.persist(ctx, r.Timeout, func() (err error) {
		if roots, err = bundle.Published(ctx, r.Client, r.Namespace); err != nil && noChart != nil {
			return final{fmt.Errorf("is kubelet-ca installed? Reading its bundle %w", err)}
		}
		replicas, listErr := replica.Leases{Client: r.Client, Namespace: r.Namespace}.Live(ctx)
		if err = cmp.Or(listErr, err); err == nil && slices.ContainsFunc(replicas, func(s replica.Status) bool { return s.CanIssue }) {
			keyless = replica.AnyKeyless(replicas)
			return nil
		}
		r.Progress.Notef("Waiting for a server that can issue.")
		return errors.Join(errors.New("no server can issue; `kubelet-ca doctor` says why"), err)
	})
	if err != nil {
		return nil, nil, err
	}
	plan, err := r.startPlan(ctx)
	if err != nil {
		return nil, nil, err
	}
	plan.keyless = keyless
	return plan, roots, nil
}

// PlanRenewal has kubelets replace their certificates: those named, or with none, all that are selected.
func (r *Rollout) PlanRenewal(ctx context.Context, names []string) (*Plan, error) {
	plan, roots, err := r.begin(ctx)
	if err != nil {
		return nil, err
	}
	kubelets, err := r.selected(ctx, roots)
	if err != nil {
		return nil, err
	}
	plan.record = nil
	kubelets = slices.DeleteFunc(kubelets, func(k kubelet) bool { return len(names) > 0 && !slices.Contains(names, k.Name) })
	for _, name := range names {
		if !slices.ContainsFunc(kubelets, func(k kubelet) bool { return k.Name == name }) {
			plan.leave("%s, since there is no such Node", name)
		}
	}
	previews, err := r.previews(ctx)
	if err != nil {
		return nil, err
	}
	return plan, r.addJobs(ctx, plan, planCertificates(plan, task.Renew, kubelets, previews, roots), "Replace the certificates of %s")
}
