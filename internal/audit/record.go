package audit

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// formatVersion rises only if a field changes its meaning. New fields do not raise it.
const formatVersion = 1

// Event is what a record is of.
type Event string

// The events.
const (
	Issued  Event = "issued"
	Refused Event = "refused"
	// Approved is written before a keyless server approves a request. An Observed record has the certificate.
	Approved Event = "approved"
	// Changing is written before a change to the keyset is stored, and ChangeFailed if that then fails.
	Changing     Event = "change"
	ChangeFailed Event = "change-failed"
	// Resumed follows a time in which the log could not be written, and nothing was issued.
	Resumed Event = "resumed"
	// Observed is a kubelet-serving certificate that another signer issued.
	Observed Event = "observed"
	// Rotated begins a new file, if no other record has.
	Rotated Event = "rotated"
	// Pruned is written before old files are deleted.
	Pruned Event = "pruned"
	// Lost means that the log lacked the head which was kept for it in the cluster.
	Lost Event = "lost"
)

// Events returns every event.
func Events() []Event {
	return []Event{Issued, Refused, Approved, Observed, Changing, ChangeFailed, Resumed, Rotated, Pruned, Lost}
}

// Door is the way by which a request came.
type Door string

// The doors.
const (
	IssueRPC Door = "issue"
	JoinRPC  Door = "join"
	CheckIn  Door = "check-in"
	CSRAPI   Door = "csr"
	Server   Door = "server"
	Addon    Door = "addon"
	Admin    Door = "admin"
)

// A Record is one line of the log. No field can hold a key, token or proof.
type Record struct {
	FormatVersion int       `json:"formatVersion"`
	Time          time.Time `json:"time"`
	Replica       string    `json:"replica"`
	Event         Event     `json:"event"`
	Door          Door      `json:"door,omitempty"`
	RequestID     string    `json:"requestID,omitempty"`
	// Caller is empty if nobody vouched for one.
	Caller     string `json:"caller,omitempty"`
	Source     string `json:"source,omitempty"`
	InstanceID string `json:"instanceID,omitempty"`
	// MachineSource is the source of machines that answered. Machine is the name of a Cluster API Machine.
	MachineSource machine.Source  `json:"machineSource,omitempty"`
	Machine       string          `json:"machine,omitempty"`
	Node          string          `json:"node,omitempty"`
	Object        string          `json:"object,omitempty"`
	KeyCheck      policy.KeyCheck `json:"keyCheck,omitempty"`
	Join          policy.JoinKind `json:"join,omitempty"`
	// ClaimedNode and ClaimedID are a refused caller's own word, where Node and InstanceID are not known.
	ClaimedNode string `json:"claimedNode,omitempty"`
	ClaimedID   string `json:"claimedID,omitempty"`

	// Names are those of an approved request.
	Names []string `json:"names,omitempty"`

	Certificate *Certificate   `json:"certificate,omitempty"`
	Reason      refusal.Reason `json:"reason,omitempty"`
	Detail      string         `json:"detail,omitempty"`
	// Advice is what the caller was told to do, if that is not the usual for its reason.
	Advice string  `json:"advice,omitempty"`
	Change *Change `json:"change,omitempty"`
	// Pruned has every record that the retention has deleted so far.
	Pruned []Range `json:"pruned,omitempty"`
	Lost   Head    `json:"lost,omitzero"`
	// Accepted has the losses that an admin accepts with this change. In a record of pruning it has all so far.
	Accepted []Loss `json:"accepted,omitempty"`

	Seal
}

// A Seal is the end of a line, as a reader sees it. The log adds it, and a record of an older release has none.
type Seal struct {
	Log  string `json:"log,omitempty"`
	Seq  uint64 `json:"seq,omitempty"`
	Prev Hash   `json:"prev,omitzero"`
	Hash Hash   `json:"hash,omitzero"`
}

// Claim notes the node name that a caller asked for, unless that is the one which it proved to have.
func (r *Record) Claim(node string) {
	const longestName = 253
	if node != r.Node {
		r.ClaimedNode = text.Clip(text.Printable(node), longestName)
	}
}

// Begin starts the record of a request. Each stage adds what it learns.
func Begin(door Door) *Record { return &Record{Door: door, RequestID: rand.Text()[:12]} }

// Identify adds the ID of a machine, which may be nil, if it has one besides its node's name.
func (r *Record) Identify(m *machine.Machine) {
	r.InstanceID, r.Machine = m.IDIn(machine.AWS), m.IDIn(machine.ClusterAPI)
}

// A Certificate identifies one that was issued.
type Certificate struct {
	Serial    string    `json:"serial"`
	SHA256    string    `json:"sha256"`
	Subject   string    `json:"subject"`
	Names     []string  `json:"names"`
	NotBefore time.Time `json:"notBefore"`
	NotAfter  time.Time `json:"notAfter"`
	CA        string    `json:"ca"`
	// Issuer is the issuer's name. It is set only where CA is not, because no CA of ours signed the certificate.
	Issuer string `json:"issuer,omitempty"`
	// Usage is empty for a serving certificate.
	Usage Usage `json:"usage,omitempty"`
}

// Usage is what a certificate is for.
type Usage string

const (
	// ForClient is the usage of a kubelet's client certificate.
	ForClient Usage = "client"
	// ForCA is that of a cross certificate, by which one CA vouches for another.
	ForCA Usage = "ca"
)

// Describe returns the record of cert. caID is empty if its issuer is not known.
func Describe(cert *x509.Certificate, caID string) *Certificate {
	var usage Usage
	var issuer string
	if cert.IsCA {
		usage = ForCA
	} else if slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageClientAuth) {
		usage = ForClient
	}
	if caID == "" {
		issuer = text.Printable(cert.Issuer.String())
	}
	return &Certificate{
		Serial: cert.SerialNumber.Text(16), SHA256: SumOf(cert), Subject: text.Printable(cert.Subject.String()),
		Names: append([]string{}, pkiutil.Names(cert)...), NotBefore: cert.NotBefore, NotAfter: cert.NotAfter, CA: caID, Issuer: issuer, Usage: usage,
	}
}

// SumOf returns the SHA-256 by which a record names a certificate.
func SumOf(cert *x509.Certificate) string {
	sum := sha256.Sum256(cert.Raw)
	return hex.EncodeToString(sum[:])
}

// A Change is an admin's action.
type Change struct {
	Action   string `json:"action"`
	Summary  string `json:"summary"`
	CA       string `json:"ca,omitempty"`
	Revision uint64 `json:"revision"`
	Forced   bool   `json:"forced,omitempty"`
	// Overrode lists what --force passed.
	Overrode       []string `json:"overrode,omitempty"`
	VerifiersReady bool     `json:"verifiersReady,omitempty"`
	AgentsReady    bool     `json:"agentsReady,omitempty"`
	// Nodes are those that an order names, or "*" for all.
	Nodes []string `json:"nodes,omitempty"`
	// Reason is the admin's own.
	Reason string `json:"reason,omitempty"`
	// Exposed is the admin's list of what an expelled node could reach.
	Exposed []Exposure `json:"exposed,omitempty"`
}

// An Exposure is something that an expelled node could reach, or still has.
type Exposure struct {
	Kind ExposureKind `json:"kind"`
	// Name is NAMESPACE/NAME, a certificate's usage and serial, or a sentence.
	Name string `json:"name"`
	// Until is when a certificate expires.
	Until time.Time `json:"until,omitzero"`
}

// ExposureKind is what was exposed.
type ExposureKind string

// The kinds of exposure.
const (
	ExposedSecret      ExposureKind = "secret"
	ExposedAccount     ExposureKind = "serviceAccount"
	ExposedCertificate ExposureKind = "certificate"
	// ExposedMore is what cannot be listed one by one.
	ExposedMore ExposureKind = "more"
)

// MaxExposed is how many exposures one record has, so that its request is within the limit on size.
const MaxExposed = 100
