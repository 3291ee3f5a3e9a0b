// Package rabbitmq is the RabbitMQ backend: a fanout exchange per topic and a
// quorum queue per group. It keeps watermill-amqp's message format and
// topology. The publish and consume loops are its own, because that package's
// handle one message at a time, count an unroutable one as sent, and requeue
// for ever on a header that is not a string.
package rabbitmq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

const (
	defaultHeartbeat = 5 // seconds; either side drops a peer that is silent for about three of these
	dialTimeout      = 5 * time.Second
)

// Server is the backend.
type Server struct {
	backend.Env
	url        backend.URL
	nodes      nodes
	tls        *tls.Config
	competing  bool
	onlyQuorum bool // Every queue that gets this service's events is a quorum queue.
	heartbeat  time.Duration
	prefetch   int

	shared chan *Connection // holds the connection for topology, or nil; empty while in use
	known  knownTopology

	bindings map[string]backend.Binding // by group
	held     sync.Map                   // of *atomic.Int64, by group
	unbound  sync.Map                   // the groups whose former queue this process has unbound
}

// New checks the URL. It does not connect.
func New(u backend.URL, env backend.Env) (backend.Backend, error) {
	s := &Server{
		Env: env, url: u, competing: u.Options.Has("consumers"),
		shared: make(chan *Connection, 1), bindings: map[string]backend.Binding{},
	}
	s.shared <- nil
	if s.competing && u.Options.Get("consumers") != "competing" {
		return nil, errors.New("the option consumers can only be competing")
	}
	s.onlyQuorum = u.Options.Has("queues")
	if s.onlyQuorum && u.Options.Get("queues") != "quorum" {
		return nil, errors.New("the option queues can only be quorum")
	}
	seconds, err := numberOption(u, "heartbeat", defaultHeartbeat, 0, 3600)
	if err != nil {
		return nil, err
	}
	s.heartbeat = time.Duration(seconds) * time.Second
	if s.prefetch, err = numberOption(u, "prefetch", backend.LargestWindow, 1, backend.LargestWindow); err != nil {
		return nil, err
	}
	if s.tls, err = u.TLS("client", "consumers", "heartbeat", "prefetch", "queues", "tls"); err != nil {
		return nil, err
	}
	if u.Options.Has("tls") && (u.Options.Get("tls") != "off" || s.tls != nil) {
		return nil, errors.New("the option tls can only be off, with amqp://")
	}
	if s.nodes.addresses, err = u.Addresses(map[string]string{"amqp": "5672", "amqps": "5671"}[u.Scheme]); err != nil {
		return nil, err
	}
	s.nodes.states = make([]nodeState, len(s.nodes.addresses))
	switch usesWatermill, err := u.UsesWatermill(); {
	case err != nil:
		return nil, err
	case !usesWatermill:
		return s, nil
	case WithWatermill == nil:
		return nil, backend.NotLinked("client=watermill", "rabbitmq/watermill")
	}
	return WithWatermill(s), nil
}

// WithWatermill is nil unless package rabbitmq/watermill is linked.
var WithWatermill func(*Server) backend.Backend

func numberOption(u backend.URL, name string, byDefault, lowest, highest int) (int, error) {
	if !u.Options.Has(name) {
		return byDefault, nil
	}
	n, err := strconv.Atoi(u.Options.Get(name))
	if err != nil || n < lowest || n > highest {
		return 0, fmt.Errorf("the option %s must be a number from %d to %d", name, lowest, highest)
	}
	return n, nil
}

// hangUp gives the broker a moment to take the last acks.
func hangUp(conn *Connection) error { return conn.CloseDeadline(time.Now().Add(time.Second)) }

// onChannel runs call on a new channel of the shared connection.
func (s *Server) onChannel(ctx context.Context, call func(*amqp.Channel) error) error {
	return s.onShared(ctx, func(conn *Connection) error { return conn.withChannel(call) })
}

// onShared runs call on the shared connection. If that goes unanswered it runs it again on the next node.
func (s *Server) onShared(ctx context.Context, call func(*Connection) error) (err error) {
	var conn *Connection
	select {
	case conn = <-s.shared:
		defer func() { s.shared <- conn }()
	case <-ctx.Done():
		return fmt.Errorf("no answer from RabbitMQ: %w", ctx.Err())
	}
	for othersLeft := len(s.nodes.addresses) - 1; ; othersLeft-- {
		if conn == nil || conn.IsClosed() {
			if conn, err = s.dial(ctx); err != nil {
				return err
			}
		}
		attempt, cancel := ctx, func() {}
		if othersLeft > 0 {
			attempt, cancel = context.WithTimeout(ctx, hopAfter)
		}
		err = conn.await(attempt, func() error { return call(conn) })
		cancel()
		if othersLeft == 0 || ctx.Err() != nil || !errors.Is(err, errUnanswered) {
			return err
		}
	}
}

// Ping checks that the broker answers.
func (s *Server) Ping(ctx context.Context) error {
	return s.onChannel(ctx, func(*amqp.Channel) error { return nil })
}

// Close disconnects.
func (s *Server) Close() error {
	if conn := <-s.shared; conn != nil {
		_ = hangUp(conn) // nothing is pending on it
	}
	s.shared <- nil
	return nil
}

const timeoutAdvice = "raise the broker's consumer_timeout, or hold fewer messages with ?prefetch=100"

// Explain adds the step to take to an error from RabbitMQ.
func Explain(err error) error {
	switch {
	case hasCode(err, amqp.AccessRefused):
		return fmt.Errorf("%w: %w; have the exchange and queue created and bound, "+
			"or grant this user the permission", backend.ErrRefused, err)
	case hasCode(err, amqp.PreconditionFailed) && strings.Contains(err.Error(), "message size"):
		return fmt.Errorf("%w: %w", backend.ErrTooLarge, err)
	case hasCode(err, amqp.PreconditionFailed) && strings.Contains(err.Error(), "timed out"):
		return fmt.Errorf("%w; %s", err, timeoutAdvice)
	}
	return err
}

func hasCode(err error, code int) bool {
	reply, ok := errors.AsType[*amqp.Error](err)
	return ok && reply.Code == code
}
