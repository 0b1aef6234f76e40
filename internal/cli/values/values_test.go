package values_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/cli/values"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func propose(t *testing.T, load func(context.Context) (aws.Config, error), nodes ...string) *values.Proposal {
	w := newWorld(t)
	w.loadAWS = load
	for _, written := range nodes {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""}}}
		node.Status.NodeInfo.BootID = "real"
		expect.OK(t, yaml.Unmarshal([]byte(written), node))
		w.nodes = append(w.nodes, node)
	}
	return w.propose()
}

func TestOutsideAWSRangesComeFromTheNodes(t *testing.T) {
	got := propose(t, nil,
		"{metadata: {name: a}, status: {addresses: [{type: InternalIP, address: 192.0.2.7}, {type: InternalIP, address: 'fd00::7'}, {type: ExternalIP, address: 203.0.113.7}]}}",
		"{metadata: {name: b}, status: {addresses: [{type: InternalIP, address: 192.0.2.8}, {type: Hostname, address: b}]}}",
		`{metadata: {name: "v\ninjected: true"}, status: {nodeInfo: {bootID: ""}, addresses: [{type: InternalIP, address: 100.64.0.1}]}}`)
	expect.OK(t, expect.Contains(got.String(), entry("*", `"192.0.2.0/24","fd00::/64"`), entry("a", `"203.0.113.7/32"`), "virtual kubelet", "metricsServer:\n  enabled: true"))
	expect.Equal(t, len(got.Missing), 1)
}

func TestOnAWSWithNoCredentialsItSaysWhatIsMissing(t *testing.T) {
	got := propose(t, func(context.Context) (aws.Config, error) {
		return aws.Config{}, errors.New("no credentials\ninjected: true")
	},
		"metadata: {name: ip-10-0-0-1.eu-west-1.compute.internal}", "{metadata: {name: rack1}, status: {addresses: [{type: InternalIP, address: 192.0.2.7}]}}")
	expect.OK(t, expect.Contains(got.String(), "MISSING: EC2 could not be read (no credentials", "nothing serves ip-10-0-0-1", "nodeRoles: []", `nodeNames: ["rack1"]`))
	expect.Equal(t, len(got.Missing), 1)
}

func TestOnAWSItFindsTheTagTheRolesAndTheDomain(t *testing.T) {
	bed := testbed.New(t)
	node := bed.Launch()
	load := func(context.Context) (aws.Config, error) { return bed.AWS.Config(bed.AWS.ServerCredentials()), nil }
	named := "metadata: {name: " + machine.FirstLabel(node.PrivateDNSName) + ".corp.example}\nspec: {providerID: 'aws:///a/" + node.ID + "'}"
	named += "\nstatus: {addresses: [{type: InternalIP, address: " + node.IP().String() + "}]}"
	got := propose(t, load, named)
	expect.OK(t, expect.Contains(got.String(), `clusterName: "`+sandbox.Cluster+`"`, ":role/"+node.Role+`"`, "Named like the profile", `nodeDomains: ["corp.example"]`))
	expect.Equal(t, got.Missing, nil)

	bed.AWS.Update(node.ID, func(in *awssim.Instance) { in.Tags = nil })
	got = propose(t, load, named, "metadata: {name: ip-10-9-9-9.us-west-2.compute.internal}")
	expect.OK(t, expect.Contains(got.String(), "MISSING: EC2 has no instance for ip-10-9-9-9",
		"MISSING: only an instance with the tag", ":role/"+node.Role, "create-tags --tags Key=kubernetes.io/cluster/kubernetes,Value=owned --resources "+node.ID))
	expect.Equal(t, strings.Contains(got.String(), "vpcs:"), false)

	// As that advice has it.
	bed.AWS.Update(node.ID, func(in *awssim.Instance) { in.Tags = map[string]string{"kubernetes.io/cluster/kubernetes": "owned"} })
	expect.Equal(t, propose(t, load, named).Missing, nil)
}

// entry returns the lines of one range.
func entry(name, cidrs string) string {
	return fmt.Sprintf("- nodeNames: [%q]\n      cidrs: [%s]\n", name, cidrs)
}

// listing returns a Node with those InternalIPs. Only the one called cp is the control plane's.
func listing(name string, addresses ...string) string {
	labels := ", labels: null"
	if name == "cp" {
		labels = ""
	}
	var list []string
	for _, address := range addresses {
		list = append(list, fmt.Sprintf("{type: InternalIP, address: %q}", address))
	}
	return fmt.Sprintf("{metadata: {name: %s%s}, status: {addresses: [%s]}}", name, labels, strings.Join(list, ", "))
}

func TestARangeIsNoWiderThanItsEvidence(t *testing.T) {
	got := propose(t, nil,
		listing("cp", "10.0.0.1", "203.0.113.1", "2001:db8::1", "fe80::1", "127.0.0.1"),
		listing("near", "10.0.0.2"),
		listing("pair1", "10.0.1.1"), listing("pair2", "10.0.1.2"),
		listing("public1", "198.51.100.1"), listing("public2", "198.51.100.2"),
		listing("alone", "10.0.2.1", "10.0.2.2", "10.0.3.1"), listing("link", "169.254.0.1"))
	expect.OK(t, expect.Contains(got.String(), entry("*", `"10.0.0.0/24","10.0.1.0/24"`), entry("cp", `"203.0.113.1/32","2001:db8::1/128"`),
		entry("public1", `"198.51.100.1/32"`), entry("public2", `"198.51.100.2/32"`), entry("alone", `"10.0.2.1/32"`)))
	expect.Equal(t, strings.Count(got.String(), "cidrs:"), 5)
	expect.OK(t, expect.Contains(fmt.Sprint(got.Missing), "alone would be refused", `"10.0.2.2","10.0.3.1"`, "cp would be refused: it lists 127.0.0.1", "link would be refused: it lists 169.254.0.1"))
}

func TestAWorkersProviderIDAndRegionBringInNothing(t *testing.T) {
	bed := testbed.New(t)
	controlPlane := bed.Launch()
	database := bed.Launch(func(in *awssim.Instance) {
		in.Role = "database"
		in.Tags = map[string]string{"kubernetes.io/cluster/another": "owned"}
	})
	load := func(context.Context) (aws.Config, error) { return bed.AWS.Config(bed.AWS.ServerCredentials()), nil }
	rogue := "{metadata: {name: a-worker, labels: null}, spec: {providerID: 'aws:///a/" + database.ID + "'}}"
	for _, other := range []string{"metadata: {name: " + controlPlane.PrivateDNSName + "}", listing("cp", "10.0.0.1")} {
		got := propose(t, load, rogue, other)
		if said := got.String(); strings.Contains(said, "role/database") || strings.Contains(said, "another") || len(got.Missing) == 0 {
			t.Errorf("a worker's provider ID was believed:\n%s", said)
		}
	}

	w := newWorld(t)
	w.loadAWS = load
	w.add("cp1").Name = controlPlane.ID
	w.add(database.ID).Labels = map[string]string{corev1.LabelTopologyRegion: "eu-west-1"}
	expect.OK(t, expect.Contains(w.propose().String(), `region: "`+bed.AWS.Region+`"`))
}

func TestInstancesWithinTheServiceRangeAreServed(t *testing.T) {
	bed := testbed.New(t)
	ip := netip.MustParseAddr("10.100.1.5")
	instance := bed.Launch(func(in *awssim.Instance) {
		in.Interfaces[0].IPv4[0] = ip
		in.PrivateDNSName = bed.AWS.PrivateDNSName(ip)
	})
	w := newWorld(t)
	w.loadAWS = func(context.Context) (aws.Config, error) { return bed.AWS.Config(bed.AWS.ServerCredentials()), nil }
	w.add("cp1", ip.String()).Name = instance.PrivateDNSName
	w.objects = append(w.objects, &networkingv1.ServiceCIDR{Spec: networkingv1.ServiceCIDRSpec{CIDRs: []string{"10.96.0.0/12"}}})
	got := w.propose()
	expect.OK(t, expect.Contains(got.String(), `hostNetworks: ["10.100.1.0/24"]`))
	expect.Equal(t, got.Missing, nil)

	list(w.nodes[0], "InternalDNS=shop.example")
	expect.OK(t, expect.Contains(named(w.propose())[instance.PrivateDNSName], "SAN_NOT_BACKED", "shop.example"))
}

func TestWhereTheKeyCannotBeHadTheServersOnlyApprove(t *testing.T) {
	manager := kubesim.Mirror("cp1", "kube-controller-manager", "--cluster-signing-cert-file="+kubesim.PKI+"/ca.crt", "--cluster-signing-key-file="+kubesim.PKI+"/ca.key")
	manager.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(65535))}
	for why, change := range map[string]func(*world){
		"--no-key":        func(w *world) { w.noKey = true },
		"another user":    func(w *world) { w.objects = append(w.objects, manager) },
		"Talos":           func(w *world) { w.nodes[0].Status.NodeInfo.OSImage = "Talos (v1.11.0)" },
		"onWorkers: true": func(w *world) { w.nodes = w.nodes[1:] },
	} {
		t.Run(why, func(t *testing.T) {
			w := ordinary(t, "192.168.1.", 1, 1)
			change(w)
			got := w.propose()
			expect.OK(t, expect.Contains(got.String(), why, "ca:\n  source: none\n"))
			expect.Equal(t, got.Missing, nil)
			for _, key := range []string{"hostPaths:", "metricsServer:"} {
				expect.Equal(t, strings.Contains(got.String(), key), false)
			}
		})
	}
}

func TestAnAPIServerThatIsBoundElsewhereIsReachedThroughItsService(t *testing.T) {
	for bound, want := range map[string]bool{"0.0.0.0": false, "10.0.0.1": false, "10.9.0.1": true} {
		w := newWorld(t)
		w.add("cp1", "10.0.0.1")
		w.addAPIServer("--bind-address=" + bound)
		expect.Equal(t, strings.Contains(w.propose().String(), "apiServer: 0\n"), want)
	}
}

func TestAProxysCertificateIsNotTakenForTheAPIServers(t *testing.T) {
	w := newWorld(t)
	w.add("cp1", "Hostname=cp1")
	w.objects = append(w.objects, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kube-root-ca.crt"},
		Data:       map[string]string{"ca.crt": string(testpki.CA("the real one").CertPEM())},
	})
	expect.OK(t, expect.Contains(fmt.Sprint(w.propose().Missing), "is not from the cluster CA", "control-plane host"))
}

// proposeFor is for a cluster that has those objects, besides the Nodes cp1, cp2 and a-worker.
func proposeFor(t *testing.T, objects ...runtime.Object) (*values.Proposal, error) {
	w := newWorld(t)
	for i, name := range []string{"cp1", "cp2", "a-worker"} {
		w.add(name, fmt.Sprint("10.0.0.", i+1))
	}
	w.objects = objects
	return values.Propose(t.Context(), w.connect(), false, nil)
}

func TestOnlyControlPlaneHostsThatAgreeAreBelieved(t *testing.T) {
	manager := func(node, ca string) runtime.Object {
		return kubesim.Mirror(node, "kube-controller-manager", "--cluster-signing-cert-file="+kubesim.PKI+ca+".crt", "--cluster-signing-key-file="+kubesim.PKI+ca+".key")
	}
	apiServer := func(node string, flags ...string) runtime.Object {
		return kubesim.Mirror(node, "kube-apiserver", flags...)
	}
	got := testpki.Must(proposeFor(t, manager("a-worker", "/etcd/ca"), manager("cp1", "/own"), manager("cp2", "/own"),
		apiServer("a-worker", "--secure-port=1"), apiServer("cp1", "--secure-port=443")))
	expect.OK(t, expect.Contains(got.String(), `caKey: "`+kubesim.PKI+`/own.key"`, "apiServer: 443", "MISSING: NodeRestriction is off"))

	for setting, other := range map[string]runtime.Object{
		"kube-controller-manager signs": manager("cp2", "/other"),
		"--secure-port":                 apiServer("cp2", "--secure-port=443"),
		"--service-cluster-ip-range":    apiServer("cp2", "--service-cluster-ip-range=10.0.0.0/16"),
	} {
		_, err := proposeFor(t, manager("cp1", "/ca"), apiServer("cp1"), other)
		expect.Error(t, err, "hosts disagree", setting, "-cp1", "-cp2")
	}
}
