package expiry

import (
	"slices"
	"strings"
	"time"
)

// Status is the verdict on one row.
type Status string

// The statuses. All but OK and Unused fail the check.
const (
	OK Status = "OK"
	// Unused is a certificate that was left behind when another took its place.
	Unused      Status = "UNUSED"
	Expiring    Status = "EXPIRING"
	Expired     Status = "EXPIRED"
	NotYetValid Status = "NOT_YET_VALID"
	Missing     Status = "MISSING"
	Unreadable  Status = "UNREADABLE"
)

func (s Status) passes() bool { return s == OK || s == Unused }

// A Row is one certificate, or one file that should have held some.
type Row struct {
	// These six fields are those of kubeadm's check-expiration.
	Name              string     `json:"name"`
	ExpirationDate    *time.Time `json:"expirationDate"`
	ResidualSeconds   int64      `json:"residualTime"`
	ExternallyManaged bool       `json:"externallyManaged"`
	CAName            string     `json:"caName,omitempty"`
	Missing           bool       `json:"missing"`

	Status Status `json:"status"`
	// Path is the file that holds the certificate, as the host names it.
	Path    string `json:"path"`
	Subject string `json:"subject,omitempty"`
	Issuer  string `json:"issuer,omitempty"`
	// SelfSigned is never set on a CA, where it is no fault.
	SelfSigned bool `json:"selfSigned,omitempty"`
	// OutlivesCA means that the certificate stops verifying early, at CAExpirationDate.
	OutlivesCA bool `json:"outlivesCA,omitempty"`
	// CAExpirationDate is the earliest expiry among the CAs above the certificate.
	CAExpirationDate *time.Time `json:"caExpirationDate,omitempty"`
	// Error is the cause of Missing or Unreadable.
	Error string `json:"error,omitempty"`
	// Notes are for people, and their wording may change.
	Notes []string `json:"notes,omitempty"`

	authority bool
}

// A Report is all that Check found. Names are unique across its two lists.
type Report struct {
	Host      Host      `json:"host"`
	CheckedAt time.Time `json:"checkedAt"`
	// OK means that there is at least one certificate, and that no row fails.
	OK                     bool  `json:"ok"`
	Certificates           []Row `json:"certificates"`
	CertificateAuthorities []Row `json:"certificateAuthorities"`
	// Warnings say why the search may have been incomplete.
	Warnings []string `json:"warnings,omitempty"`
}

func newReport(host Host, rows []Row, warnings []string, now time.Time) *Report {
	r := &Report{
		Host: host, CheckedAt: now.UTC().Truncate(time.Second), Warnings: warnings,
		Certificates: []Row{}, CertificateAuthorities: []Row{},
	}
	slices.SortFunc(rows, func(a, b Row) int { return strings.Compare(a.Name, b.Name) })
	for _, row := range rows {
		if row.authority {
			r.CertificateAuthorities = append(r.CertificateAuthorities, row)
		} else {
			r.Certificates = append(r.Certificates, row)
		}
	}
	r.OK = len(rows) > 0 && !slices.ContainsFunc(rows, func(row Row) bool { return !row.Status.passes() })
	return r
}

func (r *Report) rows() []Row { return slices.Concat(r.Certificates, r.CertificateAuthorities) }
