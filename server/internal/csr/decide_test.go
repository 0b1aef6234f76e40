package csr

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// world is a pipeline and an inventory with one machine, node-a, whose names all begin with "node-".
type world struct {
	Pipeline
	machine.Inventory
	factsErr error
}

func (w world) Facts(context.Context) (*keyset.Snapshot, *policy.Facts, error) {
	return nil, &policy.Facts{Now: time.Now()}, w.factsErr
}

func (world) Owns(node string) bool { return strings.HasPrefix(node, "node-") }

func (world) ByNodeName(_ context.Context, node, _ string) (*machine.Machine, error) {
	if node != "node-a" {
		return nil, refusal.New(refusal.InstanceNotVisible, "there is no %s", node)
	}
	return &machine.Machine{ID: "m-1", AssignedNames: []string{node}, Primary: []netip.Addr{netip.MustParseAddr("10.0.0.1")}}, nil
}

func TestNoRequestIsDecidedWithoutTheOperatorsOrders(t *testing.T) {
	_, noKeyset := new(keyset.Keeper).Require()
	c := &Controller{Pipeline: world{factsErr: noKeyset}, Policy: &policy.Policy{}}
	_, err := c.decide(t.Context(), &certsv1.CertificateSigningRequest{}, audit.Begin(audit.CSRAPI))
	expect.Error(t, err, "no keyset yet")
}

func TestAKubeletsRequestIsDecidedByAnyInventory(t *testing.T) {
	c := &Controller{Pipeline: world{}, Inventory: world{}, Nodes: testpki.Must(cluster.NewView(cluster.Options{})), Policy: &policy.Policy{Lifetime: time.Hour}}
	for what, tc := range map[string]struct {
		user, node, ip string
		want           refusal.Reason
		recorded       string
	}{
		"its own address":    {"node-a", "node-a", "10.0.0.1", "", "m-1"},
		"another address":    {"node-a", "node-a", "10.0.0.2", refusal.SANNotBacked, "m-1"},
		"by another node":    {"node-b", "node-a", "10.0.0.1", refusal.RequesterMismatch, ""},
		"an unknown machine": {"node-b", "node-b", "10.0.0.1", refusal.InstanceNotVisible, ""},
	} {
		t.Run(what, func(t *testing.T) {
			record := audit.Begin(audit.CSRAPI)
			_, err := c.decide(t.Context(), &certsv1.CertificateSigningRequest{Spec: certsv1.CertificateSigningRequestSpec{
				Username: policy.NodePrefix + tc.user, Groups: []string{policy.NodeGroup}, Usages: []certsv1.KeyUsage{certsv1.UsageServerAuth},
				Request: testpki.Must(policy.NewCSR(testpki.Key(), tc.node, policy.Names{IPs: []netip.Addr{netip.MustParseAddr(tc.ip)}})),
			}}, record)
			expect.Equal(t, refusal.ReasonOf(err), tc.want)
			expect.Equal(t, record.InstanceID, tc.recorded)
		})
	}
}

func TestAVirtualKubeletCannotClaimANameThatAMachineMayTake(t *testing.T) {
	nodes := realNodes{testpki.Must(cluster.NewView(cluster.Options{})), world{}}
	for node, want := range map[string]refusal.Reason{"node-z": refusal.NameReserved, "vk": ""} {
		csr := testpki.Must(policy.NewCSR(testpki.Key(), node, policy.Names{DNS: []string{node}}))
		_, err := policy.CheckVirtualRequest(&policy.VirtualKubelet{NodeNames: []string{"*"}}, &policy.APIRequest{Usages: []string{"server auth"}, CSR: csr}, nodes)
		expect.Equal(t, refusal.ReasonOf(err), want)
	}
}
