// Package records stores versioned records in Leases, one Lease for each record.
//
// A Lease is named after its record's key, so the API server lets only one of two writers create it. Records are in
// Leases because the server may write those already, and may write no ConfigMap but its own.
package records

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
)

// A Format is how one kind of record is stored.
type Format[T any] struct {
	// Prefix and a record's key make the name of its Lease.
	Prefix string
	// Label marks the Leases of this kind, and has Version as its value.
	Label string
	// Version is empty for a kind that every release must read. Its label is then "true", and is not checked.
	Version string
	// Plural names the records in an error. Remedy tells an operator what to do about one that cannot be read.
	Plural, Remedy string
	// PageSize is how many Leases a list holds at once. With 0, a list is a single call.
	PageSize int64

	// Decode reads a record from a Lease of the right version. An error means that it is damaged.
	Decode func(key string, lease *coordinationv1.Lease) (T, error)
	// Encode fills in a Lease that has its name and labels already.
	Encode func(record T, lease *coordinationv1.Lease) error
}

// In returns the store of these records in a namespace.
func (f Format[T]) In(client kubernetes.Interface, namespace string) Store[T] {
	return Store[T]{format: f, leases: client.CoordinationV1().Leases(namespace)}
}

// A Revision is the state of a record when it was read. The zero Revision is that of a record which is not stored.
type Revision struct {
	stored          bool
	resourceVersion string
}

// RevisionOf is for a Decode whose records will be written back.
func RevisionOf(lease *coordinationv1.Lease) Revision {
	return Revision{stored: true, resourceVersion: lease.ResourceVersion}
}

// A Store has no cache: each read asks the API server. The errors of its writes are the API server's own.
type Store[T any] struct {
	format Format[T]
	leases typedcoordinationv1.LeaseInterface
}

// Get returns an error for a record that cannot be read, so that nobody takes it for one that is absent.
func (s Store[T]) Get(ctx context.Context, key string) (record T, found bool, _ error) {
	lease, err := s.leases.Get(ctx, s.format.Prefix+key, metav1.GetOptions{})
	if err != nil {
		return record, false, ignoreNotFound(err)
	}
	record, err = s.decode(lease)
	return record, err == nil, err
}

func (s Store[T]) decode(lease *coordinationv1.Lease) (T, error) {
	key, named := strings.CutPrefix(lease.Name, s.format.Prefix)
	known := s.format.Version == "" || lease.Labels[s.format.Label] == s.format.Version
	if named && known {
		if record, err := s.format.Decode(key, lease); err == nil {
			return record, nil
		}
	}
	var none T
	return none, fmt.Errorf("the Lease %s/%s is damaged, or from a newer release; %s", lease.Namespace, lease.Name, s.format.Remedy)
}

// Put stores a record. It fails if the stored one is no longer at the revision that was read.
func (s Store[T]) Put(ctx context.Context, key string, record T, read Revision) error {
	lease := &coordinationv1.Lease{ObjectMeta: kube.Owned(s.format.Prefix + key)}
	lease.Labels[s.format.Label] = cmp.Or(s.format.Version, "true")
	lease.ResourceVersion = read.resourceVersion
	if err := s.format.Encode(record, lease); err != nil {
		return err
	}
	if !read.stored {
		_, err := s.leases.Create(ctx, lease, metav1.CreateOptions{})
		return err
	}
	_, err := s.leases.Update(ctx, lease, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		return apierrors.NewConflict(coordinationv1.Resource("leases"), lease.Name, errors.New("it has been deleted since it was read"))
	}
	return err
}

// Overwrite stores a record in place of whatever is there. It is for a record that has only one writer.
func (s Store[T]) Overwrite(ctx context.Context, key string, record T) error {
	old, err := s.leases.Get(ctx, s.format.Prefix+key, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return s.Put(ctx, key, record, Revision{})
	}
	if err != nil {
		return err
	}
	return s.Put(ctx, key, record, RevisionOf(old))
}

// Delete removes a record, if there is one.
func (s Store[T]) Delete(ctx context.Context, key string) error {
	return ignoreNotFound(s.leases.Delete(ctx, s.format.Prefix+key, metav1.DeleteOptions{}))
}

// DeleteIfUnchanged removes the record that was read, if there was one. It fails if that has changed since.
func (s Store[T]) DeleteIfUnchanged(ctx context.Context, key string, read Revision) error {
	if !read.stored {
		return nil
	}
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &read.resourceVersion}}
	return ignoreNotFound(s.leases.Delete(ctx, s.format.Prefix+key, options))
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
