-- +goose Up
-- The type of the key's first message, while that waits for a version of the consumer that handles it.
ALTER TABLE millrace_waiting_keys ADD COLUMN needs text COLLATE "C";
CREATE INDEX millrace_waiting_keys_needs ON millrace_waiting_keys (consumer, needs) WHERE needs IS NOT NULL;

-- How far its consumer's markers had been pruned when the message was stored. It is NULL if it had a marker then.
ALTER TABLE millrace_waiting_messages ADD COLUMN horizon timestamptz;
UPDATE millrace_waiting_messages w
SET horizon = coalesce((SELECT horizon FROM millrace_prune_horizons WHERE consumer = w.consumer), '0001-01-01T00:00:00Z')
WHERE NOT EXISTS (SELECT FROM processed_messages WHERE consumer = w.consumer AND message_id = w.event_id);

-- With the consumer first, the planner took this index to find a key's messages, and read all of them.
ALTER TABLE millrace_waiting_messages DROP CONSTRAINT millrace_waiting_messages_consumer_digest_key, ADD UNIQUE (digest, consumer);
