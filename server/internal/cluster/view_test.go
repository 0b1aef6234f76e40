package cluster

import (
	"errors"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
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

// A Node that the view lacks is asked for no key proof.
func TestNoNodeIsLostToPagingOrToAFailedList(t *testing.T) {
	api := fakeAPI(nil)
	api.PrependReactor("list", "nodes", func(action k8stesting.Action) (bool, runtime.Object, error) {
		if action.(k8stesting.ListActionImpl).ListOptions.Continue == "" {
			return true, &corev1.NodeList{ListMeta: metav1.ListMeta{Continue: "more"}, Items: []corev1.Node{*readyNode("a")}}, nil
		}
		return true, &corev1.NodeList{Items: []corev1.Node{*readyNode("b")}}, nil
	})
	v := newView(api, cacheFile(t))
	listNodes(t, v)
	wantKnown(t, v, "a", 1)
	wantKnown(t, v, "b", 1)

	_, err := listSlim(t.Context(), failing(fakeAPI(nil), "nodes", errors.New("timed out")).CoreV1().Nodes(), metav1.ListOptions{})
	expect.Error(t, err, "timed out")
}
