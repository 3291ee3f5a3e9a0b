// Package kafka is the Kafka backend. It keeps watermill-kafka's message format
// and its client, sarama. The publish and consume loops are its own, because
// that package's handle one message at a time.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"

	"github.com/IBM/sarama"

	"example.com/millrace/pubsub/backend"
)

type cluster struct {
	url        backend.URL
	addresses  []string
	config     *sarama.Config
	partitions int32
	log        *slog.Logger

	mu     sync.Mutex
	client sarama.Client // for admin; nil until needed, and after an error
}

// New checks the URL. It does not connect.
func New(u backend.URL, log *slog.Logger) (backend.Backend, error) {
	partitions, err := strconv.ParseInt(cmp.Or(u.Options.Get("partitions"), "4"), 10, 16)
	if err != nil || partitions < 1 {
		return nil, errors.New("the option partitions must be a number from 1 to 32767")
	}
	c := &cluster{url: u, partitions: int32(partitions), log: log}
	if c.addresses, err = u.Addresses("9092"); err != nil {
		return nil, err
	}
	if c.config, err = configure(u); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *cluster) Declare(ctx context.Context, topic, _ string) error {
	return c.admin(ctx, func(_ sarama.Client, admin sarama.ClusterAdmin) error {
		found, err := admin.DescribeTopics([]string{topic})
		if err != nil {
			return err
		}
		if len(found) == 1 && errors.Is(found[0].Err, sarama.ErrNoError) {
			return nil
		}
		// -1 is the cluster's default.replication.factor.
		err = admin.CreateTopic(topic, &sarama.TopicDetail{NumPartitions: c.partitions, ReplicationFactor: -1}, false)
		if err != nil && !errors.Is(err, sarama.ErrTopicAlreadyExists) {
			return fmt.Errorf("create the topic %s: %w", topic, err)
		}
		return nil
	})
}

func (c *cluster) Backlog(ctx context.Context, topic, group string) (int64, error) {
	var backlog int64
	err := c.admin(ctx, func(client sarama.Client, admin sarama.ClusterAdmin) error {
		partitions, err := client.Partitions(topic)
		if err != nil {
			return err
		}
		committed, err := admin.ListConsumerGroupOffsets(group, map[string][]int32{topic: partitions})
		if errors.Is(err, sarama.ErrGroupIDNotFound) { // it has yet to start
			committed = &sarama.OffsetFetchResponse{}
		} else if err != nil {
			return err
		}
		for _, partition := range partitions {
			from, fromErr := client.GetOffset(topic, partition, sarama.OffsetOldest)
			to, toErr := client.GetOffset(topic, partition, sarama.OffsetNewest)
			if err := cmp.Or(fromErr, toErr); err != nil {
				return err
			}
			if block := committed.GetBlock(topic, partition); block != nil {
				from = max(from, block.Offset)
			}
			backlog += max(to-from, 0)
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return backlog, nil
}

func (c *cluster) Delete(ctx context.Context, topic string, groups []string) error {
	return c.admin(ctx, func(_ sarama.Client, admin sarama.ClusterAdmin) error {
		for _, group := range groups {
			_ = admin.DeleteConsumerGroup(group) // one that still has a member expires by itself
		}
		return admin.DeleteTopic(topic)
	})
}

func (c *cluster) Ping(ctx context.Context) error {
	return c.admin(ctx, func(_ sarama.Client, admin sarama.ClusterAdmin) error {
		_, _, err := admin.DescribeCluster()
		return err
	})
}

// Close does not wait: a call on a silent connection may hold the lock.
func (c *cluster) Close() error {
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.disconnect()
	}()
	return nil
}

func (c *cluster) disconnect() {
	if c.client != nil {
		go c.client.Close()
		c.client = nil
	}
}

// admin runs call on the shared connection. sarama takes no context, so when
// ctx ends the call is left to its own timeouts.
func (c *cluster) admin(ctx context.Context, call func(sarama.Client, sarama.ClusterAdmin) error) error {
	done := make(chan error, 1)
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		err := ctx.Err()
		if err != nil {
			return
		}
		if c.client == nil {
			config := *c.config
			config.Metadata.Full = true // or the client would not learn which broker is the controller
			c.client, err = sarama.NewClient(c.addresses, &config)
		}
		var admin sarama.ClusterAdmin
		if err == nil {
			admin, err = sarama.NewClusterAdminFromClient(c.client)
		}
		if err == nil {
			err = call(c.client, admin)
		}
		if err != nil {
			c.disconnect()
		}
		done <- err
	}()
	select {
	case err := <-done:
		return c.explain(err)
	case <-ctx.Done():
		return fmt.Errorf("no answer from Kafka: %w", ctx.Err())
	}
}

func (c *cluster) explain(err error) error {
	switch code, _ := errors.AsType[sarama.KError](err); code {
	case sarama.ErrSASLAuthenticationFailed, sarama.ErrUnsupportedSASLMechanism, sarama.ErrIllegalSASLState:
		return fmt.Errorf("%w: %w; check the user, the password and ?sasl=plain, scram-sha-256 or scram-sha-512", backend.ErrRefused, err)
	case sarama.ErrTopicAuthorizationFailed, sarama.ErrClusterAuthorizationFailed, sarama.ErrGroupAuthorizationFailed, sarama.ErrPolicyViolation:
		return fmt.Errorf("%w: %w; have the topic created, and grant this user Describe, Read and Write on it and Read on the group", backend.ErrRefused, err)
	case sarama.ErrMessageSizeTooLarge, sarama.ErrMessageSetSizeTooLarge:
		return fmt.Errorf("%w: %w", backend.ErrTooLarge, err)
	default:
		return c.url.Explain(err)
	}
}
