//go:build e2e

package e2e

import (
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/test/lab"
)

// TestDeploy checks what is under deploy with the tools that will read it.
func TestDeploy(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		t := h.T
		t.Chdir(h.Repo + "/deploy")
		chart := []string{"helm/kubelet-ca", "--values", "manifests/values.yaml"}
		const joinRole = "join.roles={arn:aws:iam::111122223333:role/nodes}"
		const joining = joinRole + ",join.apiServer=https://api:6443"
		h.Run(append([]string{"helm", "lint", "--strict", "--set", "metricsServer.enabled=true"}, chart...)...)
		for value, want := range map[string]string{
			"clusterName=": "clusterName", "nodeRoles={node}": "nodeRoles", "nodeRole=x": "nodeRole", "config.lifetme=1h": "lifetme",
			"metricsServer.extraArgs={--kubelet-insecure-tls}": "extraArgs", "ca.source=kms": "need each other", "ca.source=made": "source", "ca.kmsKey=alias/x": "kmsKey",
			"nodeRoles=null": "or machines", "machines.range={x}": "range", "machines.clusterAPI.cluster=prod": "namespace", "config.machines.ranges[0].cidrs={192.0.2.0/24}": "nodeNames",
			"config.lifetime=1w": "lifetime", "config.policy.serviceCIDRs=garbage": "serviceCIDRs", "config.policy.sourceAdress=ignore": "sourceAdress", "config.csr.mode=on": "mode", "config.csr.workers=0": "workers",
			"config.csr.workers=1000000": "workers", "config.audit.retention=6m": "retention", "config.lifetime=7200d": "lifetime", "metricsServer.replicas=1000": "replicas",
			"machines.static[0].name=a,config.machines.static[0].name=b": "both set", "machines.static[0].name=a,config.machines.static=": "static",
			"config.policy.serviceCIDRs={10.0.0.0/33}": "serviceCIDRs", "nodeRoles={arn:aws:iam::111122223333:role/*}": "nodeRoles", "image.digest=abc": "digest",
			"ca.source=none,metricsServer.enabled=true": "metricsServer.enabled needs a CA", joining + ",ca.source=none": "join.roles needs a CA", "ca.source=none,config.lifetime=90d": "lifetime needs a CA",
			"image.digest=sha256:" + strings.Repeat("0", 64): "set agentImage",
			joinRole: "join.apiServer", joinRole + ",join.apiServer=api:6443": "apiServer", joining + ",hostPaths.caKey=": "join.caKey", "join.maxage=1m": "maxage",
		} {
			h.Must(h.Try(append([]string{"helm", "template", "--set", value}, chart...)...).Fails(want))
		}

		for value, mounted := range map[string]bool{"ca.source=files": true, "ca.source=generate": false, "hostPaths.caKey=": false, joining + ",ca.source=generate": true} {
			if rendered := h.Run(append([]string{"helm", "template", "--set", value}, chart...)...); strings.Contains(rendered, "ca.key") != mounted {
				t.Errorf("with %s, want the cluster's key mounted: %t\n%s", value, mounted, rendered)
			}
		}

		keyless := h.Run(append([]string{"helm", "template", "--set", "ca.source=none"}, chart...)...)
		h.Must(lab.Result{Stdout: keyless}.Has("kind: Deployment", "replicas: 2", `node-role.kubernetes.io/control-plane: ""`))
		for _, power := range []string{"hostPath:", "hostNetwork", "ca.key", "sign]", "tokenreviews", "runAsUser: 0"} {
			if strings.Contains(keyless, power) {
				t.Errorf("with ca.source: none, the chart still has %s", power)
			}
		}
		if anywhere := h.Run(append([]string{"helm", "template", "--set", "ca.source=none,ca.onWorkers=true"}, chart...)...); strings.Contains(anywhere, `control-plane: ""`) {
			t.Error("the servers still need a control-plane Node")
		}

		const clusterAPI = "nodeRoles=null,machines.clusterAPI.cluster=prod,machines.clusterAPI.namespace=capi"
		for values, want := range map[string]string{
			joining + ",nodeRoles=null,join.caCert=/c.crt,join.caKey=/c.key":       `{name: join-1, hostPath: {path: "/c.key", type: File}}`,
			"machines.static[0].name=kept,config.machines.aws[0].region=eu-west-1": "name: kept",
			clusterAPI: `{"apiGroups":["cluster.x-k8s.io"],"resources":["machines"],"verbs":["list"]}`,
			clusterAPI + ",machines.clusterAPI.kubeconfig=/m.conf":                              `hostPath: {path: "/m.conf", type: File}`,
			clusterAPI + ",machines.clusterAPI.kubeconfig=/m.conf,managementKubeconfigSecret=m": `secretName: "m"`,
		} {
			h.Must(h.Try(append([]string{"helm", "template", "--set", values}, chart...)...).Succeeds(want))
		}

		checkChartOptions(h, chart)

		h.Run("promtool", "test", "rules", "monitoring/alerts_test.yaml")
		alerts, tests := h.Read("monitoring/alerts.yaml"), h.Read("monitoring/alerts_test.yaml")
		names := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(alerts, -1)
		if len(names) == 0 || len(names) != strings.Count(alerts, "runbook: ") {
			t.Errorf("%d alerts do not each have a runbook line", len(names))
		}
		for _, name := range names {
			h.Must(lab.Result{Stdout: tests}.Has("alertname: " + name[1] + "\n"))
		}
		// A panel's query is checked as a recording rule's would be.
		rules := "groups:\n- name: panels\n  rules:\n"
		for i, expr := range regexp.MustCompile(`"expr": (".*"),`).FindAllStringSubmatch(h.Read("monitoring/dashboard.json"), -1) {
			rules += "  - {record: panel" + strconv.Itoa(i) + ", expr: " + strings.ReplaceAll(expr[1], "$__rate_interval", "5m") + "}\n"
		}
		h.Must(h.Try("promtool", "check", "rules", h.Write(h.Dir+"/panels.yaml", rules)).Succeeds("13 rules found"))

		h.Shell(`for script in ` + h.Repo + `/deploy/user-data/*.sh; do bash -n "$script" || exit; done`)
		checkUnits(h)
	})
}

// checkChartOptions renders every option, twice, and has the server read the config that the schema let through.
func checkChartOptions(h *lab.Host, chart []string) {
	digest := "sha256:" + strings.Repeat("0", 64)
	render := append([]string{"helm", "template", "--values", h.Write(h.Dir+"/all.yaml", `nodeRoles: ["arn:aws:iam::111122223333:role/path/KarpenterNodeRole-*"]
config:
  lifetime: 30d
  log: {level: DEBUG}
  limits: {connections: "500", ec2Budget: 4}
  policy: {nodeDomains: Corp.Example., reservedNames: ["*.example", "2001:db8::/32", 192.0.2.1], clusterTags: [a=b], vpcs: null}
  csr: {denyAfter: 0, virtualKubelets: [{serviceAccount: a/b, nodeNames: [c], hostIP: true, lifetime: 365d}]}
image: {digest: "`+digest+`"}
agentImage: registry.example.com/kubelet-ca-agent@`+digest+`
labels: {team: a, app.kubernetes.io/name: mine}
annotations: {on-set: b}
podLabels: {on-pod: c}
podAnnotations: {prometheus.io/scrape: "false"}
serviceAccountAnnotations: {eks.amazonaws.com/role-arn: d}
affinity: {nodeAffinity: {}}
updateStrategy: {type: OnDelete}
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
monitoring: {podMonitor: {enabled: true, labels: {release: e}}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}
metricsServer: {enabled: true, affinity: {podAntiAffinity: {}}, podDisruptionBudget: {minAvailable: 1}}
`)}, chart[0], "--set", "clusterName=prod,image.repository=registry.example.com/kubelet-ca-server")
	rendered := h.Run(render...)
	h.Must(lab.Result{Stdout: rendered}.Has("@"+digest, "team: a", "on-set: b", "on-pod: c", `scrape: "false"`, "role-arn: d", "nodeAffinity", "OnDelete", "mountPath: /more", "emptyDir",
		"kind: PodMonitor", "release: e", "alert: KubeletNotVerified", `grafana_dashboard: "1"`, "podAntiAffinity", `"minAvailable":1`, "agent-image: registry.example.com/kubelet-ca-agent@"+digest))
	if strings.Contains(rendered, "pre-delete") {
		h.T.Error("`helm template` rendered the hook, which kubectl would apply")
	}
	if strings.Contains(rendered, "name: mine") || h.Run(render...) != rendered {
		h.T.Error("the chart let a label hide its Pods, or rendered differently the second time")
	}
	var config string
	for document := range strings.SplitSeq(rendered, "\n---\n") {
		var object struct{ Data map[string]string }
		h.Must(yaml.Unmarshal([]byte(document), &object))
		config += object.Data["server.yaml"]
	}
	h.Must(h.Try("kubelet-ca-server", "validate", "--config", h.Write(h.Dir+"/server.yaml", config)).Succeeds("valid"))
}

// checkUnits has systemd work out the start of a kubelet among the units that each image orders it by.
func checkUnits(h *lab.Host) {
	const system = "/etc/systemd/system/"
	units, err := filepath.Glob("systemd/*.service")
	h.Must(err)
	var installed []string
	for _, unit := range units {
		content := strings.ReplaceAll(h.Read(unit), "/usr/bin/kubelet-ca", h.Bin("kubelet-ca"))
		installed = append(installed, h.Write(system+filepath.Base(unit), content))
		h.Run("chmod", "644", installed[len(installed)-1])
	}
	for name, order := range map[string]string{
		"kubelet":        "",
		"nodeadm-config": "Before=cloud-final.service",
		"cloud-final":    "After=network-online.target",
		"nodeadm-run":    "Wants=kubelet.service cloud-final.service nodeadm-config.service\nAfter=nodeadm-config.service cloud-final.service",
	} {
		h.Run("chmod", "644", h.Write(system+name+".service", "[Unit]\n"+order+"\n[Service]\nExecStart=/bin/true\n"))
	}
	h.Run("systemctl", "--root=/", "enable", "kubelet-ca-bootstrap.service", "kubelet-ca-seed-bundle.service")
	if result := h.Try(append([]string{"systemd-analyze", "verify", "nodeadm-run.service"}, installed...)...); result.Code != 0 || result.Output() != "" {
		h.T.Errorf("systemd-analyze verify: %s", result.Output())
	}

	dump := func(unit string) lab.Result {
		return h.Exec(lab.Command{Args: []string{"systemd-analyze", "verify", "kubelet.service", unit}, Env: []string{"SYSTEMD_LOG_LEVEL=debug"}})
	}
	kubelet := dump("kubelet.service")
	h.Must(kubelet.Has("Wants: kubelet-ca-bootstrap.service", "After: kubelet-ca-bootstrap.service", "After: kubelet-ca-seed-bundle.service"))
	if kubelet.Has("Requires: kubelet-ca") == nil {
		h.T.Error("the kubelet would not start if the bootstrap failed")
	}
	bootstrap := dump("kubelet-ca-bootstrap.service")
	h.Must(bootstrap.Has("After: nodeadm-config.service", "RemainAfterExit: no", "TimeoutStartSec: 2min 30s"))
	if bootstrap.Has("After: cloud-final.service") == nil {
		h.T.Error("user data that starts the kubelet would wait for itself")
	}
}
