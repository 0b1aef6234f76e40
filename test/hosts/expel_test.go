//go:build e2e

package hosts

import (
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// expelAndAllow plays a thief who has a worker's key, and an operator who follows the runbook. cli is the admin command with its flags.
func (c *cluster) expelAndAllow(cli string, node *vpc.Machine) {
	c.Step("a thief has the key of %s, and watches one of its Secrets", node.Name)
	c.first.Sh(kubectl + "create secret generic prize --from-literal value=first")
	c.first.Sh(kubectl + `run holder --image ` + vpc.ShellImage + ` --overrides '{"spec": {"nodeName": "` + node.Name + `", "imagePullSecrets": [{"name": "prize"}]}}' --command -- busybox sleep inf`)
	uid := strings.TrimSpace(c.first.Sh(kubectl + "get pod holder --output 'jsonpath={.metadata.uid}'"))
	c.first.Put("/tmp/stolen.pem", node.Sh("cat /var/lib/kubelet/pki/kubelet-client-current.pem"))
	thief := "/usr/bin/env kubectl --kubeconfig /dev/null --server https://" + c.first.IP + ":6443 --certificate-authority " + clusterCA +
		" --client-certificate /tmp/stolen.pem --client-key /tmp/stolen.pem --namespace kube-system "
	request := c.first.Sh("openssl req -new -key /tmp/stolen.pem -subj /O=system:nodes/CN=system:node:" + node.Name + " | base64 --wrap 0")
	c.first.Put("/tmp/renewal.json", `{"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"generateName": "stolen-"},
		"spec": {"signerName": "kubernetes.io/kube-apiserver-client-kubelet", "usages": ["digital signature", "client auth"], "request": "`+request+`"}}`)
	theft := map[string]string{
		"read a Secret": thief + "get secret prize",
		"get a token":   thief + "create token default --bound-object-kind Pod --bound-object-name holder --bound-object-uid " + uid,
		"renew":         thief + "create --validate=false --filename /tmp/renewal.json",
	}
	for _, attempt := range theft {
		c.first.Until(attempt + " >/dev/null")
	}
	c.first.Sh("systemd-run --unit thief --property Restart=always --property RestartSec=2 --property StartLimitIntervalSec=0 --property StandardOutput=append:/tmp/loot " +
		thief + "get secret prize --watch --output 'go-template={{.data.value | base64decode | println}}'")
	c.first.Until("cat /tmp/loot", "first")

	c.Step("it is expelled")
	operator := strings.NewReplacer("kubelet-ca ", cli, "NODE", node.Name)
	began := time.Now()
	result := c.fromLaptop("echo y | " + operator.Replace(c.Manual("runbooks.md", "expel")))
	c.Step("the command took %s:\n%s", time.Since(began).Round(time.Second), result.Stdout)
	c.Must(result.Succeeds("Done: Check", "kube-system/prize", "kube-system/default", "serving ", "Do not replace a Secret"))
	theft["register"] = thief + `create --validate=false --filename - <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "` + node.Name + `"}}'`
	for what, attempt := range theft {
		if err := c.first.Try(attempt + " >/dev/null").Fails("forbidden"); err != nil {
			c.T.Fatalf("the thief tried to %s: %v", what, err)
		}
	}
	setPrize := func(value string) {
		c.first.Until(kubectl + `patch secret prize --patch '{"stringData": {"value": "` + value + `"}}'`)
	}
	setPrize("second")
	c.first.Until("cat /tmp/loot", "second")
	node.Sh("systemctl restart kubelet")
	node.Until("journalctl --unit kubelet", "has expelled the node "+node.Name)

	c.Step("a restart ends the watch")
	c.Must(c.fromLaptop("echo y | "+operator.Replace(c.Manual("runbooks.md", "end-watches"))).Succeeds("kube-system/prize", "Its watches have ended"))
	setPrize("third")
	c.first.Sh("echo changed >>/tmp/loot")
	c.first.Until("sed --quiet '/^changed/,$p' /tmp/loot", "forbidden")
	awaitWithout(c.first, "systemctl stop thief; cat /tmp/loot", "third")

	c.nodes = slices.DeleteFunc(c.nodes, func(m *vpc.Machine) bool { return m == node })
	c.awaitLogsAndExec()
	c.awaitMetrics()

	c.Step("it is allowed, and joins again")
	c.Must(c.fromLaptop(operator.Replace(c.Manual("runbooks.md", "allow"))).Succeeds("lift the ban"))
	node.Sh("kubeadm reset --force")
	node.Join()
	c.nodes = append(c.nodes, node)
	c.awaitLogsAndExec()
}
