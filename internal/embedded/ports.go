package embedded

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"
)

// reserved keeps a socket open for each address that FreeAddr has returned.
var reserved sync.Map

// FreeAddr returns a free loopback address. The port is below the range that
// outgoing connections use, so it stays free while its server restarts.
//
// Nothing listens there until the server has started, so another process could choose the same port.
// To keep it from that, this one holds the UDP port of the same number for as long as it runs.
func FreeAddr() (addr string) {
	for range 100 {
		addr = fmt.Sprint("127.0.0.1:", 10000+rand.N(22000))
		reservation, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		reserved.Store(addr, reservation)
		if !inUse(addr) {
			break
		}
	}
	return addr
}

// inUse dials. If it listened, a server that is being started at that moment could inherit the socket and keep the port.
func inUse(addr string) bool {
	conn, err := net.DialTimeout("tcp", addr, 100*time.Millisecond)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

func port(addr string) string {
	_, p, _ := net.SplitHostPort(addr)
	return p
}
