//go:build e2e

package hosts

import (
	"regexp"
	"strings"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

// checkSecurityGroups closes the server's ports to all but what the table in aws.md allows. The test's own address stands for the load balancer's.
func (c *cluster) checkSecurityGroups() {
	c.Step("the security groups of aws.md let a load balancer's health check in")
	page, worker := c.Read(c.Repo+"/docs/aws.md"), c.nodes[1]
	check := regexp.MustCompile("`(/\\w+)` on port (\\d+) as its health check").FindStringSubmatch(page)
	if check == nil {
		c.T.Fatal("aws.md names no health check")
	}
	healthCheck := func() error {
		_, err := c.Fetch("http://" + c.first.IP + ":" + check[2] + check[1])
		return err
	}

	jump := "INPUT --in-interface eth0 --protocol tcp --match multiport --dports 8447,8448 --jump GROUP"
	c.first.Sh("iptables --wait --new GROUP; iptables --wait --append GROUP --jump REJECT; iptables --wait --insert " + jump)
	if healthCheck() == nil {
		c.T.Fatal("the health check passes with no rule, so the test proves nothing")
	}
	for _, row := range regexp.MustCompile(`(?m)^\| ([^|]+) \| Control plane \| ([\d, ]+) \|`).FindAllStringSubmatch(page, -1) {
		for who, source := range map[string]string{"load balancer": vpc.Gateway, "Nodes with an agent": worker.IP} {
			if strings.Contains(row[1], who) {
				ports := strings.ReplaceAll(row[2], " ", "")
				c.first.Sh("iptables --wait --insert GROUP --source " + source + " --protocol tcp --match multiport --dports " + ports + " --jump ACCEPT")
			}
		}
	}
	c.Await("the health check", healthCheck)
	worker.Sh(askAgain("kubelet-ca-agent", c.first))
	c.first.Sh("iptables --wait --delete " + jump)
}

// askAgain is a script in which an agent gets a certificate from one server, and leaves the kubelet's own alone.
func askAgain(agent string, server *vpc.Machine) string {
	return `scratch=$(mktemp --directory); ` + agent + " bootstrap --server " + server.IP + `:8447 --cert-dir $scratch --state-dir $scratch --timeout 1m
		test -s $scratch/kubelet-server-current.pem`
}
