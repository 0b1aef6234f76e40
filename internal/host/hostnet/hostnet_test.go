package hostnet

import (
	"net/netip"
	"strings"
	"testing"
)

func TestTheSourceIsChangedOnlyWithinOneInterface(t *testing.T) {
	parse := func(list string) (addrs []netip.Addr) {
		for addr := range strings.FieldsSeq(list) {
			addrs = append(addrs, netip.MustParseAddr(addr))
		}
		return addrs
	}
	for _, tc := range []struct{ usual, onInterface, want string }{
		{"10.0.0.2", "10.0.0.2 10.0.0.1", "10.0.0.1"},
		{"2001:db8::2", "10.0.0.1 2001:db8::2 2001:db8::1", "2001:db8::1"},
		{"10.0.0.1", "10.0.0.2 10.0.0.1", ""},
		{"10.8.0.1", "10.0.0.1", ""},     // a tunnel
		{"172.17.0.2", "172.17.0.2", ""}, // a container's own network
	} {
		got, changed := chooseSource(parse(tc.usual)[0], parse("10.0.0.1 2001:db8::1"), parse(tc.onInterface))
		if changed != (tc.want != "") || (changed && got.String() != tc.want) {
			t.Errorf("from %s, beside %s: got %v, want %q", tc.usual, tc.onInterface, got, tc.want)
		}
	}
}
