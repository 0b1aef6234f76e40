package probe

import (
	"net/netip"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// It asks the dialer's check, and connects to nothing.
func TestWhichAddressesAreDialled(t *testing.T) {
	for address, want := range map[string][2]bool{
		"192.0.2.1:1": {true, true}, "10.0.0.1:1": {true, true}, "[2001:db8::1]:1": {true, true},
		"127.0.0.2:1": {true, false}, "[::1]:1": {true, false}, "[::ffff:127.0.0.1]:1": {true, false},
		"0.0.0.0:1": {true, false}, "[::]:1": {true, false}, ":1": {true, false},
		"169.254.0.1:1": {false, false}, "[::ffff:169.254.0.1]:1": {false, false}, "[fe80::1%eth0]:1": {false, false},
	} {
		t.Run(address, func(t *testing.T) {
			expect.Equal(t, only(notLinkLocal)("tcp", address, nil) == nil, want[0])
			expect.Equal(t, only(netip.Addr.IsGlobalUnicast)("tcp", address, nil) == nil, want[1])
		})
	}
}
