// Package hostnet reads this host's own addresses.
package hostnet

import (
	"context"
	"net"
	"net/netip"
	"slices"
)

// Addresses returns those that another host could dial, or none if they cannot be read.
func Addresses() []netip.Addr {
	all, _ := net.InterfaceAddrs()
	return dialable(all)
}

func dialable(all []net.Addr) []netip.Addr {
	var addrs []netip.Addr
	for _, address := range all {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			addrs = append(addrs, prefix.Addr().Unmap())
		}
	}
	return addrs
}

// SourceFor returns the address to connect from, so that a connection to target comes from one of primary.
// It returns nil to leave that to the kernel: where the kernel would choose one of them anyway, or would
// use another interface, on which a primary address would not get through.
func SourceFor(ctx context.Context, target string, primary []netip.Addr) net.Addr {
	if len(primary) == 0 {
		return nil
	}
	// Connecting a UDP socket sends nothing.
	conn, err := new(net.Dialer).DialContext(ctx, "udp", target)
	if err != nil {
		return nil
	}
	defer func() { _ = conn.Close() }()
	usual, err := netip.ParseAddrPort(conn.LocalAddr().String())
	interfaces, _ := net.Interfaces()
	for i := 0; err == nil && i < len(interfaces); i++ {
		assigned, _ := interfaces[i].Addrs()
		if source, found := chooseSource(usual.Addr(), primary, dialable(assigned)); found {
			return net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
		}
	}
	return nil
}

// chooseSource returns the primary address to use in place of usual, if one interface has both.
func chooseSource(usual netip.Addr, primary, onInterface []netip.Addr) (netip.Addr, bool) {
	i := slices.IndexFunc(primary, func(a netip.Addr) bool { return a.Is4() == usual.Is4() && slices.Contains(onInterface, a) })
	if i < 0 || slices.Contains(primary, usual) || !slices.Contains(onInterface, usual) {
		return netip.Addr{}, false
	}
	return primary[i], true
}
