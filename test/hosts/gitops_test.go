//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	gitops    = "gitops.md"
	exportDir = "kubelet-ca-export"
	strict    = "kubelet-ca doctor --strict"
	disable   = "kubelet-ca disable --yes"
	uninstall = "helm uninstall kubelet-ca --namespace kube-system"
)

func newTwoRacks(v *vpc.VPC) *cluster {
	c := newClusterOn(v, v.Rack("rack0", vpc.ControlPlane))
	worker := c.add(c.Rack("rack1", vpc.Worker))
	c.first.PatientWithNodes = true
	c.init()
	worker.Join()
	follow(c.first, guide, "cli")
	return c
}

// TestOwnMetricsServer has a metrics-server that is not the chart's: first from its manifest, and then from its own chart.
func TestOwnMetricsServer(t *testing.T) {
	vpc.RunFirst(t, vpc.Usual, func(v *vpc.VPC) {
		c := newTwoRacks(v)
		c.underOwnManifest()

		c.Step("remove both")
		c.first.Sh("kubectl delete --filename components.yaml && rm --recursive " + exportDir)
		follow(c.first, guide, "uninstall-chart")
		follow(c.first, guide, "uninstall-host")
		follow(c.first, guide, "cli")
		c.underOwnChart()
	})
}

// underOwnManifest has metrics-server's owner apply its manifest again and again, on a cluster that the latest release set up.
func (c *cluster) underOwnManifest() {
	c.writeMetricsManifest(quickResolution)
	c.first.Sh(applyMetrics)
	c.mendWhatTheReleaseLeft()

	c.asOwner(applyMetrics)
	c.wantHop(metricsDeployment, false)
	c.Must(c.first.Try(strict).Fails(insecureFlag))
	c.first.Until("curl --silent http://127.0.0.1:8448/metrics", `kubelet_ca_verifier_verifies{verifier="metrics-server"} 0`)
	// The first makes the server-side apply the manager of the flags, with which the second could conflict.
	c.first.Sh(applyMetrics + " --server-side --field-manager gitops")
	c.first.Sh(enable)
	c.awaitKubeletsVerified()
	c.asOwner(applyMetrics + " --server-side --field-manager gitops")
	c.wantHop(metricsDeployment, false)

	c.Step("the exported patch verifies both hops")
	c.export("README.md", "kubelet-ca-values.yaml", "metrics-server")
	follow(c.first, gitops, "chart")
	c.asOwner(c.Manual(gitops, "kustomize"))
	c.awaitWhole()
	c.rotateToTheEnd()
	c.Must(c.first.Try(disable + " --dry-run").Fails("whose own manifest verifies kubelets"))

	c.Step("the way back")
	c.asOwner(applyMetrics)
	c.wantHop(metricsAPIService, false)
	c.first.Sh(disable)
	c.awaitVerdict("self-signed")
	awaitWithout(c.first, "cat /etc/kubernetes/manifests/*; "+kubectl+"get configmap kubeadm-config --output 'jsonpath={.data}'", "kubelet-ca")
	c.asOwner(applyMetrics)
}

// mendWhatTheReleaseLeft has today's enable take over from the release's, which left the metrics API about to break, and then broken.
func (c *cluster) mendWhatTheReleaseLeft() {
	c.Step("the release turns verification on")
	shareRelease(c.VPC)
	for _, node := range c.nodes {
		node.Sh(strings.ReplaceAll(c.Manual(guide, "import"), "dist/", "released/dist/"))
	}
	c.first.Until(awaitRollout)
	c.first.Sh(releasedCLI + ` values >values.yaml
		helm install kubelet-ca released/dist/kubelet-ca-chart_*.tgz --namespace kube-system --values values.yaml
		` + releasedCLI + " enable --yes")
	c.wantHop(metricsAPIService, true)
	follow(c.first, "operations.md", "upgrade")

	c.Step("enable mends what is about to break")
	c.Must(c.first.Try(enable).Succeeds("applying its manifest again would break the metrics API", "Done: Move store mode"))
	for _, node := range c.nodes {
		node.Sh("! grep rotate-server /etc/default/kubelet && grep serverTLSBootstrap " + kubeletConfig + " && systemctl restart kubelet")
	}
	c.awaitKubeletsVerified()

	c.Step("enable mends what is broken")
	c.first.Sh(releasedCLI + " enable --yes")
	c.Must(c.first.Try(applyMetrics).Fails("insecureSkipTLSVerify"))
	c.first.Until(awaitRollout)
	c.first.Until("! kubectl top node")
	c.Must(c.first.Try("kubelet-ca doctor").Fails("`kubelet-ca enable`"))
	c.Must(c.first.Try(enable).Succeeds("the metrics API cannot work"))
	c.awaitKubeletsVerified()
	// From here on it is as if today's values had been installed.
	c.first.Sh("kubelet-ca values >values.yaml && ! grep addons values.yaml && helm upgrade kubelet-ca dist/kubelet-ca-chart_*.tgz --namespace kube-system --wait --values values.yaml")
}

// underOwnChart turns verification on through the exported files alone, under metrics-server's own chart, and goes all the way back.
func (c *cluster) underOwnChart() {
	c.installMetricsChart()
	c.first.Until(awaitRollout)
	c.installFromValues()
	const upgrade = "helm upgrade metrics-server " + metricsChart + " --namespace kube-system --reuse-values"

	c.Step("enable leaves Helm's Deployment, and the export changes nothing")
	c.Must(c.first.Try("kubelet-ca enable --dry-run").Fails("belongs to Helm", "enable --export"))
	scrapes := c.startPrometheus()
	scrapes.awaitScrapes("x509")
	c.export("README.md", "kubeadm-config-patch.yaml", "kubeadm.yaml", "kubelet-ca-values.yaml", "kubelet-config-patch.yaml", "metrics-server-values.yaml")

	c.Step("the exported files verify every hop")
	follow(c.first, gitops, "chart")
	c.applyToKubeadm()
	c.asOwner("CHART=" + metricsChart + "\n" + c.Manual(gitops, "helm"))
	c.awaitWhole()
	scrapes.awaitScrapes("")
	c.asOwner(upgrade)
	c.Must(c.first.Try(uninstall).Fails("that kubelet-ca renews: rack0, rack1", "kubelet-ca disable", "--no-hooks"))

	c.rotateToTheEnd()
	scrapes.copyBundle()
	scrapes.awaitScrapes("")
	c.asOwner(upgrade)

	c.Step("the way back")
	c.asOwner("helm rollback metrics-server 1 --namespace kube-system")
	c.wantHop(metricsAPIService, false)
	c.Must(c.first.Try(disable).Fails("kubelet-ca did not set"))
	c.editKubeadmConfig("apiServer: {extraArgs: null, extraVolumes: null}")
	restartAPIServer(c.first, "migrate.md", "uninstall-api-server")
	follow(c.first, "migrate.md", "uninstall-setting")
	for _, node := range c.nodes {
		node.Sh("kubeadm upgrade node phase kubelet-config && systemctl restart kubelet")
	}
	c.awaitVerdict("self-signed")
	c.first.Sh(uninstall)
	c.asOwner(upgrade)
}

// export follows the manual, which must write just these names and change nothing.
func (c *cluster) export(names ...string) {
	c.T.Helper()
	before := c.files()
	follow(c.first, gitops, "export")
	c.wantFiles(before)
	expect.Equal(c.T, strings.Fields(c.first.Sh("LC_ALL=C ls "+exportDir)), names)
	c.T.Log(c.first.Sh("cat " + exportDir + "/README.md"))
}

// applyToKubeadm runs the commands for kubeadm in the exported README, in their order.
func (c *cluster) applyToKubeadm() {
	for _, block := range strings.Split(c.first.Sh("cat "+exportDir+"/README.md"), "```") {
		commands, isShell := strings.CutPrefix(block, "sh\n")
		switch {
		case !isShell:
		case strings.Contains(commands, "patch configmap"):
			c.first.Sh("cd " + exportDir + "\n" + commands)
		case strings.Contains(commands, "phase kubelet-config"):
			for _, node := range c.nodes {
				node.Sh(commands)
			}
			c.awaitVerdict("ok")
		case strings.Contains(commands, "phase control-plane"):
			c.first.Sh(strings.TrimSpace(commands) + " --patches /etc/kubeadm-patches")
		}
	}
}

// awaitWhole waits until every hop verifies, and enable has nothing left to do or to export.
func (c *cluster) awaitWhole() {
	c.T.Helper()
	c.awaitVerified()
	c.first.Until(strict)
	c.first.Until("kubelet-ca enable --dry-run", "There is nothing to do")
	expect.Equal(c.T, c.first.Sh("rm -rf /tmp/again && kubelet-ca enable --export /tmp/again >&2 && ls /tmp/again"), "README.md\n")
}

// rotateToTheEnd rotates with no shell on a host, after which no verifier may have the old CA.
func (c *cluster) rotateToTheEnd() {
	c.Step("a rotation ends with the old CA trusted by nobody")
	result := c.fromLaptop("kubelet-ca ca rotate --renew-nodes --restart-verifiers --poll 1s")
	c.T.Log(result.Output())
	c.Must(result.Succeeds("Pods will renew and restart", "neither metrics-server nor kube-apiserver trusts a retired CA"))
	if strings.Contains(result.Output(), "expected by") || strings.Contains(result.Output(), "take until") {
		c.T.Error("it forecasts the ordinary renewals, for which it does not wait")
	}
	c.first.Sh(`current=$(kubelet-ca ca bundle) && ! grep --fixed-strings --line-regexp --file <(sed -n 3p ` + clusterCA + `) <<<"$current" &&
		[ "$(` + kubectl + "get " + metricsAPIService + ` --output 'jsonpath={.spec.caBundle}' | base64 --decode)" = "$current" ] &&
		[ "$(cat ` + bundleFile + `)" = "$current" ] && pgrep --list-full --exact kube-apiserver | grep authority=` + bundleFile)
	c.awaitVerified()
	c.first.Until(strict, " 0 warned")
	c.first.Until("kubelet-ca restart-verifiers --dry-run", "There is nothing to do")
}
