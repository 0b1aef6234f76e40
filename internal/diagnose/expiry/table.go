package expiry

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// Print writes kubeadm's two tables, each with a further column for the status.
func (r *Report) Print(page *term.Page) {
	page.Linef("Host: %s", r.Host.describe())
	if len(r.Certificates) > 0 {
		page.Linef("")
		page.Row("CERTIFICATE", "EXPIRES", "RESIDUAL TIME", "CERTIFICATE AUTHORITY", "EXTERNALLY MANAGED", "STATUS")
		for _, row := range r.Certificates {
			expires, residual, external := r.cells(row)
			page.Row(row.Name, expires, residual, row.caCell(), external, row.statusCell())
		}
	}
	if len(r.CertificateAuthorities) > 0 {
		page.Linef("")
		page.Row("CERTIFICATE AUTHORITY", "EXPIRES", "RESIDUAL TIME", "EXTERNALLY MANAGED", "STATUS")
		for _, row := range r.CertificateAuthorities {
			expires, residual, external := r.cells(row)
			page.Row(row.Name, expires, residual, external, row.statusCell())
		}
	}
	page.Linef("")
	for _, warning := range r.Warnings {
		page.Linef("Warning: %s", warning)
	}
	page.Verdictf(r.OK, "%s", r.summary())
}

func (h Host) describe() string {
	kind := map[Kind]string{
		Stacked:      "control plane with stacked etcd",
		ExternalEtcd: "control plane with external etcd",
		EtcdOnly:     "etcd only",
		Worker:       "worker",
		Unrecognised: "not recognised",
	}[h.Kind]
	if h.Layout == kubelet.Unknown {
		return kind
	}
	return fmt.Sprintf("%s (%s)", kind, h.Layout)
}

func (r *Report) cells(row Row) (expires, residual, external string) {
	if row.ExpirationDate == nil {
		return "-", "-", "-"
	}
	const year = 365 * 24 * 60 * 60
	switch left := row.ExpirationDate.Sub(r.CheckedAt); {
	case left < 0:
		residual = text.Duration(left) + " ago"
	case row.ResidualSeconds > 100*year:
		residual = fmt.Sprintf("%dy", row.ResidualSeconds/year) // more than a Duration may hold
	default:
		residual = text.Duration(left)
	}
	external = "no"
	if row.ExternallyManaged {
		external = "yes"
	}
	return formatDate(*row.ExpirationDate), residual, external
}

func (r Row) caCell() string {
	switch {
	case r.CAName != "":
		return r.CAName
	case r.Issuer == "" || r.SelfSigned:
		return "-"
	}
	return r.Issuer + " (not found)"
}

// statusCell adds the path wherever there is something to do about the file.
func (r Row) statusCell() string {
	cell := string(r.Status)
	if !r.Status.passes() {
		cell += " " + r.Path
	}
	if r.Error != "" {
		cell += ": " + r.Error
	}
	if len(r.Notes) > 0 {
		cell += " (" + strings.Join(r.Notes, "; ") + ")"
	}
	return cell
}

func (r *Report) summary() string {
	rows := r.rows()
	if len(rows) == 0 {
		return "Found no certificate. Name a host's file system with --root, or files and folders as arguments."
	}
	counts := map[Status]int{}
	for _, row := range rows {
		counts[row.Status]++
	}
	var parts []string
	for _, status := range []Status{Expired, Expiring, NotYetValid, Missing, Unreadable, Unused, OK} {
		if counts[status] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", counts[status], status))
		}
	}
	summary := strings.Join(parts, ", ") + "."
	inUse := slices.DeleteFunc(rows, func(row Row) bool { return row.Status != OK })
	if !r.OK || len(inUse) == 0 {
		return summary
	}
	first := slices.MinFunc(inUse, func(a, b Row) int { return a.ExpirationDate.Compare(*b.ExpirationDate) })
	return fmt.Sprintf("%s The first to expire is %s, on %s.", summary, first.Name, formatDate(*first.ExpirationDate))
}
