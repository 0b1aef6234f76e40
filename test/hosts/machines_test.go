//go:build e2e

package hosts

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// TestMachines installs from a registry with no AWS at all, and then adds a static entry and instances in two accounts.
func TestMachines(t *testing.T) {
	vpc.Run(t, vpc.Usual, func(v *vpc.VPC) {
		v.Step("a cluster with no AWS, from a name and one range")
		c := newClusterWithRegistry(v, v.Rack("rack0", vpc.ControlPlane))
		listed := c.add(c.Rack("gpu1.dc.example", vpc.Worker))
		c.init()
		listed.Join()
		follow(c.first, guide, "cli")
		c.followReadme(`cidrs: ["192.0.2.0/24"]`, "the chart runs one")
		follow(c.first, "migrate.md", "preflight")
		c.awaitDoctor("kubelets", "csrs", "replicas", "sources", "kube-apiserver", "rival-signer", "node-restriction")
		c.wantNoAWSCalls()
		c.wantNoAWSWords()

		c.Step("a static entry, and an instance in each of two accounts and regions")
		const inventoryRole = "arn:aws:iam::444455556666:role/kubelet-ca-inventory"
		other, server := c.AWS.Add("444455556666", "eu-west-1"), c.AWS.NewCredentials(awssim.Principal{User: "kubelet-ca"})
		c.AWS.Trust(inventoryRole, time.Hour)
		c.first.Put("/share/more.yaml", `clusterName: prod
region: us-west-2
nodeRoles: ["arn:aws:iam::111122223333:role/nodes", "arn:aws:iam::444455556666:role/KarpenterNodeRole-*"]
env: [{name: AWS_ACCESS_KEY_ID, value: `+server.AccessKeyID+`}, {name: AWS_SECRET_ACCESS_KEY, value: `+server.SecretAccessKey+`}]
machines:
  aws: [{region: eu-west-1, assumeRole: "`+inventoryRole+`"}]
  static: [{name: `+listed.Name+`, addresses: [`+listed.IP+`]}]`)
		c.first.Sh("helm upgrade kubelet-ca dist/kubelet-ca-chart_*.tgz --namespace kube-system --reset-then-reuse-values --values more.yaml")
		own, far := c.launch(vpc.Worker), c.add(c.LaunchIn(other, "KarpenterNodeRole-prod"))
		own.Join()
		c.first.Until("kubelet-ca doctor || true", "PASS     aws-access")
		follow(far, "agent.md", "agent")
		runUserData(far, c.Repo)
		c.awaitVerdict("ok")
		c.wantDoors(own, "csr")
		c.wantDoors(far, "issue")
		c.first.Until("kubelet-ca doctor", "2 nodes from aws, 1 node from ranges, 1 node from static")

		c.Step("a rotation finishes")
		// A node whose agent has yet to check in would be renewed by a Pod, like the rest.
		c.first.Until("kubelet-ca nodes describe "+far.Name+" --output json || true", `"seenAt"`)
		rotate := strings.Replace(strings.TrimSpace(c.Manual("rotation.md", "pods")), "30m", "5s", 1)
		c.Must(c.first.Try(rotate+" --poll 1s").Succeeds("Replace the certificates of 3 kubelets", "retire CA", "Restart the Deployment kube-system/metrics-server"))
		c.awaitVerified()
		c.T.Log(c.first.Until("kubelet-ca nodes list", "SOURCE", " ranges", " static", " aws"))
		awaitWithout(c.first, "kubelet-ca nodes list --output json", `"issuer": "kubernetes"`)
		c.first.Until("grep '\"event\":\"issued' /var/lib/kubelet-ca/audit.jsonl", `"machineSource":"static","node":"`+listed.Name, `"machineSource":"ranges","node":"rack0`)
	})
}

// followReadme runs its three commands. proposed is what the values must have.
func (c *cluster) followReadme(proposed ...string) {
	commands := strings.ReplaceAll(c.Manual("../README.md", "install"), "YOUR-REGISTRY", c.registry)
	result := c.fromLaptop("{\n" + commands + "} <<<y\ncat values.yaml")
	c.T.Log(result.Output())
	c.Must(result.Succeeds(proposed...))
	c.awaitVerified()
	// The workers run only the agent's image.
	for _, node := range c.nodes {
		node.Until("ctr --namespace k8s.io images list --quiet", c.registry+"/kubelet-ca-agent@sha256:")
	}
	c.first.Until("ctr --namespace k8s.io images list --quiet", c.registry+"/kubelet-ca-server@sha256:")
}

// wantNoAWSCalls counts on the hosts' AWS endpoints, which every container has, to catch any call.
func (c *cluster) wantNoAWSCalls() {
	for _, service := range []awssim.Service{awssim.IMDS, awssim.STS, awssim.EC2, awssim.KMS} {
		if calls := c.AWS.Stats(service).Calls; calls > 0 {
			c.T.Errorf("%s was called %d times", service, calls)
		}
	}
}

func (c *cluster) wantNoAWSWords() {
	said := c.first.Sh(`kubelet-ca doctor; kubelet-ca ca status; kubelet-ca nodes list; kubelet-ca doctor --preflight --server-config server.yaml
		kubelet-ca ca rotate --dry-run; cat /var/log/pods/kube-system_kubelet-ca-*/server/*.log`)
	if found := regexp.MustCompile(`(?im)^.*(\bEC2\b|\binstance).*$`).FindString(said); found != "" {
		c.T.Errorf("with no AWS, kubelet-ca said: %s", found)
	}
}
