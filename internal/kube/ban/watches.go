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

// countAPIServers reads the Leases that they keep. Those show one that has no Pod, but do not change when one restarts.
func countAPIServers(ctx context.Context, client kubernetes.Interface) (int, error) {
	leases, err := client.CoordinationV1().Leases(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "apiserver.kubernetes.io/identity=kube-apiserver"})
	if err != nil {
		return 0, fmt.Errorf("listing kube-apiserver's Leases: %w", err)
	}
	var renewals []time.Time
	for i := range leases.Items {
		if at := leases.Items[i].Spec.RenewTime; at != nil {
			renewals = append(renewals, at.Time)
		}
	}
	if len(renewals) == 0 {
		return 0, nil
	}
	newest := slices.MaxFunc(renewals, time.Time.Compare)
	live := slices.DeleteFunc(renewals, func(at time.Time) bool { return newest.Sub(at) > longDead })
	return len(live), nil
}

// runningAPIServers returns the container of every kube-apiserver, or fails if it cannot see them all.
func runningAPIServers(ctx context.Context, client kubernetes.Interface) (containers []string, _ error) {
	programs, err := fleet.FindPrograms(ctx, client, nil, fleet.APIServer)
	if err != nil {
		return nil, err
	}
	count, err := countAPIServers(ctx, client)
	switch {
	case err != nil:
		return nil, err
	case len(programs) == 0:
		return nil, errors.New("kube-apiserver shows no Pod")
	case len(programs) < count:
		return nil, fmt.Errorf("%d kube-apiservers keep a Lease, but they show only %s", count, text.Count(len(programs), "Pod"))
	}
	for _, p := range programs {
		if p.ContainerID() == "" {
			return nil, fmt.Errorf("%s shows no running container", p)
		}
		containers = append(containers, p.Pod.Spec.NodeName+" "+p.ContainerID())
	}
	return containers, nil
}

// Reopen notes that the node may have opened a watch since it was last seen to be out.
func (b *Ban) Reopen() {
	b.APIServers = nil
	b.WatchesEnded = false
}

// SeenOut notes which kube-apiservers must restart, now that the node can open no further watch.
func (b *Ban) SeenOut(ctx context.Context, client kubernetes.Interface) (err error) {
	if b.APIServers == nil {
		b.APIServers, err = runningAPIServers(ctx, client)
	}
	return err
}

// CheckWatches sets WatchesEnded, or says why it cannot.
func (b *Ban) CheckWatches(ctx context.Context, client kubernetes.Interface) error {
	if b.APIServers == nil {
		return errors.New("it is not known which kube-apiservers ran when the node was put out")
	}
	running, err := runningAPIServers(ctx, client)
	if err != nil {
		return err
	}
	old := slices.IndexFunc(b.APIServers, func(container string) bool { return slices.Contains(running, container) })
	b.WatchesEnded = old < 0
	if old >= 0 {
		return fmt.Errorf("kube-apiserver still runs on %s", b.APIServers[old])
	}
	return nil
}
