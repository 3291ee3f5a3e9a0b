package rabbitmq

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/backend"
)

// Nothing is dialled: the addresses are only text.
func TestAPasswordInPlainTextStaysOnPrivateNetworks(t *testing.T) {
	const public = "203.0.113.7:5672"
	for _, c := range []struct {
		url, address string
		want         error
	}{
		{"amqp://u:p@h", public, errCleartext},
		{"amqp://u:p@h", "[2001:db8::7]:5672", errCleartext},
		{"amqp://u:p@h", "127.0.0.1:5672", nil},
		{"amqp://u:p@h", "172.18.0.2:5672", nil},
		{"amqp://u:p@h", "100.64.0.2:5672", nil},
		{"amqp://u:p@h", "[fd00::2]:5672", nil},
		{"amqp://h", public, nil},
		{"amqps://u:p@h", public, nil},
		{"amqp://u:p@h?tls=off", public, nil},
	} {
		u, err := backend.ParseURL(c.url)
		require.NoError(t, err)
		s, err := New(u, backend.Env{})
		require.NoError(t, err)
		assert.Equal(t, c.want, s.(*Server).keepPasswordPrivate("tcp", c.address, nil), c.url+" "+c.address)
	}
}
