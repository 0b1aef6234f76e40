package cluster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestTheIndexFindsWhatASearchOfAllNodesWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	anyName := func() string { return fmt.Sprintf("n%d.zone%d", random.IntN(3), random.IntN(2)) }
	anyAddress := func() string { return fmt.Sprint("10.0.0.", random.IntN(4)) }
	anyInstance := func() string { return fmt.Sprint("i-", random.IntN(3)) }
	anyNode := func() *fleet.Node {
		return &fleet.Node{Name: anyName(), InstanceID: anyInstance(), Addresses: []corev1.NodeAddress{{Address: anyAddress()}, {Address: anyAddress()}}}
	}
	var x nodeIndex
	var want map[string]*fleet.Node
	agree := func(found []fleet.Node, matches func(*fleet.Node) bool) {
		t.Helper()
		var got, searched []string
		for i := range found {
			got = append(got, found[i].Name)
		}
		for name, n := range want {
			if matches(n) {
				searched = append(searched, name)
			}
		}
		expect.Equal(t, slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(searched)))
	}
	for step := range 2000 {
		switch n := anyNode(); {
		case step%50 == 0:
			x.replace([]*fleet.Node{n})
			want = map[string]*fleet.Node{n.Name: n}
		case random.IntN(3) == 0:
			x.delete(n.Name)
			delete(want, n.Name)
		default:
			expect.Equal(t, x.put(n), want[n.Name])
			want[n.Name] = n
		}
		address, id, label := anyAddress(), anyInstance(), machine.FirstLabel(anyName())
		agree(copies(x.all()), func(*fleet.Node) bool { return true })
		agree(x.ofInstance(id), func(n *fleet.Node) bool { return n.InstanceID == id })
		agree(x.labelled(label), func(n *fleet.Node) bool { return machine.FirstLabel(n.Name) == label })
		agree(x.listing(netip.MustParseAddr(address)), func(n *fleet.Node) bool {
			return slices.Contains(n.Addresses, corev1.NodeAddress{Address: address})
		})
	}
}
