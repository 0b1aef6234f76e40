package rollout

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
)

// signerFlags turn off kube-controller-manager's signer of serving certificates, or turn it on again.
// It has no switch for one signer, so the general flags are cleared and the other three get their own.
func signerFlags(off bool, cert, key string) (flags []podspec.Flag) {
	for _, signer := range []string{"", "kubelet-client-", "kube-apiserver-client-", "legacy-unknown-"} {
		for _, part := range [][2]string{{"cert", cert}, {"key", key}} {
			flag := podspec.Flag{Name: "cluster-signing-" + signer + part[0] + "-file", Value: part[1]}
			if off == (signer == "") {
				flag.Value, flag.Unset = "", !off
			}
			flags = append(flags, flag)
		}
	}
	return flags
}

// soleCA returns the files with which a kube-controller-manager signs everything, whether or not signerFlags have been set.
// They are empty if any signer has a CA of its own, which it must keep.
func soleCA(p fleet.Program) (cert, key string) {
	cert = cmp.Or(p.Flag("cluster-signing-cert-file"), p.Flag("cluster-signing-legacy-unknown-cert-file"))
	key = cmp.Or(p.Flag("cluster-signing-key-file"), p.Flag("cluster-signing-legacy-unknown-key-file"))
	another := func(f podspec.Flag) bool { return !slices.Contains([]string{"", cert, key}, p.Flag(f.Name)) }
	if p.Flag("cluster-signing-kubelet-serving-cert-file") != "" || slices.ContainsFunc(signerFlags(true, cert, key), another) {
		return "", ""
	}
	return cert, key
}

func describeSoleCA(p fleet.Program) string {
	cert, key := soleCA(p)
	if cert == "" {
		return "no one CA"
	}
	return cert + " and " + key
}

// planSigners turns kube-controller-manager's signer of serving certificates off, or on again.
func (r *Rollout) planSigners(ctx context.Context, plan *Plan, off bool) error {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.ControllerManager)
	if err != nil {
		return err
	}
	const signs = "it may sign any kubelet's request that someone else approves"
	if r.ControllerManager == Never {
		if off && (len(programs) == 0 || slices.ContainsFunc(programs, fleet.Program.SignsServing)) {
			plan.leaveOpen("kube-controller-manager, since you gave --controller-manager=false; %s", signs)
		}
		return nil
	}
	cannot := plan.cannot(r.ControllerManager, off)
	byHand := "change its signers by hand (docs/migrate.md)"
	if off {
		byHand = signs + ", so " + byHand
		observing, err := r.onlyObserves(ctx)
		if err != nil {
			return err
		}
		if observing {
			cannot("kube-controller-manager, since csr.mode is observe and nothing else would sign; %s, so set csr.mode to enforce and run this again", signs)
			return nil
		}
	}
	if len(programs) == 0 {
		cannot("kube-controller-manager, %s; %s", noPod, byHand)
	}
	for _, p := range programs {
		if !editable(p) && (p.Unreadable != nil || p.SignsServing() == off) {
			cannot("%s, %s; %s", p, notEditable, byHand)
		}
	}
	programs = slices.DeleteFunc(programs, func(p fleet.Program) bool { return !editable(p) })
	if len(programs) == 0 || !r.believesHosts(ctx, plan, programs, "controller-manager") {
		return nil
	}
	if _, err := fleet.Agreed(programs, "the CA with which kube-controller-manager signs", describeSoleCA); err != nil {
		return fmt.Errorf("%w; make them the same, or give --controller-manager=false", err)
	}
	if cert, _ := soleCA(programs[0]); cert != "" {
		if off {
			return r.planSwitch(ctx, plan, signerChange(programs, true), programs, r.ControllerManager)
		}
		return r.planSignersOn(ctx, plan, programs)
	}
	for _, p := range programs {
		if p.SignsServing() == off {
			cannot("%s, whose signers are not set up as kubeadm does it; %s", p, byHand)
		}
	}
	return nil
}

// planSignerForKeyless turns the signer on again where enable had turned it off. It reports whether
// every kube-controller-manager that can be seen will then sign.
func (r *Rollout) planSignerForKeyless(ctx context.Context, plan *Plan) (signs bool, _ error) {
	programs, err := fleet.FindPrograms(ctx, r.Client, r.Dynamic, fleet.ControllerManager)
	if err != nil {
		return false, err
	}
	off := slices.DeleteFunc(programs, func(p fleet.Program) bool { return p.Unreadable != nil || p.SignsServing() })
	mendable := plan.export == nil && r.ControllerManager != Never && !plan.hosts.WritesControlPlane()
	for _, p := range off {
		if !mendable || !plan.record.switched(p) {
			plan.leave("%s, which does not sign what the servers approve; turn its signer on again (\"The other signer\" in docs/migrate.md), and run this again", p)
			return false, nil
		}
	}
	if _, ours := plan.record.Switched[fleet.ControllerManager]; !ours || !mendable {
		return true, nil
	}
	err = r.planSigners(ctx, plan, false)
	return len(plan.Left) == 0, err
}

// planSignersOn undoes only what enable did.
func (r *Rollout) planSignersOn(ctx context.Context, plan *Plan, programs []fleet.Program) error {
	change := signerChange(programs, false)
	for _, p := range programs {
		if plan.record.switched(p) {
			continue
		}
		change.jobs = slices.DeleteFunc(change.jobs, func(j job) bool { return j.node == p.Pod.Spec.NodeName })
		if isSwitched(p) {
			plan.note("Not changed: %s, whose signer kubelet-ca did not turn off", p)
		}
	}
	if _, ours := plan.record.Switched[fleet.ControllerManager]; !ours {
		return nil
	}
	return r.planFlags(ctx, plan, change)
}

// onlyObserves reports whether a server that may come to lead would sign no request.
func (r *Rollout) onlyObserves(ctx context.Context) (bool, error) {
	replicas, err := replica.Leases{Client: r.Client, Namespace: r.Namespace}.Live(ctx)
	return slices.ContainsFunc(replicas, func(s replica.Status) bool { return s.CSRMode == string(serverconfig.Observe) }), err
}

// signerChange is for programs that have the same soleCA.
func signerChange(programs []fleet.Program, off bool) flagChange {
	cert, key := soleCA(programs[0])
	flags := signerFlags(off, cert, key)
	change := flagChange{what: "Stop kube-controller-manager signing kubelets' serving certificates", component: fleet.ControllerManager, stored: slices.Clone(flags)}
	if !off {
		change.what = "Let kube-controller-manager sign kubelets' serving certificates again"
	}
	// kubeadm gives the general flags by itself, unless the CA is another than the cluster's.
	if !off && !slices.ContainsFunc(programs, func(p fleet.Program) bool { return p.Flag("client-ca-file") != cert }) {
		change.stored[0].Unset = true
		change.stored[1].Unset = true
	}
	for _, p := range programs {
		if p.SignsServing() == off || !settled(p) {
			change.jobs = append(change.jobs, flagJob(p, flags))
		}
	}
	return change
}
