package serverconfig_test

import (
	"path/filepath"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func load(t *testing.T, settingsYAML string) (serverconfig.Config, error) {
	file := filepath.Join(t.TempDir(), "server.yaml")
	testpki.Write(t, file, "clusterName: prod\n"+settingsYAML)
	config, err := settings.LoadFile(file, serverconfig.Default())
	if err == nil {
		err = config.Validate()
	}
	return config, err
}

const nodeRole = "nodeRoles: ['arn:aws:iam::111122223333:role/node']\n"

func TestBadMachinesAreRefusedWithTheCause(t *testing.T) {
	for settingsYAML, want := range map[string]string{
		"": "no node role and no machines",
		"nodeRoles: ['arn:aws:iam::*:role/node']":                                                                 "never its account",
		"nodeRoles: ['arn:aws:iam::11112222333?:role/node']":                                                      "not a role's ARN",
		"nodeRoles: ['arn:aws:iam::111122223333:role/team/*']":                                                    "every role of the account",
		"machines: {aws: [{}]}":                                                                                   "needs region, assumeRole or both",
		"machines: {aws: [{region: eu-west-1a}]}":                                                                 "not a region",
		"machines: {aws: [{region: eu-west-1}, {region: eu-west-1}]}":                                             "repeats",
		"machines: {aws: [{assumeRole: 'arn:aws:iam::111122223333:role/x-*'}]}":                                   "only one role",
		"machines: {static: [{addresses: [192.0.2.1]}]}":                                                          "needs a name",
		"machines: {static: [{name: '*.example'}]}":                                                               "not a DNS name",
		"machines: {static: [{name: a, addresses: [192.0.2.0/24]}]}":                                              "line 2",
		"machines: {static: [{name: a, addresses: ['']}]}":                                                        "not an IP address",
		"machines: {static: [{name: a, addresses: [127.0.0.1]}]}":                                                 "no certificate may have",
		"machines: {static: [{name: a}, {name: b, dnsNames: [A]}]}":                                               "both have a",
		"machines: {static: [{name: a, addresses: [192.0.2.1]}, {name: b, addresses: ['::ffff:192.0.2.1']}]}":     "both have 192.0.2.1",
		nodeRole + "machines: {static: [{name: ip-10-0-0-1.corp.example}]}":                                       "only AWS may answer",
		"machines: {clusterAPI: {kubeconfig: /x}}":                                                                "namespace and cluster",
		"machines: {clusterAPI: {namespace: default, cluster: 'a,b'}}":                                            "namespace and cluster",
		"machines: {ranges: [{cidrs: [192.0.2.0/24]}]}":                                                           "needs cidrs and nodeNames",
		"machines: {ranges: [{nodeNames: ['*']}]}":                                                                "needs cidrs and nodeNames",
		"machines: {ranges: [{nodeNames: ['*'], cidrs: [192.0.2.1]}]}":                                            "line 2",
		"machines: {ranges: [{nodeNames: ['*'], cidrs: ['::ffff:192.0.2.0/120']}]}":                               "can hold no address",
		"machines: {ranges: [{nodeNames: ['^rack.*$'], cidrs: [192.0.2.0/24]}]}":                                  "pattern such as",
		"machines: {ranges: [{nodeNames: ['.*'], cidrs: [192.0.2.0/24]}]}":                                        "pattern such as",
		"machines: {ranges: [{nodeNames: ['rack[0-9'], cidrs: [192.0.2.0/24]}]}":                                  "pattern such as",
		nodeRole + "csr: {virtualKubelets: [{serviceAccount: a/b, nodeNames: [x], hostIP: true, lifetime: -1h}]}": "at least 10s",
	} {
		t.Run(settingsYAML, func(t *testing.T) {
			_, err := load(t, settingsYAML)
			expect.Error(t, err, want)
		})
	}
}

func TestBadJoinAndAuditSettingsAreRefusedWithTheCause(t *testing.T) {
	const join = "join: {roles: ['arn:aws:iam::111122223333:role/node'], apiServer: "
	for settingsYAML, want := range map[string]string{
		join + "'http://api.example'}":                "join.apiServer",
		join + "'https://api.example', maxAge: 0s}":   "join.maxAge",
		join + "'https://api.example', lifetime: 1s}": "join.lifetime",
		join + "'https://api.example'}\ncaKey: ''":    "join.caKey",
		nodeRole + "audit: {retention: -1h}":          "audit.retention",
		nodeRole + "audit: {rotateMegabytes: -1}":     "audit.rotateMegabytes",
	} {
		_, err := load(t, settingsYAML)
		expect.Error(t, err, want)
	}
}

func TestThePolicyHashChangesOnlyWithThePolicy(t *testing.T) {
	const virtual = "csr: {virtualKubelets: [{serviceAccount: a/b, nodeNames: [x], podCIDRs: [10.0.0.0/8]"
	hashOf := func(more string) string {
		config := testpki.Must(load(t, nodeRole+more))
		return config.PolicyHash()
	}
	expect.Equal(t, hashOf("csr: {workers: 1}\nlimits: {connections: 1}\nreplica: other"), hashOf(""))
	// These are held by pointer or in hidden fields, so only their text may count.
	const parsed = "policy: {clusterTags: [a=b], reservedNames: ['*.x', 10.0.0.0/8], nameTag: {key: k, pattern: p}}"
	expect.Equal(t, hashOf(parsed), hashOf(parsed))
	seen := map[string]bool{}
	for _, more := range []string{
		"", parsed, virtual + "}]}", virtual + ", lifetime: 1h}]}", "policy: {floatingAddresses: [192.0.2.1]}", "machines: {static: [{name: a}]}", "machines: {static: [{name: b}]}",
		"machines: {aws: [{region: eu-west-1}]}", "machines: {clusterAPI: {namespace: a, cluster: b}}", "machines: {ranges: [{nodeNames: [a], cidrs: [10.0.0.0/8]}]}",
	} {
		if seen[hashOf(more)] {
			t.Errorf("%q does not change the hash", more)
		}
		seen[hashOf(more)] = true
	}
}

func TestWithNoCAWhatNeedsOneIsRefused(t *testing.T) {
	const keyless = nodeRole + "caSource: none\n"
	_, err := load(t, keyless)
	expect.OK(t, err)
	for key, settingsYAML := range map[string]string{
		"lifetime":   "lifetime: 90d",
		"join.roles": "join: {roles: ['arn:aws:iam::111122223333:role/node'], apiServer: 'https://api:6443'}",
		"addons":     "addons: [{service: a/b, secret: c}]",

		"csr.virtualKubelets[0].lifetime": "csr: {virtualKubelets: [{serviceAccount: a/b, nodeNames: [c], hostIP: true, lifetime: 1d}]}",
	} {
		_, err := load(t, keyless+settingsYAML)
		expect.Error(t, err, key+" needs a CA")
	}
}
