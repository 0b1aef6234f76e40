package rollout

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// planAPIServersOn has kube-apiserver verify kubelets. roots is the published bundle.
func (r *Rollout) planAPIServersOn(ctx context.Context, plan *Plan, roots []*x509.Certificate) error {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.APIServer)
	if err != nil {
		return err
	}
	if r.APIServer == Never {
		if len(programs) == 0 || slices.ContainsFunc(programs, func(p fleet.Program) bool { return !p.Verifies() }) {
			plan.leaveOpen("kube-apiserver's connections to kubelets for `logs` and `exec`, since you gave --api-server=false")
		}
		return nil
	}
	const byHand = "it verifies no kubelet for `logs` and `exec` unless you give it --" + fleet.CAFlag + " (docs/migrate.md)"
	cannot := plan.cannot(r.APIServer, true)
	if len(programs) == 0 {
		cannot("kube-apiserver, %s; %s", noPod, byHand)
	}
	for _, p := range programs {
		if !editable(p) && (p.Unreadable != nil || !p.Verifies() || r.APIServerCA != "") {
			cannot("%s, %s; %s", p, notEditable, byHand)
		}
	}
	programs = slices.DeleteFunc(programs, func(p fleet.Program) bool { return !editable(p) })
	if len(programs) == 0 || !r.believesHosts(ctx, plan, fleet.APIServer, "api-server") {
		return nil
	}
	files, err := r.readTrustFiles(ctx, roots)
	if err != nil {
		return err
	}
	file, err := fleet.Agreed(programs, "the file that kube-apiserver is to trust", files.choose)
	if err != nil {
		return fmt.Errorf("%w; make them the same, or give --api-server-ca or --api-server=false", err)
	}
	if file == "" {
		cannot("kube-apiserver, since %s; mount the bundle in it and in kubeadm-config (\"Pointing kube-apiserver at the bundle\" in docs/rotation.md) and run this again, or give --api-server-ca",
			cmp.Or(files.tooBroad, "it names no cluster CA"))
		return nil
	}
	return r.planTrustFile(ctx, plan, programs, file, roots)
}

// trustFiles has what it takes to choose the file against which a kube-apiserver verifies kubelets.
type trustFiles struct {
	given string
	// bundles has the file in which each host's server keeps the bundle, if new hosts would mount that too.
	bundles map[string]string
	// tooBroad says why --client-ca-file will not do, or is empty if it will.
	tooBroad string
}

func (r *Rollout) readTrustFiles(ctx context.Context, roots []*x509.Certificate) (trustFiles, error) {
	replicas, err := replica.Leases{Client: r.Client, Namespace: r.Namespace}.Live(ctx, time.Now())
	if err != nil {
		return trustFiles{}, err
	}
	files := trustFiles{given: r.APIServerCA, bundles: map[string]string{}}
	stored, err := r.kubeadmObject(ctx, kubeadmConfig)
	if err != nil {
		return trustFiles{}, err
	}
	for _, server := range replicas {
		// A kube-apiserver that cannot open the file does not start.
		if stored == nil || mountsInAPIServer(stored.Data[kubeadmKey], server.BundleFile) {
			files.bundles[server.Name] = server.BundleFile
		}
	}
	clientCAs, err := r.ClientCAs(ctx)
	if err != nil {
		files.tooBroad = fmt.Sprintf("the CAs in its --client-ca-file are not known (%v)", err)
	} else if other := probe.FirstOutside(clientCAs, roots); other != nil {
		files.tooBroad = fmt.Sprintf("its --client-ca-file has the CA %q, which is not in the bundle and must not vouch for kubelets", probe.Name(other.Subject))
	}
	return files, nil
}

// choose returns a path in a kube-apiserver's container, or "" if none will do.
func (f trustFiles) choose(p fleet.Program) string {
	current, clientCA := p.Flag(fleet.CAFlag), p.Flag("client-ca-file")
	switch {
	case f.given != "":
		return f.given
	case current != "" && current != clientCA:
		return current // the operator chose it
	// kubeadm puts the cluster CA on every control-plane host, so a new one needs nothing of ours to start.
	case clientCA != "" && f.tooBroad == "":
		return clientCA
	}
	if file := f.bundles[p.Pod.Spec.NodeName]; p.OriginOf(file).HostPath == file {
		return file
	}
	return ""
}

func (r *Rollout) planTrustFile(ctx context.Context, plan *Plan, programs []fleet.Program, file string, roots []*x509.Certificate) error {
	flag := task.Flag{Name: fleet.CAFlag, Value: file}
	change := flagChange{what: "Give kube-apiserver " + flag.String(), section: "apiServer", stored: []task.Flag{flag}}
	var changed []fleet.Program
	for _, p := range programs {
		if p.Flag(fleet.CAFlag) == file && settled(p) {
			continue
		}
		pod := p.Pod.DeepCopy()
		container := fleet.ProgramIn(pod, p.Component).Container()
		container.Args = append(container.Args, flag.String())
		next := fleet.ProgramIn(pod, p.Component)
		j := flagJob(p, change.stored)
		node, found, err := fleet.Read(ctx, r.Client, j.node)
		if err != nil {
			return err
		}
		if found {
			j.task.TrustFile = next.CAOrigin().HostPath
			j.task.Address = next.Route().Locate(&node).Address
		}
		// A file that the operator names may have what they like.
		if r.APIServerCA == "" {
			j.task.Roots = string(pkiutil.EncodeCertificates(roots...))
		}
		change.jobs = append(change.jobs, j)
		changed = append(changed, next)
	}
	change.gate = func(ctx context.Context) error { return r.gateAPIServers(ctx, plan, changed) }
	return r.planFlags(ctx, plan, change)
}

func (r *Rollout) gateAPIServers(ctx context.Context, plan *Plan, programs []fleet.Program) (err error) {
	var roots []*x509.Certificate
	// A file on the hosts cannot be read from here, so each Pod tries it on its own host's kubelet.
	if r.APIServerCA != "" {
		if roots, err = bundle.Published(ctx, r.Client, r.Namespace); err != nil {
			return err
		}
	}
	for _, p := range programs {
		if err := r.gate(ctx, plan, p, roots); err != nil {
			return err
		}
	}
	return nil
}

// planAPIServersOff leaves any kube-apiserver that may go on verifying, since the kubelets must then keep their certificates.
func (r *Rollout) planAPIServersOff(ctx context.Context, plan *Plan) error {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.APIServer)
	if err != nil {
		return err
	}
	if len(programs) == 0 {
		plan.cannot(r.APIServer, false)("kube-apiserver, %s; if it has --%s, remove that first", noPod, fleet.CAFlag)
	}
	flag := task.Flag{Name: fleet.CAFlag, Unset: true}
	change := flagChange{what: "Take --" + fleet.CAFlag, section: "apiServer"}
	var values []string
	for _, p := range programs {
		mayVerify := p.Verifies() || p.Unreadable != nil
		switch {
		case r.APIServer == Never && mayVerify:
			plan.leave("%s, which may verify kubelets, since you gave --api-server=false", p)
		case !editable(p) && mayVerify:
			plan.leave("%s, %s; remove its --%s by hand", p, notEditable, fleet.CAFlag)
		case r.APIServer != Never && editable(p):
			change.stored = []task.Flag{flag}
			if p.Verifies() || !settled(p) {
				change.jobs = append(change.jobs, flagJob(p, change.stored))
			}
			if p.Verifies() && !slices.Contains(values, p.Flag(fleet.CAFlag)) {
				values = append(values, p.Flag(fleet.CAFlag))
			}
		}
	}
	if len(values) > 0 {
		change.what += "=" + strings.Join(values, " or ")
	}
	change.what += " off kube-apiserver"
	return r.planFlags(ctx, plan, change)
}
