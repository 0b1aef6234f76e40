// Package joined records which machines have been Nodes of the cluster, however they joined, in one Lease for each machine.
//
// The Lease is named after the machine, so the API server lets only one of two writers create it. It is never renewed.
package joined

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	// label has the version of the format as its value.
	label, formatVersion = "kubelet-ca.internal/join", "1"
	prefix               = "kubelet-ca-join-"
	keyAnnotation        = "kubelet-ca.internal/key"
	rejoinAnnotation     = "kubelet-ca.internal/rejoin-until"
	waiverAnnotation     = "kubelet-ca.internal/waiver-used"
)

// An Entry is one machine's place in the store.
type Entry struct {
	Machine string
	// Record is nil if the machine has none.
	Record *policy.JoinRecord

	resourceVersion string
}

// A Store is the records in the servers' namespace.
type Store struct {
	Client    kubernetes.Interface
	Namespace string
}

func (s Store) leases() typedcoordinationv1.LeaseInterface {
	return s.Client.CoordinationV1().Leases(s.Namespace)
}

// parse refuses a record that it cannot read, so that the machine stays out.
func parse(lease *coordinationv1.Lease) (Entry, error) {
	damaged := fmt.Errorf("the Lease %s/%s is damaged, or from a newer release; deleting it forgets that join", lease.Namespace, lease.Name)
	id, named := strings.CutPrefix(lease.Name, prefix)
	if !named || lease.Labels[label] != formatVersion || lease.Spec.HolderIdentity == nil || lease.Spec.AcquireTime == nil {
		return Entry{}, damaged
	}
	record := &policy.JoinRecord{Node: *lease.Spec.HolderIdentity, At: lease.Spec.AcquireTime.Time}
	var keyErr, rejoinErr, waiverErr error
	if key, has := lease.Annotations[keyAnnotation]; has {
		record.Key, keyErr = pkiutil.ParsePin(key)
	}
	if until, has := lease.Annotations[rejoinAnnotation]; has {
		record.RejoinUntil, rejoinErr = time.Parse(time.RFC3339, until)
	}
	if use, has := lease.Annotations[waiverAnnotation]; has {
		waiverErr = json.Unmarshal([]byte(use), &record.Waiver)
	}
	if errors.Join(keyErr, rejoinErr, waiverErr) != nil {
		return Entry{}, damaged
	}
	return Entry{Machine: id, Record: record, resourceVersion: lease.ResourceVersion}, nil
}

// Get reads a machine's entry from the API itself.
func (s Store) Get(ctx context.Context, machineID string) (Entry, error) {
	lease, err := s.leases().Get(ctx, prefix+machineID, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return Entry{Machine: machineID}, nil
	} else if err != nil {
		return Entry{}, err
	}
	return parse(lease)
}

// A Listing is every record at one moment.
type Listing struct {
	// Entries has those that can be read, by machine.
	Entries map[string]Entry
	damaged map[string]error
}

// Get is Store.Get, as of the listing.
func (l Listing) Get(machineID string) (Entry, error) {
	if entry, found := l.Entries[machineID]; found {
		return entry, nil
	}
	return Entry{Machine: machineID}, l.damaged[machineID]
}

// List reads every record from the API itself.
func (s Store) List(ctx context.Context) (Listing, error) {
	list, err := s.leases().List(ctx, metav1.ListOptions{LabelSelector: label})
	if err != nil {
		return Listing{}, fmt.Errorf("listing the records of joins: %w", err)
	}
	listing := Listing{Entries: make(map[string]Entry, len(list.Items)), damaged: map[string]error{}}
	for i := range list.Items {
		if entry, err := parse(&list.Items[i]); err == nil {
			listing.Entries[entry.Machine] = entry
		} else {
			listing.damaged[strings.TrimPrefix(list.Items[i].Name, prefix)] = err
		}
	}
	return listing, nil
}

// Put stores a record. It fails if the entry has changed since it was read.
func (s Store) Put(ctx context.Context, old Entry, record *policy.JoinRecord) (err error) {
	lease := &coordinationv1.Lease{
		ObjectMeta: kube.Owned(prefix + old.Machine),
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &record.Node, AcquireTime: &metav1.MicroTime{Time: record.At}},
	}
	lease.Labels[label], lease.Annotations, lease.ResourceVersion = formatVersion, map[string]string{}, old.resourceVersion
	if record.Key != (pkiutil.Pin{}) {
		lease.Annotations[keyAnnotation] = record.Key.String()
	}
	if !record.RejoinUntil.IsZero() {
		lease.Annotations[rejoinAnnotation] = record.RejoinUntil.UTC().Format(time.RFC3339)
	}
	if record.Waiver != nil {
		use, err := json.Marshal(record.Waiver)
		if err != nil {
			return err
		}
		lease.Annotations[waiverAnnotation] = string(use)
	}
	if old.Record == nil {
		_, err = s.leases().Create(ctx, lease, metav1.CreateOptions{})
	} else {
		_, err = s.leases().Update(ctx, lease, metav1.UpdateOptions{})
	}
	return err
}

// Delete removes a machine's record, if it has one.
func (s Store) Delete(ctx context.Context, machineID string) error {
	if err := s.leases().Delete(ctx, prefix+machineID, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// Unavailable is the refusal for a Store's error.
func Unavailable(cause error) error {
	return refusal.New(refusal.ClusterUnavailable, "the server could not read or record whether the instance has joined").Because(cause)
}
