-- +goose Up
-- The TOPIC_PREFIX of the one environment that uses this schema.
CREATE TABLE millrace_broker_prefix (
    prefix   text NOT NULL,
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row)
);

-- Where each Kafka group last stood. It is read only once Kafka has forgotten, to tell what was lost.
CREATE TABLE millrace_broker_positions (
    cluster        text NOT NULL,
    topic          text NOT NULL,
    consumer_group text NOT NULL,
    partition      integer NOT NULL,
    topic_id       text NOT NULL,
    position       bigint NOT NULL, -- -1 until the first commit
    PRIMARY KEY (cluster, topic, consumer_group, partition)
);

-- The RabbitMQ queues that have been consumed from, so that one which goes missing is known to be a loss.
CREATE TABLE millrace_broker_queues (
    broker    text NOT NULL,
    queue     text NOT NULL,
    took_over boolean NOT NULL, -- from the queue of the same name without the prefix
    PRIMARY KEY (broker, queue)
);
