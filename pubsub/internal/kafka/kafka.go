// Package kafka is the Kafka backend. It keeps watermill-kafka's message format.
// The publish and consume loops are its own, because that package's handle one
// message at a time. Its client is franz-go, because sarama decompresses a whole
// fetch at once, however large that makes it, and does not notice a truncated log.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

// Cluster is the backend. The packages that add to it use what it exports.
type Cluster struct {
	backend.Env
	URL        backend.URL
	Addresses  []string
	options    []kgo.Opt
	Partitions int32 // of a topic that is created
	Timeouts   Timeouts

	entered sync.Map // the groups that this process has joined

	mu     sync.Mutex
	shared *kgo.Client // for admin; nil until needed, and after a network error
}

// New checks the URL. It does not connect.
func New(u backend.URL, env backend.Env) (backend.Backend, error) {
	partitions, err := strconv.ParseInt(cmp.Or(u.Options.Get("partitions"), "4"), 10, 16)
	if err != nil || partitions < 1 {
		return nil, errors.New("the option partitions must be a number from 1 to 32767")
	}
	c := &Cluster{Env: env, URL: u, Partitions: int32(partitions)}
	if c.Timeouts, err = timeoutsFor(u); err != nil {
		return nil, err
	}
	if c.Addresses, err = u.Addresses("9092"); err != nil {
		return nil, err
	}
	if c.options, err = clientOptions(u, c.Timeouts); err != nil {
		return nil, err
	}
	switch usesWatermill, err := u.UsesWatermill(); {
	case err != nil:
		return nil, err
	case !usesWatermill:
		return c, nil
	case WithWatermill == nil:
		return nil, backend.NotLinked("client=watermill", "kafka/watermill")
	}
	return WithWatermill(c), nil
}

// Default returns the backend on the default client, also from one that embeds it.
func (c *Cluster) Default() *Cluster { return c }

// WithWatermill is nil unless package kafka/watermill is linked.
var WithWatermill func(*Cluster) backend.Backend

// NewClient returns a client that starts from a host which has just answered. One that answered earlier may be dead.
func (c *Cluster) NewClient(ctx context.Context, options ...kgo.Opt) (*kgo.Client, error) {
	probe, err := c.firstToAnswer(ctx)
	if err != nil {
		return nil, c.Explain(err)
	}
	defer probe.Close()
	seed := kgo.SeedBrokers(probe.OptValue(kgo.SeedBrokers).([]string)...)
	return kgo.NewClient(slices.Concat(c.options, options, []kgo.Opt{seed})...)
}

func (c *Cluster) sharedClient(ctx context.Context) (*kgo.Client, error) {
	c.mu.Lock()
	client := c.shared
	c.mu.Unlock()
	if client != nil {
		return client, nil
	}
	client, err := c.firstToAnswer(ctx)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.shared == nil {
		c.shared = client
	} else {
		go client.Close() // Another caller was quicker.
	}
	return c.shared, nil
}

// firstToAnswer asks all of the URL's hosts at once, so that a silent one costs no time.
func (c *Cluster) firstToAnswer(ctx context.Context) (*kgo.Client, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answered := make(chan *kgo.Client)
	failed := make(chan error, len(c.Addresses))
	for _, address := range c.Addresses {
		client, err := kgo.NewClient(append(slices.Clip(c.options), kgo.SeedBrokers(address))...)
		if err != nil {
			return nil, err
		}
		go func() {
			err := client.Ping(ctx)
			if err == nil {
				select {
				case answered <- client:
					return
				case <-ctx.Done():
					err = ctx.Err()
				}
			}
			failed <- err
			client.Close()
		}()
	}
	var errs []error
	for range c.Addresses {
		select {
		case client := <-answered:
			return client, nil
		case err := <-failed:
			errs = append(errs, err)
		}
	}
	return nil, errors.Join(errs...)
}

// Admin runs call on the shared client. If Kafka does not answer, the next call starts from the URL again.
func (c *Cluster) Admin(ctx context.Context, call func(*kgo.Client) error) error {
	client, err := c.sharedClient(ctx)
	if err == nil {
		err = call(client)
	}
	answered := errors.As(err, new(*kerr.Error)) || errors.Is(err, backend.ErrRefused) || errors.Is(err, ErrNotAlone)
	if err != nil && !answered && !errors.Is(err, context.Canceled) {
		c.disconnect(client)
	}
	return c.Explain(err)
}

func (c *Cluster) disconnect(client *kgo.Client) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if client != nil && client == c.shared {
		c.shared = nil
		go client.Close()
	}
}

// Ping checks that the broker answers.
func (c *Cluster) Ping(ctx context.Context) error {
	return c.Admin(ctx, func(client *kgo.Client) error { return client.Ping(ctx) })
}

// Close disconnects.
func (c *Cluster) Close() error {
	c.mu.Lock()
	client := c.shared
	c.mu.Unlock()
	c.disconnect(client)
	return nil
}

// Explain adds the step to take to an error from Kafka.
func (c *Cluster) Explain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer from Kafka: %w", err)
	}
	if err != nil && strings.Contains(err.Error(), "tls alert record") {
		return fmt.Errorf("%w: this port speaks TLS: try kafkas://", backend.ErrRefused)
	}
	switch code, _ := errors.AsType[*kerr.Error](err); code {
	case kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism, kerr.IllegalSaslState:
		return fmt.Errorf("%w: %w; check the user, the password and the option sasl",
			backend.ErrRefused, err)
	case kerr.TopicAuthorizationFailed, kerr.ClusterAuthorizationFailed, kerr.GroupAuthorizationFailed,
		kerr.PolicyViolation:
		return fmt.Errorf("%w: %w; have the topic created, and grant this user Describe, Read and Write on it "+
			"and Read on the group", backend.ErrRefused, err)
	case kerr.InvalidTopicException:
		return fmt.Errorf("%w: %w; Kafka's names have up to 249 letters, digits, dots, dashes and underscores",
			backend.ErrRefused, err)
	case kerr.InconsistentGroupProtocol:
		return fmt.Errorf("%w; have the group's other members offer the assignor range, roundrobin or sticky, or stop them", err)
	case kerr.FencedInstanceID:
		return fmt.Errorf("%w; give each replica an instance_id of its own", err)
	case kerr.MessageTooLarge, kerr.RecordListTooLarge:
		return fmt.Errorf("%w: %w", backend.ErrTooLarge, err)
	default:
		return c.URL.Explain(err)
	}
}
