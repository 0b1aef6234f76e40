//go:build e2e

package hosts

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// awaitVerdict waits until `nodes list` has every node, each with this verdict.
func (c *cluster) awaitVerdict(verdict string) {
	c.T.Helper()
	c.Await("every node to be "+verdict, func() error {
		return c.first.Try("kubelet-ca nodes list").Has(fmt.Sprintf(": %d %s.", len(c.nodes), verdict))
	})
}

// awaitServers waits until `ca status` finds no fault, and a server of each of these versions.
func (c *cluster) awaitServers(versions ...string) {
	c.T.Helper()
	c.Await(fmt.Sprint("servers of the versions ", versions), func() error {
		result := c.first.Try("kubelet-ca ca status --output json")
		var status struct{ Replicas []struct{ Version string } }
		err := errors.Join(result.Err(), json.Unmarshal([]byte(result.Stdout), &status))
		var got []string
		for _, replica := range status.Replicas {
			got = append(got, strings.TrimPrefix(replica.Version, "v"))
		}
		if err == nil && !slices.Equal(got, versions) {
			err = fmt.Errorf("they are %v", got)
		}
		return err
	})
}

// awaitDoctor waits until doctor says yes, with these checks passing and no finding in them.
func (c *cluster) awaitDoctor(passing ...string) {
	c.T.Helper()
	texts := []string{"Yes."}
	for _, name := range passing {
		texts = append(texts, fmt.Sprintf("%-8s %s ", "PASS", name))
	}
	c.T.Log("kubelet-ca doctor\n" + c.first.Until("kubelet-ca doctor", texts...))
}

// shellPods give `logs` and `exec` something to reach on every node.
const shellPods = `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: shell}
spec:
  selector: {matchLabels: {app: shell}}
  template:
    metadata: {labels: {app: shell}}
    spec:
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 0
      containers: [{name: shell, image: "` + vpc.ShellImage + `", command: [busybox, sh, -c, "echo logged; exec busybox sleep inf"]}]
`

// logsAndExec is a script that reaches a Pod on a node through one host's kube-apiserver.
func logsAndExec(through, node *vpc.Machine) string {
	kubectl := kubectlAt(through)
	return "pod=$(" + kubectl + "get pods --selector app=shell --field-selector spec.nodeName=" + node.Name + " --output name)\n" +
		kubectl + "logs $pod\n" +
		// A time limit on the request would break the stream.
		strings.Replace(kubectl, "--request-timeout=20s", "", 1) + "exec $pod -- busybox echo executed"
}

// awaitLogsAndExec checks each node through each kube-apiserver, all of which must be verifying kubelets.
func (c *cluster) awaitLogsAndExec() {
	c.T.Helper()
	for _, through := range c.nodes {
		if through.Role == vpc.ControlPlane {
			through.Until("pgrep --list-full --exact kube-apiserver", "--kubelet-certificate-authority=/")
			for _, node := range c.nodes {
				c.first.Until(logsAndExec(through, node), "logged", "executed")
			}
		}
	}
}

// awaitMetrics waits until the metrics API has a scrape of every node that was made since the call.
func (c *cluster) awaitMetrics() {
	c.T.Helper()
	since := strings.TrimSpace(c.first.Sh("date --utc +%FT%TZ"))
	// Timestamps of this form sort as text.
	c.first.Until(kubectl + `get nodes.metrics.k8s.io --output 'jsonpath={range .items[*]}{.timestamp}{"\n"}{end}' |
		awk '$1 >= "` + since + `" {fresh++} END {print fresh, "fresh"; exit fresh != ` + strconv.Itoa(len(c.nodes)) + `}'`)
	c.first.Until("kubectl top node --no-headers | grep --count Mi", strconv.Itoa(len(c.nodes)))
}

// The objects that have the settings of metrics-server's two hops.
const metricsDeployment, metricsAPIService = "deployment/metrics-server", "apiservice/v1beta1.metrics.k8s.io"

func (c *cluster) specOf(object string) string {
	c.T.Helper()
	return c.first.Until(kubectl + "get " + object + " --output 'jsonpath={.spec}'")
}

// wantHop fails the test unless an object's hop is verified, or else is not.
func (c *cluster) wantHop(object string, verified bool) {
	c.T.Helper()
	spec := c.specOf(object)
	hasCA := strings.Contains(spec, "--kubelet-certificate-authority=") || strings.Contains(spec, `"caBundle"`)
	if hasCA != verified || strings.Contains(spec, "insecure") == verified {
		c.T.Fatalf("want verified to be %t for %s:\n%s", verified, object, spec)
	}
}

// awaitTop waits until metrics-server has scraped every node since the call, and neither of its hops skips verification.
func (c *cluster) awaitTop() {
	c.T.Helper()
	c.awaitMetrics()
	c.wantHop(metricsDeployment, true)
	c.wantHop(metricsAPIService, true)
	output := c.first.Until(c.Manual(guide, "check"), "CPU(cores)")
	c.Step("kubectl top node\n%s", output[strings.Index(output, "NAME "):])
}

// awaitVerified checks every hop, and ends with `kubectl top node`.
func (c *cluster) awaitVerified() {
	c.T.Helper()
	c.awaitVerdict("ok")
	c.awaitLogsAndExec()
	c.awaitTop()
}

// awaitKubeletsVerified is awaitVerified for a metrics-server that is not the chart's, which kube-apiserver does not verify.
func (c *cluster) awaitKubeletsVerified() {
	c.T.Helper()
	c.awaitVerdict("ok")
	c.awaitLogsAndExec()
	c.awaitMetrics()
	c.wantHop(metricsDeployment, true)
	c.wantHop(metricsAPIService, false)
}

// awaitWithout repeats a script until it succeeds and its output lacks text. `! script | grep` would also pass when the script fails.
func awaitWithout(m *vpc.Machine, script, text string) {
	m.T.Helper()
	m.Await("`"+script+"` on "+m.Name, func() error {
		result := m.Try(script)
		return cmp.Or(result.Err(), expect.True(!strings.Contains(result.Stdout, text), "no "+text))
	})
}

// issuedThrough returns the door of each certificate that any server has issued to a node.
func (c *cluster) issuedThrough(node *vpc.Machine) (doors []string) {
	for _, m := range c.nodes {
		for line := range strings.Lines(m.Try("cat /var/lib/kubelet-ca/audit.jsonl").Stdout) {
			var record struct{ Event, Door, Node string }
			if json.Unmarshal([]byte(line), &record) == nil && record.Event == "issued" && record.Node == node.Name {
				doors = append(doors, record.Door)
			}
		}
	}
	return doors
}

// servedSerial returns the serial of the certificate that a kubelet serves, as OpenSSL sees it.
func servedSerial(m *vpc.Machine) string {
	m.T.Helper()
	return m.Until("{ openssl s_client -connect " + m.IP + ":10250 </dev/null 2>&- || true; } | openssl x509 -noout -serial")
}

func serialIn(m *vpc.Machine, file string) string {
	return m.Sh("openssl x509 -noout -serial -in " + file)
}

func wantServed(m *vpc.Machine, file string) {
	m.T.Helper()
	if served := servedSerial(m); served != serialIn(m, file) {
		m.T.Fatalf("the kubelet on %s serves %s, which is not in %s", m.Name, strings.TrimSpace(served), file)
	}
}

// noteProcess returns a check that a program has not been restarted since.
func noteProcess(m *vpc.Machine, program string) (wantSame func()) {
	before := m.Until("pidof " + program)
	return func() {
		m.T.Helper()
		if m.Until("pidof "+program) != before {
			m.T.Errorf("%s was restarted on %s", program, m.Name)
		}
	}
}

// wantQuietBoot fails the test if any of the project's units has logged an error, or failed, since the host booted.
func wantQuietBoot(m *vpc.Machine) {
	m.T.Helper()
	journal := m.Sh("journalctl --boot --no-pager --unit kubelet-ca-agent --unit kubelet-ca-bootstrap")
	if !strings.Contains(journal, "level=INFO") || strings.Contains(journal, "ERROR") || strings.Contains(journal, "Failed") {
		m.T.Errorf("the boot of %s was not quiet:\n%s", m.Name, journal)
	}
}
