package process_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

// From 4.3 RabbitMQ cancels a consumer that has timed out. A proxy does so here, so that any version will do.
func TestACancelledConsumerIsNotBlamedOnADeletedQueue(t *testing.T) {
	t.Parallel()
	broker, err := url.Parse(testenv.URL(t, "rabbitmq"))
	require.NoError(t, err)
	broker.Host = cancellingProxy(t, broker.Host)
	newFleet(t, broker.String()).launch().awaitStatus(t, hasProblem("held for too long"))
}

func cancellingProxy(t *testing.T, broker string) (addr string) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	serve := func(client net.Conn) {
		defer client.Close()
		server, err := new(net.Dialer).DialContext(t.Context(), "tcp", broker)
		if err != nil {
			return
		}
		defer server.Close()
		go cancelEachConsumer(client, server)
		_, _ = io.Copy(server, client)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go serve(client)
		}
	}()
	return listener.Addr().String()
}

// cancelEachConsumer passes the server's frames on, and follows each basic.consume-ok with a basic.cancel.
func cancelEachConsumer(client io.Writer, server io.Reader) {
	const methodFrame, noWait, frameEnd = 1, 1, 0xce
	consumeOK, cancel := []byte{0, 60, 0, 21}, []byte{0, 60, 0, 30}
	for {
		header := make([]byte, 7) // It has the frame's kind, its channel and its size.
		if _, err := io.ReadFull(server, header); err != nil {
			return
		}
		size := binary.BigEndian.Uint32(header[3:])
		rest := make([]byte, size+1)
		if _, err := io.ReadFull(server, rest); err != nil {
			return
		}
		frames := slices.Concat(header, rest)
		if tag, found := bytes.CutPrefix(rest[:size], consumeOK); found && header[0] == methodFrame {
			binary.BigEndian.PutUint32(header[3:], size+1)
			frames = slices.Concat(frames, header, cancel, tag, []byte{noWait, frameEnd})
		}
		if _, err := client.Write(frames); err != nil {
			return
		}
	}
}
