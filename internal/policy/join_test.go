package policy_test

import (
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

func TestWhichNodesAMachineHasUsed(t *testing.T) {
	const other = "i-0000000000000dead"
	m := &machine.Machine{
		ID: id, FirstStart: time.Now(), AssignedNames: []string{name}, ChosenNames: []string{"gpu1"},
		Primary: addrs("10.0.0.1"), Secondary: addrs("10.0.0.2"),
	}
	for what, tc := range map[string]struct {
		node policy.NodeTrace
		used bool
	}{
		"its assigned name":                      {policy.NodeTrace{Name: name, MachineID: other}, true},
		"its ID":                                 {policy.NodeTrace{Name: "worker", MachineID: id}, true},
		"its primary address":                    {policy.NodeTrace{Name: "worker", Addresses: addrs("10.0.0.1")}, true},
		"its secondary address":                  {policy.NodeTrace{Name: "worker", Addresses: addrs("10.0.0.2")}, true},
		"its address, with another's ID":         {policy.NodeTrace{Name: "worker", MachineID: other, Addresses: addrs("10.0.0.1")}, false},
		"its chosen name, with no ID":            {policy.NodeTrace{Name: "gpu1"}, true},
		"its chosen name and address, an old ID": {policy.NodeTrace{Name: "gpu1", MachineID: other, Addresses: addrs("10.0.0.1")}, true},
		"its chosen name, with another's ID":     {policy.NodeTrace{Name: "gpu1", MachineID: other}, false},
		"nothing of its own":                     {policy.NodeTrace{Name: "worker", Addresses: addrs("10.0.0.3")}, false},
	} {
		if tc.node.LastUsed = m.FirstStart; tc.node.UsedBy(m) != tc.used {
			t.Errorf("a Node with %s: want used: %t", what, tc.used)
		}
		if tc.node.LastUsed = m.FirstStart.Add(-time.Second); tc.node.UsedBy(m) {
			t.Errorf("a Node with %s counts, though it was last used before the machine started", what)
		}
	}
}
