//go:build e2e

package bench

import (
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

func (t *table) joins() {
	c, fleet := t.cluster()
	c.InstallChart(lab.JoinValues)
	server := c.StartServers(1)[0]
	defer server.Stop()
	nodes := fleet.LaunchJoiners(1000)
	imposeQuotas(c.AWS)
	before := c.AWS.Stats(awssim.EC2).Calls
	took := fleet.Storm(nodes, server.Address)
	calls := c.AWS.Stats(awssim.EC2).Calls - before
	failed := len(slices.DeleteFunc(slices.Clone(nodes), func(node *lab.Applicant) bool { return node.Err == nil }))
	fleet.Check(nodes, c.Audit())
	t.add("1,000 joins at once, RSA-2048 CA", fmt.Sprintf("%s, %d failed, %d EC2 calls", seconds(took), failed, calls), "-",
		times(float64(calls)/100), "none failed, <= 100 calls", failed == 0 && calls <= 100)
}
