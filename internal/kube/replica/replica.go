// Package replica is the Lease in which each server reports on itself. Other
// replicas read it for their gates, and the admin CLI to find a server.
package replica

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/kube/records"
	"github.com/kubeletca/kubelet-ca/internal/machine"
)

const (
	// RenewEvery is how often a replica reports.
	RenewEvery = 5 * time.Second
	liveFor    = 20 * time.Second
	// forgetAfter is when the Lease of a host that never came back is deleted.
	forgetAfter = 24 * time.Hour

	label            = "kubelet-ca.internal/replica"
	statusAnnotation = "kubelet-ca.internal/status"
	agentsAnnotation = "kubelet-ca.internal/agents"
)

// Status is what a replica says of itself. Replicas of other releases read it during an upgrade, so a field never changes its type.
type Status struct {
	Name    string    `json:"name"`
	Address string    `json:"address"`
	Version string    `json:"version"`
	Started time.Time `json:"started,omitzero"`
	// Keyless is set if it only approves. To issue is then to approve.
	Keyless bool `json:"keyless,omitempty"`
	// Revision is 0 while it has no keyset.
	Revision        uint64    `json:"revision"`
	ActiveCA        string    `json:"activeCA"`
	ActiveCAExpires time.Time `json:"activeCAExpires,omitzero"`
	UsableCAs       []string  `json:"usableCAs"`
	// CanIssue is its answer to "could you issue now?". If it is false, a problem that blocks says why.
	CanIssue bool     `json:"canIssue"`
	Problems Problems `json:"health,omitempty"`
	// Sources are strongest first.
	Sources []Source `json:"inventories,omitempty"`
	// CSRMode is plain text, since a later release may have more modes.
	CSRMode    string `json:"csrMode"`
	BundleFile string `json:"bundleFile"`
	// BundleWrittenAt is when that file came to hold the bundle of Revision, or zero if it does not hold it.
	BundleWrittenAt time.Time `json:"bundleWrittenAt,omitzero"`
	// PolicyHash differs between replicas that would decide a request differently.
	PolicyHash string `json:"policyHash"`
	// KeysetFormat is the newest that it reads.
	KeysetFormat int `json:"keysetFormat,omitempty"`
	// InheritedIssuer names the top issuer of the first CA, while that is in the bundle and nobody chose to put it there.
	InheritedIssuer string `json:"inheritedIssuer,omitempty"`
	// Clock is nil until the replica has asked its own witnesses.
	Clock *Clock `json:"clock,omitempty"`
	// Sees names the other replicas that it has lately seen renew their Leases.
	Sees []string `json:"sees,omitempty"`

	// Join is nil unless instances may join through it.
	Join *Join `json:"join,omitempty"`
	// Agents is nil if it could not be reported.
	Agents Agents `json:"-"`
	// MayBeGone is set by a reader that has yet to see the Lease either change or stand still.
	MayBeGone bool `json:"-"`
}

// AnyKeyless reports whether a replica that may come to lead needs kube-controller-manager to sign.
func AnyKeyless(replicas []Status) bool {
	return slices.ContainsFunc(replicas, func(s Status) bool { return s.Keyless })
}

// Join is what a replica says of joining.
type Join struct {
	APIServer string `json:"apiServer"`
	// AnySource is set if it does not check where a request comes from.
	AnySource bool `json:"anySource,omitempty"`
}

// A Source is a source of machines, or one of the places that it asks.
type Source struct {
	Name  machine.Source `json:"name"`
	Place string         `json:"place,omitempty"`
}

func (s Source) String() string { return strings.TrimSpace(string(s.Name) + " " + s.Place) }

// Leases are the replicas' Leases in one namespace.
type Leases struct {
	Client    kubernetes.Interface
	Namespace string
}

func leaseName(replica string) string { return "kubelet-ca-replica-" + replica }

// reports leaves each Lease as it is, so that only those of live replicas need be unpacked, or even be readable.
func (l Leases) reports() records.Store[coordinationv1.Lease] {
	return records.Format[coordinationv1.Lease]{
		Prefix: leaseName(""),
		Label:  label,
		Plural: "the replicas' Leases",
		Decode: func(_ string, lease *coordinationv1.Lease) (coordinationv1.Lease, error) { return *lease, nil },
		Encode: func(report coordinationv1.Lease, lease *coordinationv1.Lease) error {
			lease.Spec = report.Spec
			lease.Annotations = report.Annotations
			return nil
		},
	}.In(l.Client, l.Namespace)
}

// Report creates or renews a replica's Lease.
func (l Leases) Report(ctx context.Context, status *Status, now time.Time) error {
	encoded, err := json.Marshal(status)
	if err != nil {
		return err
	}
	var report coordinationv1.Lease
	report.Spec.HolderIdentity = &status.Name
	report.Spec.LeaseDurationSeconds = new(int32(liveFor / time.Second))
	report.Spec.RenewTime = &metav1.MicroTime{Time: now}
	report.Annotations = map[string]string{statusAnnotation: string(encoded), agentsAnnotation: status.Agents.pack()}
	return l.reports().Overwrite(ctx, status.Name, report)
}

// Withdraw deletes a replica's Lease.
func (l Leases) Withdraw(ctx context.Context, replica string) error {
	return l.reports().Delete(ctx, replica)
}

func statusIn(lease *coordinationv1.Lease) (Status, error) {
	var status Status
	if err := json.Unmarshal([]byte(lease.Annotations[statusAnnotation]), &status); err != nil {
		return Status{}, fmt.Errorf("the Lease %s is unreadable: %w", lease.Name, err)
	}
	status.Agents = unpack(lease.Annotations[agentsAnnotation])
	return status, nil
}

// list returns the replicas' Leases in name order.
func (l Leases) list(ctx context.Context) ([]coordinationv1.Lease, error) {
	reports, err := l.reports().Snapshot(ctx)
	byName := func(a, b coordinationv1.Lease) int { return strings.Compare(a.Name, b.Name) }
	return slices.SortedFunc(maps.Values(reports.Readable), byName), err
}

func age(lease *coordinationv1.Lease, now time.Time) time.Duration {
	if lease.Spec.RenewTime == nil {
		return now.Sub(lease.CreationTimestamp.Time)
	}
	return now.Sub(lease.Spec.RenewTime.Time)
}

// UsesAWS reports whether any of the replica's machines are on AWS.
func (s *Status) UsesAWS() bool {
	return slices.ContainsFunc(s.Sources, func(source Source) bool { return source.Name == machine.AWS })
}
