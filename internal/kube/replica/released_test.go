package replica

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/test/released"
)

// During an upgrade, replicas and admin commands of different releases read each other's Leases.
func TestReleasedLease(t *testing.T) {
	released.Keep(t, "replica-lease", []string{leaseName("NAME"), label},
		released.JSON[Status](statusAnnotation), released.JSON[Agents](agentsAnnotation))
}
