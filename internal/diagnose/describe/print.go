package describe

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// Print implements term.Report.
func (r *Report) Print(page *term.Page) {
	// field puts each further value on a line of its own.
	field := func(label string, values ...string) {
		if len(values) == 0 {
			values = []string{"none"}
		}
		for _, value := range values {
			page.Row(label, value)
			label = ""
		}
	}
	field("Name:", cmp.Or(r.Name, "unknown"))
	field("Source:", cmp.Or(string(r.Source), "unknown"))
	field("Machine:", r.machine()...)
	field("Node:", r.node())
	field("Serves:", r.serves()...)
	field("Next renewal:", r.nextRenewal())
	field("Agent:", r.agent())
	field("Orders:", r.orders()...)
	if r.ClusterError != "" {
		field("Holds:", "unknown")
	} else {
		field("Holds:", r.HeldAddresses...)
	}
	if !r.JoinedAt.IsZero() {
		field("Join record:", r.when(r.JoinedAt))
	}
	r.printRecords(page, "Certificates", r.Certificates)
	r.printRecords(page, "Refusals", r.Refusals)
	r.printRecords(page, "Changes", r.Changes)
	page.Linef("")
	for _, caveat := range r.Logs.Caveats() {
		page.Verdictf(false, "%s", caveat)
	}
	for _, problem := range r.ServerProblems {
		page.Verdictf(false, "A replica cannot issue. %s", problem)
	}
	page.Linef("Next: %s", r.Next)
}

func (r *Report) when(t time.Time) string { return text.When(t, r.now) }

func (r *Report) machine() []string {
	lines := []string{cmp.Or(r.MachineID, "unknown")}
	for _, more := range []string{strings.Join(r.Names, ", "), text.List(r.Addresses, 8), r.SourceError} {
		if more != "" {
			lines = append(lines, more)
		}
	}
	return lines
}

func (r *Report) node() string {
	switch {
	case r.Node == nil && r.ClusterError != "":
		return "unknown: " + r.ClusterError
	case r.Node == nil:
		return "not registered"
	}
	state := map[bool]string{true: "Ready", false: "NotReady"}[r.Node.Ready]
	return fmt.Sprintf("%s, kubelet %s, created %s", state, cmp.Or(r.Node.KubeletVersion, "unknown"), r.when(r.Node.CreatedAt))
}

func (r *Report) serves() []string {
	k := r.Kubelet
	if k == nil {
		return []string{"unknown: there is no address to dial"}
	}
	lines := []string{strings.TrimSuffix(fmt.Sprintf("%s at %s: %s", k.Verdict, cmp.Or(k.Address, "no address"), k.Detail), ": ")}
	if k.Serial == "" {
		return lines
	}
	issuer := k.Issuer
	if k.CA != "" {
		issuer = "CA " + k.CA + " (" + k.Issuer + ")"
	}
	return append(lines, k.Serial+" from "+issuer, "for "+cmp.Or(text.List(k.Names, 8), "no name"), "until "+r.when(k.NotAfter))
}

func (r *Report) nextRenewal() string {
	switch {
	case !r.ReissueAt.IsZero() && r.Agent != nil:
		return r.when(r.ReissueAt) + ", by a reissue order"
	case r.Kubelet == nil || r.Kubelet.RenewsBy.IsZero():
		return "unknown"
	case r.Source == machine.Virtual:
		return "when the virtual kubelet asks, which some never do"
	case r.Kubelet.RenewsFrom.Equal(r.Kubelet.RenewsBy):
		return r.when(r.Kubelet.RenewsBy) + ", by the agent"
	}
	return "between " + r.when(r.Kubelet.RenewsFrom) + " and " + r.when(r.Kubelet.RenewsBy)
}

func (r *Report) agent() string {
	if r.Agent == nil && r.ClusterError != "" {
		return "unknown: none has checked in with this replica lately"
	}
	if r.Agent == nil {
		return "none has checked in lately"
	}
	return fmt.Sprintf("%s mode, last seen %s", r.Agent.Mode, r.when(r.Agent.SeenAt))
}

func because(reason string) string {
	if reason == "" {
		return ""
	}
	return ", because " + strconv.Quote(reason)
}

func (r *Report) orders() (lines []string) {
	by := func(o Order) string { return ", by " + o.By + because(o.Reason) }
	if r.Ban != nil {
		lines = append(lines, "expelled "+r.when(r.Ban.At)+because(r.Ban.Reason))
	}
	for _, o := range r.Denied {
		lines = append(lines, "denied as "+o.Node+by(o))
	}
	for _, o := range r.Allowed {
		lines = append(lines, "no key proof for "+strings.Replace(o.Node, policy.AllNodes, "any node", 1)+" until "+r.when(o.Until)+by(o))
	}
	if !r.RejoinUntil.IsZero() {
		lines = append(lines, "may join once more, until "+r.when(r.RejoinUntil))
	}
	if !r.ReissueAt.IsZero() {
		lines = append(lines, "reissue, with its turn at "+r.when(r.ReissueAt))
	}
	return lines
}

func (r *Report) printRecords(page *term.Page, title string, records []*audit.Record) {
	page.Linef("")
	if len(records) == 0 {
		page.Linef("%s: none on record", title)
		return
	}
	page.Linef("%s:", title)
	row := func(cells []string) { page.Row(append([]string{"  " + cells[0]}, cells[1:]...)...) }
	row(history.Header())
	for _, record := range records {
		row(history.Cells(record))
	}
}
