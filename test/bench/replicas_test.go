//go:build e2e

package bench

import (
	"fmt"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// replicas makes the smaller storm on one replica and then on three, beside a real API server.
func (t *table) replicas() {
	c, fleet := t.cluster()
	c.InstallChart("")
	within, throttled := true, 0
	storm := func(count int) time.Duration {
		var took []time.Duration
		for range runs() {
			nodes, servers := fleet.Launch(smallSize), c.StartServers(count, smallBudgets()...)
			var addresses []string
			for _, server := range servers {
				if addresses = append(addresses, server.Address); count > 1 {
					t.Await("the replicas to know of each other", func() error {
						log := server.Log() // an earlier line may be about the replicas of the last run
						return expect.True(strings.HasPrefix(log[max(0, strings.LastIndex(log, `"replicas":`)):], fmt.Sprint(`"replicas":`, count)), "that in its log")
					})
				}
			}
			imposeShare(c.AWS, 3)
			sts, ec2 := c.AWS.Stats(awssim.STS), c.AWS.Stats(awssim.EC2)
			spent := fleet.Storm(nodes, addresses...)
			stsAfter, ec2After := c.AWS.Stats(awssim.STS), c.AWS.Stats(awssim.EC2)
			for _, server := range servers {
				server.Stop()
			}
			fleet.Check(nodes, c.Audit())
			// Each budget has a burst beside its rate.
			stsCalls, ec2Calls := stsAfter.Calls-sts.Calls, ec2After.Calls-ec2.Calls
			within = within && float64(stsCalls) <= smallSTS*spent.Seconds()+smallSTS/2+1 && float64(ec2Calls) <= smallEC2*spent.Seconds()+smallEC2*5/2
			took, throttled = append(took, spent), throttled+stsAfter.Throttled-sts.Throttled+ec2After.Throttled-ec2.Throttled
			t.Step("%d replicas: %s, %d STS calls, %d EC2 calls", count, seconds(spent), stsCalls, ec2Calls)
		}
		return median(took)
	}
	one, three := storm(1), storm(3)
	ratio := three.Seconds() / one.Seconds()
	t.add("That storm on three replicas", fmt.Sprintf("%s, %s the budgets, %d throttled", seconds(three), map[bool]string{true: "within", false: "over"}[within], throttled),
		seconds(one)+", on one", times(ratio), "<= 1.1x, within, none throttled", ratio <= 1.1 && within && throttled == 0)
}
