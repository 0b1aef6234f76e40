// Package hostnet reads this host's own addresses.
package hostnet

import (
	"net"
	"net/netip"
)

// Addresses returns those that another host could dial, or none if they cannot be read.
func Addresses() []netip.Addr {
	all, _ := net.InterfaceAddrs()
	var addrs []netip.Addr
	for _, address := range all {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			addrs = append(addrs, prefix.Addr().Unmap())
		}
	}
	return addrs
}
