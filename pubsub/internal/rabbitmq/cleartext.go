package rabbitmq

import (
	"errors"
	"net/netip"
	"syscall"
)

var errCleartext = errors.New("the password would travel to a public address in plain text; " +
	"use amqps://, or add ?tls=off if the network is your own")

// sharedRange is not routed on the internet either. Clusters and VPNs take addresses from it.
var sharedRange = netip.MustParsePrefix("100.64.0.0/10")

// keepPasswordPrivate is a dialer's Control, which sees the address that a name has resolved to.
func (s *Server) keepPasswordPrivate(_, address string, _ syscall.RawConn) error {
	if s.tls != nil || s.url.Password == "" || s.url.Options.Has("tls") {
		return nil
	}
	to, err := netip.ParseAddrPort(address)
	if ip := to.Addr().Unmap(); ip.IsGlobalUnicast() && !ip.IsPrivate() && !sharedRange.Contains(ip) {
		return errCleartext
	}
	return err
}
