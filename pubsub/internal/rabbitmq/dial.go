package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// dial connects to the first host that answers, beginning at the preferred one.
func (s *Server) dial(ctx context.Context) (*Connection, error) {
	return s.DialWith(ctx, amqp.DialConfig)
}

type dialFunc = func(uri string, cfg amqp.Config) (*amqp.Connection, error)

// DialWith is dial for a client that makes its own connections.
func (s *Server) DialWith(ctx context.Context, dial dialFunc) (_ *Connection, err error) {
	var conn *amqp.Connection
	var tried time.Time
	var first *atomic.Int32
	preferred := int(s.nodes.preferred.Load())
	for n := range s.nodes.addresses {
		at := place{&s.nodes, (preferred + n) % len(s.nodes.addresses)}
		heard := new(atomic.Int32)
		tried, first = time.Now(), heard
		conn, err = dial(s.url.Scheme+"://"+s.nodes.addresses[at.index], amqp.Config{
			SASL: []amqp.Authentication{&amqp.PlainAuth{
				Username: cmp.Or(s.url.User, "guest"),
				Password: cmp.Or(s.url.Password, "guest"),
			}},
			Vhost:           cmp.Or(s.url.Path, "/"),
			Heartbeat:       s.heartbeat,
			TLSClientConfig: s.tls.Clone(),
			Dial: func(network, address string) (net.Conn, error) {
				dialer := net.Dialer{Timeout: dialTimeout, Control: s.keepPasswordPrivate}
				socket, err := dialer.DialContext(ctx, network, address)
				if err != nil {
					return nil, err
				}
				return overheard{socket, heard}, socket.SetDeadline(time.Now().Add(dialTimeout)) // for the handshake
			},
		})
		if err == nil {
			return &Connection{Connection: conn, place: at}, nil
		}
		at.passOver()
		if ctx.Err() != nil {
			break
		}
	}
	switch {
	case errors.Is(err, errCleartext):
		return nil, fmt.Errorf("%w: %w", backend.ErrRefused, err)
	case time.Since(tried) >= dialTimeout && !errors.As(err, new(*net.OpError)):
		// The client reports a handshake that timed out as whichever step it was at.
		return nil, s.url.Explain(fmt.Errorf("log in: %w", os.ErrDeadlineExceeded))
	case errors.Is(err, amqp.ErrCredentials), errors.Is(err, amqp.ErrVhost), hasCode(err, amqp.NotAllowed):
		// The client also reports a connection that was cut mid-handshake this way.
		return nil, fmt.Errorf("%w: %w; check the user, the password and the virtual host (the URL's path)",
			backend.ErrRefused, err)
	case !wasCut(err):
		return nil, s.url.Explain(err)
	case s.tls == nil && first.Load() == tlsAlert:
		return nil, fmt.Errorf("%w; the broker wants TLS (amqps://)", err)
	case s.tls != nil && first.Load() != 0:
		return nil, fmt.Errorf("%w; the broker may want a client certificate: "+
			"add ?cert=/path/to/cert.pem&key=/path/to/key.pem", err)
	}
	return nil, fmt.Errorf("%w; the connection was cut: check that the broker is running, and what lies between", err)
}

// wasCut has several forms, which depend on whether the client's reader or its writer notices first.
func wasCut(err error) bool {
	return hasCode(err, amqp.FrameError) || errors.Is(err, amqp.ErrClosed) || errors.Is(err, net.ErrClosed) ||
		errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// tlsAlert begins what a server that speaks TLS answers to anything else.
const tlsAlert = 21

// overheard keeps the first byte that the server has sent.
type overheard struct {
	net.Conn
	first *atomic.Int32
}

func (o overheard) Read(buffer []byte) (int, error) {
	n, err := o.Conn.Read(buffer)
	if n > 0 {
		o.first.CompareAndSwap(0, int32(buffer[0]))
	}
	return n, err
}
