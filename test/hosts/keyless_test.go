//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	keylessGuide  = "approve-only.md"
	inOwn         = "kubelet-ca --namespace kubelet-ca "
	enableInOwn   = inOwn + "enable --yes"
	managerSigns  = "pgrep --list-full --full '^kube-controller-manager'"
	generalSigner = "--cluster-signing-cert-file=/"
)

func TestApproveOnly(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		c := newTwoRacks(v)
		worker := c.nodes[1]
		c.writeMetricsManifest(quickResolution)
		c.first.Sh(applyMetrics)
		c.first.Until("kubectl top node --no-headers | grep --count Mi", "2")

		c.Step("from self-signed to verified, in a namespace that enforces restricted")
		c.Must(c.fromLaptop(c.Manual(keylessGuide, "install") + "\ncat values.yaml").Succeeds("source: none"))
		c.awaitWorkload("deployment")
		c.first.Until("kubectl --namespace kubelet-ca get pods --output 'jsonpath={.items[*].spec.nodeName}'", "rack0 rack0")
		stopWatch := c.watchMetrics()
		result := c.fromLaptop("echo y | " + c.Manual(keylessGuide, "enable"))
		c.T.Log(result.Stderr + result.Stdout)
		c.Must(result.Err())
		c.awaitLogsAndExec()
		c.awaitMetrics()
		c.Step("%s", stopWatch())
		c.wantHop(metricsDeployment, true)
		c.first.Until(managerSigns, generalSigner)
		c.first.Until(inOwn+"doctor", "Yes.", "is set to sign what the servers approve")
		c.wantRecorded(worker, "observed")
		c.Must(c.fromLaptop(inOwn + "ca rotate").Fails("a rotation needs a CA"))
		c.checkAdminWithToken()

		c.Step("to signing")
		scraper := c.scraper()
		c.Must(c.fromLaptop(c.Manual(keylessGuide, "to-signing")).Err())
		c.awaitWorkload("daemonset")
		c.Must(c.fromLaptop(enableInOwn).Succeeds("Stop kube-controller-manager signing"))
		c.wantNoFailedScrape(scraper)
		c.renew(worker, "issued")

		c.Step("and back")
		scraper = c.scraper()
		c.Must(c.fromLaptop(c.Manual(keylessGuide, "to-approving")).Err())
		c.awaitWorkload("deployment")
		c.Await("doctor to miss the signer", func() error { return c.fromLaptop(inOwn + "doctor").Fails("does not sign what they approve") })
		c.Must(c.fromLaptop(enableInOwn).Succeeds("Let kube-controller-manager sign"))
		c.wantNoFailedScrape(scraper)
		c.renew(worker, "observed")
		c.awaitLogsAndExec()
		c.first.Sh("kubectl taint node rack0 node-role.kubernetes.io/control-plane-") // metrics-server needs somewhere to go
		c.expelAndAllow(inOwn, worker)
		c.Must(c.fromLaptop(inOwn+"audit verify").Fails("went with its Pod", "audit accept-loss"))
		c.Must(c.fromLaptop("helm uninstall kubelet-ca --namespace kubelet-ca").Fails("Serving a certificate that kubelet-ca renews"))
		c.wantNoAWSCalls()
	})
}

// awaitWorkload waits until only that kind runs the servers, and they are well.
func (c *cluster) awaitWorkload(kind string) {
	c.T.Helper()
	c.first.Until("kubectl --namespace kubelet-ca rollout status --timeout 20s " + kind + "/kubelet-ca")
	c.first.Until(inOwn + "ca status")
}

// wantRecorded waits until the audit log has the very certificate that a kubelet serves.
func (c *cluster) wantRecorded(node *vpc.Machine, event string) {
	c.T.Helper()
	serial := node.Until("openssl x509 -in /var/lib/kubelet/pki/kubelet-server-current.pem -noout -serial")
	serial = strings.TrimLeft(strings.ToLower(strings.TrimSpace(strings.TrimPrefix(serial, "serial="))), "0")
	c.Await("the record of "+serial, func() error {
		return c.fromLaptop(inOwn + "audit list --event " + event + " --node " + node.Name).Has(serial)
	})
}

// renew restarts a kubelet, which costs it a scrape.
func (c *cluster) renew(node *vpc.Machine, event string) {
	c.T.Helper()
	c.Must(c.fromLaptop(inOwn + "nodes renew --yes " + node.Name).Err())
	c.wantRecorded(node, event)
	c.awaitMetrics()
}

// checkAdminWithToken has someone with no client certificate make a change, through the API server.
func (c *cluster) checkAdminWithToken() {
	c.Must(c.fromLaptop(`kubectl create serviceaccount operator
		kubectl create clusterrolebinding operator --clusterrole kubelet-ca-admin --serviceaccount default:operator
		kubectl --namespace kubelet-ca create rolebinding operator --role kubelet-ca-tunnel --serviceaccount default:operator
		token=$(kubectl create token operator)
		cp config operator && export KUBECONFIG=$PWD/operator
		kubectl config set-credentials operator --token "$token"
		kubectl config set-context --current --user operator
		` + inOwn + `nodes deny nobody
		` + inOwn + `audit list --event change`).Succeeds("by system:serviceaccount:default:operator"))
}

// scraper returns the name of metrics-server's Pod, and the time from which its log counts.
func (c *cluster) scraper() string {
	pod := c.first.Until(kubectl + "get pods --selector k8s-app=metrics-server --field-selector status.phase=Running --output name | grep --max-count 1 .")
	return strings.TrimSpace(pod) + " --since-time " + strings.TrimSpace(c.first.Sh("date --utc +%FT%TZ"))
}

// wantNoFailedScrape reads the log of the same metrics-server. It passes over time-outs, which the other tests' load causes.
func (c *cluster) wantNoFailedScrape(scraper string) {
	c.T.Helper()
	c.awaitMetrics()
	for line := range strings.Lines(c.first.Until(kubectl + "logs " + scraper)) {
		if strings.Contains(line, "Failed to scrape") && !strings.Contains(strings.ToLower(line), "timeout") {
			c.T.Error(line)
		}
	}
}
