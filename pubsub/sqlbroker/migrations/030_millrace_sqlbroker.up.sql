-- +goose Up
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_sqlbroker') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- Publishing updates the topic's row, so a topic's inserts commit one after
-- another and positions have no gaps. Nothing depends on transaction ids, which
-- a restore into another cluster would change.
CREATE TABLE IF NOT EXISTS millrace_broker_topics (
    topic text COLLATE "C" PRIMARY KEY,
    head  bigint NOT NULL DEFAULT 0
);

CREATE TABLE IF NOT EXISTS millrace_broker_messages (
    topic        text COLLATE "C" NOT NULL,
    position     bigint NOT NULL,
    headers      text NOT NULL,
    body         bytea NOT NULL,
    published_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (topic, position)
);

-- Where each group stands. The replica that holds a row's lease is that group's active consumer.
CREATE TABLE IF NOT EXISTS millrace_broker_offsets (
    topic          text COLLATE "C" NOT NULL,
    consumer_group text NOT NULL,
    position       bigint NOT NULL DEFAULT 0,
    holder         text,
    held_until     timestamptz,
    PRIMARY KEY (topic, consumer_group)
);

END $migration$;
-- +goose StatementEnd
