//go:build e2e

package hosts

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/lab"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

const (
	enable        = "kubelet-ca enable --yes"
	kubeletConfig = "/var/lib/kubelet/config.yaml"
	findOwnFlag   = "grep 'max-requests-inflight=401 # by hand' /etc/kubernetes/manifests/kube-apiserver.yaml"
)

// fromLaptop runs a script as a user whom the first host's firewall lets reach only the API server, the registry and AWS. No Pod runs as that user.
func (c *cluster) fromLaptop(script string) lab.Result {
	c.first.Sh(`[ -d /tmp/laptop ] || {
		install -d -o games /tmp/laptop && install -o games /etc/kubernetes/admin.conf /tmp/laptop/config && ln -s /share/dist /tmp/laptop/dist
		iptables --append OUTPUT --match owner --uid-owner games --protocol tcp --match multiport ! --dports 5000,6443,8080,8081 --jump DROP; }`)
	return c.first.Try("cd /tmp/laptop && exec setpriv --reuid games env HOME=/tmp/laptop KUBECONFIG=/tmp/laptop/config bash -euo pipefail <<'SCRIPT'\n" + script + "\nSCRIPT")
}

// turnOn follows the guide's three commands. proposed is what the values must have.
func (c *cluster) turnOn(proposed ...string) {
	c.Step("values, helm install and enable")
	c.installFromValues(proposed...)
	result := c.fromLaptop("echo y | " + c.Manual(guide, "enable"))
	c.T.Log(result.Stderr + result.Stdout)
	c.Must(result.Err())
	c.awaitVerified()
}

func (c *cluster) installFromValues(proposed ...string) {
	result := c.fromLaptop(c.Manual(guide, "values") + "\ncat values.yaml")
	c.T.Log(result.Stdout)
	c.Must(result.Succeeds(proposed...))
}

// files returns what each host has of the files that enable may change, and the cluster of its objects.
func (c *cluster) files() string {
	all := c.first.Until(kubectl + `get configmap/kubelet-config configmap/kubeadm-config deployment/metrics-server apiservice/v1beta1.metrics.k8s.io \
		--output 'jsonpath={range .items[*]}{.data}{.spec}{"\n"}{end}'`)
	for _, node := range c.nodes {
		all += node.Sh(`find /etc/default /etc/systemd/system /etc/kubernetes/manifests /var/lib/kubelet/{config.yaml,pki} /var/lib/kubelet-ca-undo \
			-printf '%p %m ' \( -type f -exec md5sum {} ';' -o -printf '\n' \) 2>&- | sort || true`)
	}
	return all
}

func (c *cluster) wantFiles(before string) {
	c.T.Helper()
	if now := c.files(); now != before {
		c.T.Fatalf("the files differ:\n%s", c.Try("diff", c.Write(c.Dir+"/before", before), c.Write(c.Dir+"/now", now)).Stdout)
	}
}

// TestEnable has no AWS. TestInstall runs enable on AWS.
func TestEnable(t *testing.T) {
	vpc.RunFirst(t, vpc.Usual, func(v *vpc.VPC) {
		c := newClusterOn(v, v.Rack("rack0", vpc.ControlPlane))
		c.turnOnAndOff(c.add(c.Rack("rack1", vpc.Worker)), c.add(c.Rack("rack2", vpc.Worker)))
		c.wantNoAWSCalls()
	})
}

// turnOnAndOff runs enable and disable under a metrics-server that is running, with faults on the way.
func (c *cluster) turnOnAndOff(worker, refused *vpc.Machine) {
	c.first.PatientWithNodes = true
	c.init()
	c.first.Sh(`sed -i 's|^\( *- \)kube-apiserver$|&\n\1--max-requests-inflight=401 # by hand|' /etc/kubernetes/manifests/kube-apiserver.yaml`)
	c.first.Until("pgrep --full '^kube-apiserver --max-requests' && " + kubectl + "get --raw /readyz")
	worker.Join()
	refused.Join()
	follow(c.first, guide, "cli")
	c.writeMetricsManifest("15s")
	c.first.Sh(applyMetrics)
	c.first.Until("kubectl top node --no-headers | grep --count Mi", "3")
	const workloads = kubectl + `get pods --selector app=shell --output 'jsonpath={.items[*].status.containerStatuses[*].containerID}'`
	original, containers := c.files(), c.first.Until(workloads)
	c.installFromValues(`cidrs: ["192.0.2.0/24"]`, `clusterName: "kubernetes"`)

	c.Step("nothing changes without consent")
	c.Must(c.fromLaptop("kubelet-ca enable --dry-run").Succeeds("Give certificates to 3 kubelets", kubeletConfig,
		"apiServer.extraArgs: --kubelet-certificate-authority="+clusterCA, "controllerManager.extraArgs: --cluster-signing-kubelet-client-cert-file="+clusterCA))
	c.Must(c.fromLaptop("kubelet-ca enable --dry-run --api-server=false --controller-manager=false").Succeeds("Still open: kube-apiserver", "Still open: kube-controller-manager"))
	c.Must(c.fromLaptop("kubelet-ca enable </dev/null").Fails("Go ahead?", "nothing was changed"))
	c.wantFiles(original)

	c.Step("a kubelet that cannot start with the setting is put back")
	const fault = "/run/systemd/system/kubelet.service.d/fault.conf"
	worker.Put(fault, "[Service]\nExecStartPre=/bin/sh -c '! grep serverTLSBootstrap "+kubeletConfig+"'\n")
	c.killAt(enable, stepLine+"Set serverTLSBootstrap")
	c.Must(c.fromLaptop(enable).Fails(worker.Name+" was put back as it was, and the rollout stopped", "did not start"))
	worker.Sh("rm " + fault + " && systemctl daemon-reload && systemctl is-active kubelet && ! grep serverTLSBootstrap " + kubeletConfig)
	c.awaitVerdict("self-signed")
	c.first.Until("kubectl top node --no-headers | grep --count Mi", "3")

	c.Step("a node that would be refused is left alone, and so are the verifiers")
	stopWatch := c.watchMetrics()
	c.Must(c.fromLaptop("kubelet-ca nodes deny " + refused.Name).Succeeds("Cluster: kubernetes"))
	// A denied node does not keep the other signer on, and a later step is to turn that off.
	const keepingSigner = " --controller-manager=false"
	c.killAfter(enable+keepingSigner, worker.Name+": changed")
	c.Must(c.fromLaptop(enable+keepingSigner).Fails(refused.Name+", which would be refused with NODE_DENIED", "metrics-server stays as it is", "kube-apiserver stays as it is"))
	refused.Sh("! grep serverTLSBootstrap " + kubeletConfig)
	c.Must(c.fromLaptop("kubelet-ca nodes describe "+refused.Name+" && kubelet-ca audit verify").Succeeds("self-signed", "denied as "+refused.Name, "Intact"))
	c.Must(c.fromLaptop("kubelet-ca nodes allow --for 0 " + refused.Name).Err())

	c.Step("a kube-apiserver that cannot start with its flag is put back")
	c.killAfter(enable, stepLine+"Give certificates")
	c.killAfter(enable, stepLine+"Roll the Deployment")
	c.Must(c.fromLaptop("kubelet-ca enable --dry-run --api-server-ca /absent.crt").Fails("mounts no folder of its host that has /absent.crt"))
	c.Must(c.fromLaptop(enable+" --controller-manager=false --api-server-ca "+vanishing).Fails("was not changed", vanishing))
	// The first looks for a line in kube-apiserver's log that the second also leaves there.
	c.failOnVanishingFile(true)
	c.failOnVanishingFile(false)

	c.Step("killed at each step on the control plane, it finishes when run again")
	for _, step := range []string{"Give kube-apiserver", "Stop kube-controller-manager"} {
		c.killAfter(enable, stepLine+step)
		c.killAt(enable, stepLine+step+".* in the ConfigMap")
	}
	c.Must(c.fromLaptop(enable).Err())
	c.awaitKubeletsVerified()
	c.Step("%s", stopWatch())
	c.first.Sh(findOwnFlag)
	c.Await("a report whose one warning is the hop to metrics-server", func() error {
		return c.fromLaptop("kubelet-ca doctor").Succeeds("WARN     apiservice", " 1 warned, 0 failed, 0 could not run")
	})
	// Until a kubelet has reported a static Pod as Ready, enable looks at its host again.
	c.first.Until(kubectl + "wait pods --selector tier=control-plane --for condition=Ready --timeout 10s")
	c.Must(c.fromLaptop(enable).Succeeds("There is nothing to do"))
	c.Must(c.fromLaptop("helm get manifest kubelet-ca --namespace kube-system | kubectl diff --server-side --force-conflicts --filename -").Err())

	c.Step("disable gives the files back, though an upgrade has rewritten kubeadm's")
	c.first.Sh(kubectl + "get configmap kubelet-config --output 'jsonpath={.data.kubelet}' >/tmp/kubelet\n" +
		kubectl + "create configmap kubelet-config --from-file /tmp/kubelet --dry-run=client --output yaml | " + kubectl + "replace --filename -")
	refused.Sh("sed -i -e '/^serverTLSBootstrap:/d' -e 's/^staticPodPath:/serverTLSBootstrap: true\\n&/' " + kubeletConfig)
	c.Must(c.fromLaptop("kubelet-ca disable --dry-run --api-server=false").Fails("you gave --api-server=false", "every kubelet, until nothing verifies them"))
	c.Must(c.fromLaptop(strings.TrimSpace(c.Manual(guide, "disable")) + " --yes").Err())
	c.wantFiles(original)
	c.awaitVerdict("self-signed")
	if now := c.first.Until(workloads); now != containers {
		c.T.Errorf("workloads were restarted: %s, and then %s", containers, now)
	}
}

// stepLine matches the start of the line that announces a step.
const stepLine = "Step . of .: "

// killAt kills a command as soon as it has printed a line that matches pattern.
func (c *cluster) killAt(command, pattern string) {
	c.T.Helper()
	c.kill(command, pattern, "")
}

// killAfter is killAt, once the step has had a moment to make its Pod.
func (c *cluster) killAfter(command, pattern string) {
	c.T.Helper()
	c.kill(command, pattern, "for _ in 1 2 3 4 5; do "+kubectl+"get pods --selector app.kubernetes.io/name=kubelet-ca-task --output name </dev/null | grep -q . && break; done")
}

func (c *cluster) kill(command, pattern, pause string) {
	c.T.Helper()
	// A plan's last step is one write, so the command may end before the signal comes.
	c.Must(c.fromLaptop(`exec 3< <(exec ` + command + ` 2>&1 </dev/null); pid=$! pattern='` + pattern + `' line=
		until [[ $line =~ $pattern ]]; do read -r line <&3; echo "$line"; done
		` + pause + `
		kill -KILL $pid || [[ $line == *'in the ConfigMap'* ]]`).Err())
}

// vanishing is a CA file that passes every check, and is gone when kube-apiserver starts.
const vanishing = "/etc/kubernetes/pki/vanishing.crt"

// failOnVanishingFile has kube-apiserver fail on its new flag. Meanwhile it may kill the task's Pod, which leaves the undoing to the host.
func (c *cluster) failOnVanishingFile(killTask bool) {
	script := "until grep --quiet vanishing /etc/kubernetes/manifests/kube-apiserver.yaml; do sleep 0.05; done; rm " + vanishing
	want := []string{"was put back as it was", "kube-apiserver did not come back", vanishing}
	if killTask {
		script += `
			until grep --quiet --no-messages 'vanishing.crt: no such file' /var/log/pods/*_kube-apiserver-*/*/*.log; do sleep 0.1; done
			pkill -KILL --full 'kubelet-ca-agent tas[k] '`
		want = []string{"it ended with no result"}
	}
	c.first.Sh("cp " + clusterCA + " " + vanishing)
	meddled := make(chan error, 1)
	go func() { meddled <- c.first.Try(script).Err() }()
	c.Must(c.fromLaptop(enable + " --api-server-ca " + vanishing).Fails(want...))
	c.Must(<-meddled)
	awaitWithout(c.first, "cat /etc/kubernetes/manifests/*; "+kubectl+"get configmap kubeadm-config --output yaml", "vanishing")
}
