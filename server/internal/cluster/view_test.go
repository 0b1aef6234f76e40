package cluster

import (
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestRealNodesAreMachinesAtTheAddressesThatVerifiersDial(t *testing.T) {
	at := func(name string, addresses ...string) *corev1.Node {
		node := readyNode(name)
		for _, address := range addresses {
			node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: address})
		}
		return node
	}
	machine := at("machine", "10.0.0.1", "10.0.0.2", "2001:db8::1")
	machine.Status.NodeInfo.BootID = "real"
	v := newView(fakeAPI(nil, machine, at("virtual", "100.64.0.5")), cacheFile(t))
	listNodes(t, v)
	for name, want := range map[string]bool{"machine": true, "virtual": false, "absent": false} {
		if got := v.IsReal(name); got != want {
			t.Errorf("IsReal(%q) = %t, want %t", name, got, want)
		}
	}
	for address, want := range map[string]bool{"10.0.0.1": true, "2001:db8::1": true, "10.0.0.2": false, "100.64.0.5": false} {
		if _, got := v.DialledAt(netip.MustParseAddr(address)); got != want {
			t.Errorf("a real node is dialled at %s: %t, want %t", address, got, want)
		}
	}
}
