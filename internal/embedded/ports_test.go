package embedded

import (
	"net"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAFreeAddressIsReservedButCanBeListenedOn(t *testing.T) {
	addr := FreeAddr()
	runtime.GC() // This closes a socket that nothing refers to.

	_, err := net.ListenPacket("udp", addr) // as another process's FreeAddr would
	require.Error(t, err)

	listener, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	require.NoError(t, listener.Close())
}
