//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// TestRPM takes both packages through their life with the real rpm, on a host that has systemd.
func TestRPM(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		host := newCluster(v).first
		shareRelease(v)
		const (
			ourFiles = `find /usr /etc/systemd -name kubelet-ca-agent.service.d -prune -o -name '*kubelet-ca*' -print`
			enabled  = "systemctl is-enabled kubelet-ca-agent kubelet-ca-bootstrap"
		)

		v.Step("the latest release's packages enable and start nothing")
		host.Sh("rpm --upgrade released/dist/kubelet-ca{,-agent}_*.rpm")
		v.Must(host.Try(enabled).Fails("disabled\ndisabled"))
		host.Put("/etc/kubelet-ca/agent.yaml", v.Manual("agent.md", "config"))
		host.Sh("systemctl enable kubelet-ca-bootstrap && systemctl enable --now kubelet-ca-agent")
		host.Until(runningAgent, releasedVersion)

		v.Step("an upgrade restarts the agent, and leaves it enabled")
		host.Sh("rpm --upgrade dist/kubelet-ca{,-agent}_*.rpm")
		host.Until(runningAgent, version)
		v.Must(host.Try(enabled).Succeeds("enabled\nenabled"))
		v.Must(host.Try("kubelet-ca --version && rpm --verify kubelet-ca kubelet-ca-agent").Succeeds(version))

		v.Step("a removal stops the agent, and leaves only its config")
		host.Sh("rpm --erase kubelet-ca kubelet-ca-agent")
		host.Sh("! pidof kubelet-ca-agent && test -s /etc/kubelet-ca/agent.yaml")
		if left := host.Sh(ourFiles); left != "" {
			t.Errorf("the host still has:\n%s", left)
		}
		if wants := host.Sh("systemctl show --property Wants kubelet"); strings.Contains(wants, "kubelet-ca") {
			t.Errorf("the kubelet still has %s", wants)
		}

		v.Step("today's packages install on a host that has none")
		host.Sh("rpm --install dist/kubelet-ca{,-agent}_*.rpm")
		v.Must(host.Try(enabled).Fails("disabled\ndisabled"))
		v.Must(host.Try("kubelet-ca-agent --version").Succeeds(version))
	})
}
