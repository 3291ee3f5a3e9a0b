-- +goose Up
-- Each starting replica records here what each of its consumers is. A row is one version of one consumer.
CREATE TABLE millrace_consumer_versions (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Its first name, which its markers have.
    consumer   text COLLATE "C" NOT NULL,
    -- These are empty for a consumer that only its markers tell of.
    service    text NOT NULL DEFAULT '',
    topic      text NOT NULL DEFAULT '',
    cron       text NOT NULL DEFAULT '',
    handlers   jsonb NOT NULL DEFAULT '[]',
    -- When this version was last deployed.
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- An operator has said that this version is over. It is kept so that a rollback to it is recognised.
    retired    boolean NOT NULL DEFAULT false
);

-- What any build has declared that it sends.
CREATE TABLE millrace_consumer_emits (
    service text NOT NULL,
    topic   text NOT NULL,
    type    text NOT NULL,
    PRIMARY KEY (service, topic, type)
);

-- The markers of a webhook have a space in their consumer.
INSERT INTO millrace_consumer_versions (consumer)
SELECT consumer FROM processed_messages WHERE strpos(consumer, ' ') = 0
UNION SELECT consumer FROM millrace_prune_horizons WHERE strpos(consumer, ' ') = 0;
