package describe

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// advise says what to do about the most pressing thing.
func (r *Report) advise(name string) string {
	k, refused := r.Kubelet, r.standingRefusal()
	good := k != nil && k.Verdict == probe.OK
	late := good && r.now.After(k.RenewsBy) && !k.RenewsBy.IsZero()
	switch {
	case r.Ban != nil:
		return fmt.Sprintf("It is expelled, so no machine can join under its name. `kubelet-ca nodes expel %s --dry-run` shows what is left to do, "+
			"and `kubelet-ca nodes allow %[1]s` lifts the ban.", r.Ban.Node)
	case len(r.Denied) > 0:
		return fmt.Sprintf("It is denied, and gets no certificate. To lift that, run `kubelet-ca nodes allow %s --for 0`.", r.Denied[0].Node)
	case r.Node != nil && r.Node.WouldRefuse != "" && (r.Agent == nil || r.Agent.Mode != "file"):
		return "Its kubelet would be refused now. " + r.Node.WouldRefuse
	case refused != nil && (!good || late):
		return r.adviseOn(refused)
	case len(r.ServerProblems) > 0 && (!good || late):
		return "A replica cannot issue, so put that right first. `kubelet-ca doctor` says how."
	case late:
		return "It should have renewed by now, and no refusal is on record. Read its kubelet's log, and run `kubelet-ca-agent status` on it if it has the agent."
	case good && refused != nil:
		return "Its kubelet verifies, so nothing is urgent. " + r.adviseOn(refused)
	case good:
		return "Nothing. Its kubelet verifies."
	case k != nil && k.Verdict != probe.Unreachable:
		return r.adviseOnKubelet(name)
	case r.SourceError != "":
		return "No source has it as a live machine. " + r.SourceError
	case slices.ContainsFunc(r.Certificates, r.owns):
		return "It was given a certificate, but the server cannot reach its kubelet. Check that the kubelet runs, and that the control plane can reach its port."
	case !r.Logs.Complete():
		return "No request of it is in the records that could be read. It may be in those that are missing."
	}
	return "No request of it is on record. The log has only a sample of the refusals of unidentified callers, and none from a time when it could not be written. " +
		"On the machine, read `journalctl --unit 'kubelet*'`, and check that it can reach the servers."
}

func (r *Report) adviseOnKubelet(name string) string {
	switch {
	case r.Source == machine.Virtual:
		return "Restart the virtual kubelet's Pod, so that it asks for a new certificate."
	case r.Agent != nil:
		return "Its kubelet does not verify, though it has the agent. Run `kubelet-ca-agent status` on it."
	case r.ClusterError != "":
		return "Its kubelet does not verify. Once the Kubernetes API is back, run `kubelet-ca doctor`."
	case r.Kubelet.Verdict == probe.SelfSigned:
		return "Its kubelet does not ask for a certificate. Run `kubelet-ca enable`."
	case r.Kubelet.Verdict == probe.NoCertificate:
		return "Its kubelet is waiting for a certificate. If that lasts, run `kubelet-ca doctor`."
	}
	return fmt.Sprintf("Its kubelet needs a new certificate. Run `kubelet-ca nodes renew %s`.", name)
}

// standingRefusal returns the latest refusal, unless a certificate came after it, or it was for a denial. It prefers one that is known to be the node's.
func (r *Report) standingRefusal() (found *audit.Record) {
	for _, refused := range r.Refusals {
		later := func(cert *audit.Record) bool { return r.owns(cert) && cert.Time.After(refused.Time) }
		settled := slices.ContainsFunc(r.Certificates, later) || refused.Reason == refusal.NodeDenied
		unproven := refused.Caller+refused.Node+refused.InstanceID == ""
		if !settled && (r.owns(refused) || (unproven && (found == nil || !r.owns(found)))) {
			found = refused
		}
	}
	return found
}

// owns is false of a record that only claims the node's name, or is of an earlier machine with that name or address.
func (r *Report) owns(record *audit.Record) bool {
	if id := cmp.Or(record.InstanceID, record.Machine); id != "" && r.MachineID != "" {
		return id == r.MachineID
	}
	return r.Name != "" && (record.Node == r.Name || record.Caller == policy.NodePrefix+r.Name)
}

func (r *Report) adviseOn(refused *audit.Record) string {
	who := "It"
	if !r.owns(refused) {
		who = "A caller at " + refused.Source + " that may have been it"
	}
	return fmt.Sprintf("%s was refused at %s with %s. %s", who, text.Time(refused.Time), refused.Reason, cmp.Or(refused.Advice, refusal.New(refused.Reason, "").Advice))
}
