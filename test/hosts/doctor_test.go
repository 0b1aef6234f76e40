//go:build e2e

package hosts

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/test/lab"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// A fault is one way to break a hop, or to lose its verification.
type fault struct {
	name string
	// plant runs on the first host, and then onWorker on the worker. Both are empty if the step before left this fault behind.
	plant, onWorker string
	// effect is what then works, and cause is what doctor must name.
	effect works
	cause  string
	// byHand does what the advice says, where that is no command. The advice must have the words says.
	byHand, says string
	cureOnWorker bool
}

func (f fault) isLeftOver() bool { return f.plant == "" && f.onWorker == "" }

// works says which of `kubectl top node` and `kubectl logs` work, for every node.
type works struct{ top, logs bool }

// TestDoctorAgrees breaks each hop in turn. doctor must agree with kubectl, name the cause, and give advice that cures it.
func TestDoctorAgrees(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		c := newClusterOn(v, v.Rack("rack0", vpc.ControlPlane))
		worker := c.add(c.Rack("rack1", vpc.Worker))
		c.installForFaults(worker)
		faults := faultsOn(worker)
		for i, f := range faults {
			c.Step("%s", f.name)
			c.first.Sh(f.plant)
			worker.Sh(f.onWorker)
			advice := c.wantDiagnosis(f)
			cure := f.byHand
			if cure == "" {
				cure = "{ " + c.commandIn(advice) + "; } <<<y"
			}
			if f.cureOnWorker {
				worker.Sh(cure)
			} else {
				c.first.Sh(cure)
			}
			if i+1 == len(faults) || !faults[i+1].isLeftOver() {
				c.awaitWorks(works{top: true, logs: true})
				c.first.Until("kubelet-ca doctor --strict", "now? Yes.")
			}
		}
	})
}

func faultsOn(worker *vpc.Machine) []fault {
	both, onlyTop, onlyLogs, neither := works{top: true, logs: true}, works{top: true}, works{logs: true}, works{}
	const (
		patchAPIService = "kubectl patch apiservice v1beta1.metrics.k8s.io --type merge --patch "
		otherCA         = "/etc/kubernetes/pki/front-proxy-ca.crt"
		restartKubelet  = "systemctl restart kubelet; until (: </dev/tcp/127.0.0.1/10250) 2>&-; do sleep 0.2; done"
		firewall        = " INPUT --protocol tcp --dport 10250 --jump REJECT --reject-with tcp-reset"
	)
	return []fault{
		{name: "kube-apiserver has no CA flag", effect: both, cause: "kube-apiserver-unverified"},
		{
			name: "kube-apiserver may not call kubelets", effect: onlyTop, cause: "kube-apiserver-forbidden",
			plant: "kubectl delete clusterrolebinding --ignore-not-found kubeadm:cluster-admins kubeadm:apiserver-kubelet-client",
		},

		{
			name: "the APIService skips verification", effect: both, cause: "apiservice-unverified",
			plant: patchAPIService + `'{"spec": {"caBundle": null, "insecureSkipTLSVerify": true}}'`,
		},
		{
			name: "something else keeps a wrong caBundle in the APIService", effect: onlyLogs, cause: "apiservice-ca-bundle",
			plant: "kubectl create --filename - <<<'" + freezeAPIServices + "'\n" +
				"until ! kubectl annotate apiservice v1beta1.metrics.k8s.io a=b --dry-run=server --as system:serviceaccount:a:b --as-group system:masters; do sleep 0.2; done\n" +
				patchAPIService + `'{"spec": {"caBundle": "'$(base64 --wrap 0 ` + otherCA + `)'"}}'`,
			byHand: "kubectl delete validatingadmissionpolicy,validatingadmissionpolicybinding freeze",
			says:   "stop whatever else writes the caBundle",
		},
		{name: "the APIService is gone", effect: onlyLogs, cause: "apiservice-missing", plant: "kubectl delete apiservice v1beta1.metrics.k8s.io"},
		{
			name: "the Service has no Pod", effect: onlyLogs, cause: "metrics-server-no-pod",
			plant: kubectl + "scale deployment metrics-server --replicas 0\n" + kubectl + "wait pods " + metricsPods + " --for delete",
		},
		{
			name: "the APIService verifies a metrics-server that signs its own certificate", effect: onlyLogs, cause: "apiservice-verifies-self-signed",
			plant: editMetricsServer(moreArgs("--tls-cert-file=", "--tls-private-key-file=", "--cert-dir=/dev/shm")),
		},
		{name: "that repair leaves the hop unverified", effect: both, cause: "apiservice-unverified"},
		{name: "metrics-server has its certificate again, and the hop is still unverified", effect: both, cause: "apiservice-unverified"},

		{
			name: "--kubelet-insecure-tls is back", effect: both, cause: "metrics-server-unverified",
			plant: editMetricsServer(moreArgs("--kubelet-certificate-authority=", "--kubelet-insecure-tls")),
		},
		{
			name: "metrics-server trusts another CA", effect: onlyLogs, cause: "metrics-server-ca",
			plant: kubectl + "create configmap other-ca --from-file ca.crt=" + otherCA + "\n" +
				editMetricsServer(`{"op": "replace", "path": "/spec/template/spec/volumes/1/configMap/name", "value": "other-ca"}`),
		},
		{
			name: "metrics-server prefers an address that no Node has", effect: onlyLogs, cause: "metrics-server-address",
			plant: editMetricsServer(`{"op": "replace", "path": "/spec/template/spec/containers/0/args/4", "value": "--kubelet-preferred-address-types=ExternalDNS"}`),
		},
		{
			name: "metrics-server may not call kubelets", effect: onlyLogs, cause: "metrics-server-forbidden",
			plant: `kubectl patch clusterrole kubelet-ca-metrics-server --type json --patch '[{"op": "remove", "path": "/rules/0"}]'`,
		},

		{name: "a kubelet is down", effect: neither, cause: "kubelet-down", onWorker: "systemctl stop kubelet", cureOnWorker: true},
		{
			name: "a kubelet is firewalled", effect: neither, cause: "kubelet-down", onWorker: "iptables --wait --insert" + firewall,
			byHand: "iptables --wait --delete" + firewall, says: "open the kubelet's port", cureOnWorker: true,
		},
		{
			name: "a kubelet is self-signed again", effect: neither, cause: "kubelet-certificate",
			onWorker: "sed -i /serverTLSBootstrap/d /var/lib/kubelet/config.yaml; " + restartKubelet,
		},
		{
			name: "the server refuses a node that has lost its certificate", effect: neither, cause: "node-refused",
			plant: "kubelet-ca nodes deny " + worker.Name, onWorker: "rm /var/lib/kubelet/pki/kubelet-server-*; " + restartKubelet,
		},

		// Two faults share one restart, and the first hides the second.
		{
			name: "kube-apiserver prefers an address that no Node has", effect: onlyTop, cause: "kube-apiserver-address",
			plant:  editAPIServer(`s|address-types=[A-Za-z,]*|address-types=ExternalDNS|; s|\(--kubelet-certificate-authority=\)[^"]*|\1` + otherCA + `|`),
			byHand: editAPIServer(`s|address-types=ExternalDNS|address-types=InternalIP,ExternalIP,Hostname|`),
			says:   "give kube-apiserver --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
		},
		{name: "kube-apiserver trusts another CA", effect: onlyTop, cause: "kube-apiserver-ca"},
	}
}

// freezeAPIServices stands for a tool that writes its own caBundle back faster than the leader does.
const freezeAPIServices = `apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: freeze}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [apiregistration.k8s.io], apiVersions: [v1], resources: [apiservices], operations: [UPDATE]}]}
  validations: [{expression: "!request.userInfo.username.startsWith(\"system:serviceaccount:\")"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: freeze}
spec: {policyName: freeze, validationActions: [Deny]}
`

const metricsPods = "--selector app.kubernetes.io/name=metrics-server"

// installForFaults verifies every hop but kube-apiserver's to the kubelets, on a cluster where a fault shows soon.
func (c *cluster) installForFaults(worker *vpc.Machine) {
	c.Step("a cluster with the chart's own metrics-server")
	c.first.PatientWithNodes = true
	c.init(`apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authorization: {mode: Webhook, webhook: {cacheAuthorizedTTL: 1s, cacheUnauthorizedTTL: 1s}}`)
	worker.Join()
	follow(c.first, guide, "cli")
	// kubeadm gives admin.conf and kube-apiserver their rights through one binding, which a fault deletes.
	c.first.Sh("cp /etc/kubernetes/super-admin.conf ~/.kube/config")
	c.first.Put("/share/quick.yaml", `metricsServer:
  extraArgs: [--metric-resolution=10s, --kubelet-request-timeout=5s]
  nodeSelector: {kubernetes.io/hostname: `+c.first.Name+`}
  tolerations: [{operator: Exists}]`)
	c.first.Sh(strings.TrimSpace(c.Manual(guide, "values")) + " --values quick.yaml")
	// In a rolling update, the old Pod would go on serving beside a broken one.
	c.first.Sh(kubectl + `patch deployment metrics-server --patch '{"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}, "template": {"spec": {
		"terminationGracePeriodSeconds": 1, "containers": [{"name": "metrics-server", "readinessProbe": {"periodSeconds": 1}}]}}}}'`)
	// Between the old Pod and the new one, enable would find no metrics-server.
	c.first.Until(kubectl+"get pods "+metricsPods+" --output 'jsonpath=grace={.items[*].spec.terminationGracePeriodSeconds};'", "grace=1;")
	c.first.Sh(enable + " --api-server=false --controller-manager=false")
}

// editAPIServer is a script that edits the static Pod with sed, and waits until the API shows the new one as Ready.
func editAPIServer(edit string) string {
	const ready = kubectl + `get pods --selector component=kube-apiserver --output 'jsonpath={.items[?(@.status.containerStatuses[0].ready)].metadata.uid}'`
	return `pod=$(` + ready + `) pid=$(pidof kube-apiserver)
		sed '` + edit + `' /etc/kubernetes/manifests/kube-apiserver.yaml >/etc/kubernetes/edited
		mv /etc/kubernetes/edited /etc/kubernetes/manifests/kube-apiserver.yaml
		until new=$(pidof kube-apiserver) && [ "$new" != "$pid" ] && ` + kubectl + `get --raw /readyz; do sleep 0.5; done
		# Left alone, the kubelet takes a minute to replace the mirror Pod.
		systemctl restart kubelet
		until new=$(` + ready + `) && [ -n "$new" -a "$new" != "$pod" ]; do sleep 0.5; done`
}

// editMetricsServer is a script that applies a JSON patch, and waits until only a new Pod runs.
func editMetricsServer(operations string) string {
	return "old=$(" + kubectl + "get pods " + metricsPods + " --output name)\n" +
		kubectl + "patch deployment metrics-server --type json --patch '[" + operations + "]'\n" +
		"until new=$(" + kubectl + "get pods " + metricsPods + ` --field-selector status.phase=Running --output name) && [ -n "$new" -a "$new" != "$old" ]; do sleep 0.5; done`
}

// moreArgs returns the operations that add arguments. The last value of a flag is the one that counts.
func moreArgs(args ...string) string {
	var operations []string
	for _, arg := range args {
		operations = append(operations, `{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "`+arg+`"}`)
	}
	return strings.Join(operations, ", ")
}

// whatWorks asks kubectl.
func (c *cluster) whatWorks() works {
	top := c.first.Try(kubectl + "top node --no-headers")
	logs := c.first.Try("for pod in $(" + kubectl + "get pods --selector app=shell --output name); do " + kubectl + "logs $pod; done")
	return works{top: strings.Count(top.Stdout, "Mi") == len(c.nodes), logs: strings.Count(logs.Stdout, "logged") == len(c.nodes)}
}

func (c *cluster) awaitWorks(want works) {
	c.T.Helper()
	c.Await(fmt.Sprintf("kubectl to show %+v", want), func() error {
		if got := c.whatWorks(); got != want {
			return fmt.Errorf("it shows %+v", got)
		}
		return nil
	})
}

// wantDiagnosis gives doctor one chance, in a spell during which kubectl shows the fault's effect. It returns the advice.
func (c *cluster) wantDiagnosis(f fault) string {
	c.T.Helper()
	var plain, asJSON lab.Result
	c.Await("the effect to last", func() error {
		c.awaitWorks(f.effect)
		plain = c.first.Try("kubelet-ca doctor")
		asJSON = c.first.Try("kubelet-ca doctor --strict --output json")
		return expect.True(c.whatWorks() == f.effect, "the same effect afterwards")
	})
	var report struct {
		FirstCause struct{ Fault, Fix string }
		Checks     []struct{ Name, Result string }
	}
	c.Must(json.Unmarshal([]byte(asJSON.Stdout), &report))
	var seen works
	for _, check := range report.Checks {
		seen.top = seen.top || (check.Name == "metrics-api" && check.Result == "pass")
		seen.logs = seen.logs || (check.Name == "logs" && check.Result == "pass")
	}
	lines := strings.Split(strings.TrimSpace(plain.Stdout), "\n")
	last, cause := lines[len(lines)-1], report.FirstCause
	c.T.Log(last)
	err := errors.Join(
		expect.True(seen == f.effect, fmt.Sprintf("its checks to show %+v", f.effect)),
		expect.True((plain.Code == 0) == (f.effect.top && f.effect.logs), "a yes if both work, and only then"),
		expect.True(asJSON.Code == 1, "--strict to exit 1"),
		expect.True(cause.Fault == f.cause, "the first cause "+f.cause+", not "+cause.Fault),
		expect.Contains(last, "First cause: ", cause.Fix, f.says),
	)
	if err != nil {
		c.T.Fatalf("%v\n%s", err, plain.Output())
	}
	return cause.Fix
}

// commandIn returns the first command in a piece of advice.
func (c *cluster) commandIn(advice string) string {
	c.T.Helper()
	match := regexp.MustCompile("`([^`]+)`").FindStringSubmatch(advice)
	if match == nil {
		c.T.Fatalf("the advice has no command: %s", advice)
	}
	return match[1]
}
