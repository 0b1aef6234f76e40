//go:build e2e

package hosts

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const scrapeSeconds = 15

// watchMetrics asks for every node's metrics twice a second. What it returns ends that, and sums up the gaps.
func (c *cluster) watchMetrics() func() string {
	c.first.Sh(`touch /tmp/watch; systemd-run --setenv HOME=/root bash -c 'while [ -e /tmp/watch ]; do
		code=$(curl --silent --max-time 2 --cacert ` + clusterCA + ` --cert /tmp/admin.pem --output /tmp/body --write-out "%{http_code}" \
			https://` + c.first.IP + `:6443/apis/metrics.k8s.io/v1beta1/nodes)
		up=$(curl --silent --max-time 2 --cacert ` + clusterCA + ` https://` + c.first.IP + `:6443/readyz | head -c 2)
		echo "$(date +%s.%N) $${up:-no} $code $(grep -c window /tmp/body) $(grep -v "^ *[{}]" /tmp/body | grep -m1 -E "message|^[^ ]")"; sleep 0.5; done >/tmp/samples'
		awk '/client-(certificate|key)-data/ {print $2}' /etc/kubernetes/admin.conf | base64 --decode >/tmp/admin.pem`)
	return func() string {
		var down, silent, partial gaps
		var sinceUp, lastDown float64
		began := false
		for line := range strings.Lines(c.first.Sh("rm /tmp/watch; cat /tmp/samples")) {
			var at float64
			var up string
			var code, nodes int
			if n, _ := fmt.Sscan(line, &at, &up, &code, &nodes); n < 4 || (!began && code != 200) {
				continue
			}
			began = true
			// A restart lasts until kube-apiserver has found metrics-server again.
			restarting := up != "ok" || (code != 200 && lastDown == sinceUp)
			if sinceUp = at; restarting {
				lastDown = at
			}
			down.sample(at, restarting)
			if !restarting && code != 200 {
				c.T.Log("no answer:", strings.TrimSpace(line))
			}
			silent.sample(at, !restarting && code != 200)
			partial.sample(at, !restarting && code == 200 && nodes < len(c.nodes))
		}
		if !began || down.samples == 0 {
			c.T.Error("the watch did not see the metrics API answer, and kube-apiserver restart")
		}
		down.sample(sinceUp, false)
		silent.sample(sinceUp, false)
		partial.sample(sinceUp, false)
		// Replacing metrics-server, in place of rolling it, would leave it silent until its second scrape.
		if silent.samples > 40 {
			c.T.Errorf("%d requests got no answer while kube-apiserver was up", silent.samples)
		}
		// A restarted kubelet is back after two scrapes. One that stays away for eight has been cut off.
		if slices.ContainsFunc(partial.lengths, func(seconds float64) bool { return seconds > 8*scrapeSeconds }) {
			c.T.Errorf("a node was missing from the metrics for %.0f seconds", partial.lengths)
		}
		return fmt.Sprintf("gaps in seconds: %.0f while kube-apiserver restarted; otherwise %.1f with no answer, and %.0f with a node missing",
			down.lengths, silent.lengths, partial.lengths)
	}
}

// gaps are the runs of bad samples.
type gaps struct {
	since   float64
	lengths []float64
	samples int
}

func (g *gaps) sample(at float64, bad bool) {
	switch {
	case bad:
		g.samples, g.since = g.samples+1, cmp.Or(g.since, at)
	case g.since != 0:
		g.lengths, g.since = append(g.lengths, at-g.since), 0
	}
}
