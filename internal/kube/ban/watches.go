package ban

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// longDead is how far a Lease must lag behind the newest for its kube-apiserver to count as gone. Each renews every ten seconds.
const longDead = 5 * time.Minute

// liveRenewals reads the Leases that kube-apiservers keep. Those show one that has no Pod, but keep their holder through a restart.
func liveRenewals(ctx context.Context, client kubernetes.Interface) (count int, newest time.Time, _ error) {
	leases, err := client.CoordinationV1().Leases(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "apiserver.kubernetes.io/identity=kube-apiserver"})
	if err != nil {
		return 0, newest, fmt.Errorf("listing kube-apiserver's Leases: %w", err)
	}
	var renewals []time.Time
	for i := range leases.Items {
		if at := leases.Items[i].Spec.RenewTime; at != nil {
			renewals = append(renewals, at.Time)
		}
	}
	if len(renewals) == 0 {
		return 0, newest, nil
	}
	newest = slices.MaxFunc(renewals, time.Time.Compare)
	live := slices.DeleteFunc(renewals, func(at time.Time) bool { return newest.Sub(at) > longDead })
	return len(live), newest, nil
}

// runningAPIServers returns every kube-apiserver and the time by their clocks, or fails if it cannot see them all.
func runningAPIServers(ctx context.Context, client kubernetes.Interface) ([]fleet.Program, time.Time, error) {
	count, now, err := liveRenewals(ctx, client)
	if err != nil {
		return nil, now, err
	}
	programs, err := fleet.FindPrograms(ctx, client, nil, fleet.APIServer)
	switch {
	case err != nil:
		return nil, now, err
	case len(programs) == 0:
		return nil, now, errors.New("kube-apiserver shows no Pod")
	case len(programs) < count:
		return nil, now, fmt.Errorf("%d kube-apiservers keep a Lease, but they show only %s", count, text.Count(len(programs), "Pod"))
	}
	for _, p := range programs {
		if p.ContainerID() == "" {
			return nil, now, fmt.Errorf("%s shows no running container", p)
		}
	}
	return programs, now, nil
}

// Reopen notes that the node may have opened a watch since it was last seen to be out.
func (b *Ban) Reopen() {
	b.APIServers = nil
	b.OutAt = time.Time{}
	b.WatchesEnded = false
}

// SeenOut notes which kube-apiservers must restart, now that the node can open no further watch.
func (b *Ban) SeenOut(ctx context.Context, client kubernetes.Interface) error {
	if b.APIServers != nil {
		return nil
	}
	programs, now, err := runningAPIServers(ctx, client)
	if err != nil {
		return err
	}
	b.OutAt = now.Truncate(time.Second)
	for _, p := range programs {
		b.APIServers = append(b.APIServers, p.ContainerID())
	}
	return nil
}

// ErrUnseen means that no restart can show the end of the node's watches.
var ErrUnseen = errors.New("it is not known which kube-apiservers ran when the node was put out")

// CheckWatches sets WatchesEnded, or says why it cannot.
func (b *Ban) CheckWatches(ctx context.Context, client kubernetes.Interface) error {
	if b.APIServers == nil {
		return ErrUnseen
	}
	programs, _, err := runningAPIServers(ctx, client)
	if err != nil {
		return err
	}
	// A Pod's status lags, so a container that it shows only now may have been running then.
	old := slices.IndexFunc(programs, func(p fleet.Program) bool {
		return slices.Contains(b.APIServers, p.ContainerID()) || p.Started().Before(b.OutAt)
	})
	b.WatchesEnded = old < 0
	if old >= 0 {
		return fmt.Errorf("%s has not restarted", programs[old])
	}
	return nil
}
