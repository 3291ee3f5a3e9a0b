package pubsub_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
)

// These are AMQP's methods, each as its class and its number.
const (
	channelClose    = 20<<16 | 40
	exchangeDeclare = 40<<16 | 10
	queueDeclareOK  = 50<<16 | 11
	queueBind       = 50<<16 | 20
	queueUnbind     = 50<<16 | 50
	basicConsume    = 60<<16 | 20
	basicPublish    = 60<<16 | 40
	basicDeliver    = 60<<16 | 60
)

// standIn is a proxy that makes the tests' RabbitMQ behave like another server.
type standIn struct {
	url, addr string

	// cutOff makes it a node of RabbitMQ 4.2 that has lost the others. Such a node takes logins, sends heartbeats
	// and answers what it can read, with no messages in any queue. A channel that asks for more is never answered.
	cutOff atomic.Bool

	// rewords makes it LavinMQ, which does not say what differs about an exchange.
	rewords atomic.Bool

	binds, looks atomic.Int64
}

func newStandIn(t *testing.T) *standIn {
	u, err := url.Parse(testenv.URL(t, "rabbitmq"))
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	target := u.Host
	u.Host = listener.Addr().String()
	s := &standIn{url: u.String(), addr: u.Host}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go s.serve(client, target)
		}
	}()
	return s
}

// beforeTheServer returns a URL with two hosts.
func (s *standIn) beforeTheServer(t *testing.T) string {
	return strings.Replace(testenv.URL(t, "rabbitmq"), "@", "@"+s.addr+",", 1)
}

func (s *standIn) serve(client net.Conn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer server.Close()
	if _, err := io.CopyN(server, client, int64(len("AMQP0091"))); err != nil {
		return
	}
	go passFrames(server, client, s.answer)
	passFrames(client, server, s.request)
}

// passFrames lets edit change each method's arguments. If it returns false, nothing more of that channel is passed on.
func passFrames(from, to net.Conn, edit func(method uint32, arguments []byte) bool) {
	defer to.Close()
	stuck := map[uint16]bool{}
	for {
		head := make([]byte, 7)
		if _, err := io.ReadFull(from, head); err != nil {
			return
		}
		body := make([]byte, binary.BigEndian.Uint32(head[3:])+1)
		if _, err := io.ReadFull(from, body); err != nil {
			return
		}
		channel := binary.BigEndian.Uint16(head[1:])
		if isMethod := head[0] == 1; isMethod && !edit(binary.BigEndian.Uint32(body), body[4:len(body)-1]) {
			stuck[channel] = true
		}
		if !stuck[channel] {
			_, _ = to.Write(append(head, body...))
		}
	}
}

func (s *standIn) request(method uint32, _ []byte) bool {
	switch method {
	case exchangeDeclare:
		s.looks.Add(1)
	case queueBind:
		s.binds.Add(1)
		return !s.cutOff.Load()
	case queueUnbind, basicConsume, basicPublish:
		return !s.cutOff.Load()
	}
	return true
}

func (s *standIn) answer(method uint32, arguments []byte) bool {
	switch {
	case method == queueDeclareOK && s.cutOff.Load():
		clear(arguments[len(arguments)-8:][:4])
	case method == channelClose && s.rewords.Load() && bytes.Contains(arguments, []byte("inequivalent")):
		text := arguments[3 : len(arguments)-4]
		copy(text, "PRECONDITION_FAILED - Existing exchange declared with other arguments"+strings.Repeat(" ", len(text)))
	}
	return method != basicDeliver || !s.cutOff.Load()
}

func administrator(t *testing.T) *amqp.Channel {
	conn, err := amqp.Dial(testenv.URL(t, "rabbitmq"))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	return channel
}

func TestAnExchangeIsNotTakenForAFanoutWhateverItsServerSays(t *testing.T) {
	t.Parallel()
	alternate := amqp.Table{"alternate-exchange": "elsewhere"}
	for name, c := range map[string]struct {
		rewords       bool
		topic, kind   string
		arguments     amqp.Table
		keepsFilter   bool
		refusesAQueue bool
	}{
		"other words":                 {rewords: true, kind: "topic", keepsFilter: true},
		"other words, direct":         {rewords: true, kind: "direct", keepsFilter: true, refusesAQueue: true},
		"other words, with arguments": {rewords: true, kind: "topic", arguments: alternate, keepsFilter: true, refusesAQueue: true},
		"words that are cut short":    {topic: strings.Repeat("x", 200), kind: "topic", keepsFilter: true},
		"a fanout with arguments":     {kind: "fanout", arguments: alternate},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, owner := newStandIn(t), administrator(t)
			server.rewords.Store(c.rewords)
			service, topic := connect(t, server.url), "t"+c.topic
			require.NoError(t, owner.ExchangeDeclare(service.prefix+topic, c.kind, true, false, false, false, c.arguments))
			_, err := owner.QueueDeclare(service.prefix+"filtered", true, false, false, false, nil)
			require.NoError(t, err)
			require.NoError(t, owner.QueueBind(service.prefix+"filtered", "wanted", service.prefix+topic, false, nil))

			require.NoError(t, service.Declare(t.Context(), topic, "filtered"))
			assert.Equal(t, c.keepsFilter, server.binds.Load() == 0)
			err = service.Declare(t.Context(), topic, "new")
			if c.refusesAQueue {
				require.ErrorIs(t, err, backend.ErrRefused)
			} else {
				require.NoError(t, err)
			}
		})
	}
}

func TestANodeThatIsCutOffIsPassedOver(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]string{"default": "heartbeat=5", "watermill": "client=watermill"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first := newStandIn(t)
			c := connect(t, testenv.WithOption(first.beforeTheServer(t), option), "t")
			messages, _ := c.subscribe("t")
			require.NoError(t, c.Publish("t", keyed("before", "a")))
			testenv.Receive(t, messages).Ack()

			first.cutOff.Store(true)
			testenv.Await(t, func() error { return c.Publish("t", keyed("after", "b")) })
			assert.Equal(t, "after", testenv.Receive(t, messages).UUID)
		})
	}
}

func TestANodeThatIsCutOffGivesNoBacklog(t *testing.T) {
	t.Parallel()
	first := newStandIn(t)
	alone, withAnother := connect(t, first.url, "t"), connect(t, first.beforeTheServer(t), "t")
	require.NoError(t, alone.Publish("t", keyed("1", "key")))
	require.NoError(t, withAnother.Publish("t", keyed("1", "key")))
	first.cutOff.Store(true)
	defer first.cutOff.Store(false)

	backlog, err := withAnother.Backlog(t.Context(), "t", withAnother.prefix+"t")
	require.NoError(t, err)
	assert.EqualValues(t, 1, backlog)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err = alone.Backlog(ctx, "t", alone.prefix+"t")
	require.Error(t, err)
}

func TestAnIdleConsumerDoesNotBindAgainAndABusyOneDoes(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]string{"default": "heartbeat=5", "watermill": "client=watermill"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, owner := newStandIn(t), administrator(t)
			c := connect(t, testenv.WithOption(server.url, option), "t")
			awaitLooks := func(n int64) {
				want := server.looks.Load() + n
				require.Eventually(t, func() bool { return server.looks.Load() >= want }, testenv.Patience, 20*time.Millisecond)
			}
			messages, _ := c.subscribe("t")
			awaitLooks(2)
			before := server.binds.Load()
			awaitLooks(3)
			require.Equal(t, before, server.binds.Load())

			exchange, queue := c.prefix+"t", c.prefix+c.prefix+"t"
			require.NoError(t, owner.Publish(exchange, "", false, false, amqp.Publishing{}))
			last := testenv.Receive(t, messages)
			require.NoError(t, owner.QueueUnbind(queue, "#", exchange, nil))
			last.Ack()
			awaitLooks(4)
			require.NoError(t, owner.Publish(exchange, "", false, false, amqp.Publishing{}))
			testenv.Receive(t, messages).Ack()
		})
	}
}
