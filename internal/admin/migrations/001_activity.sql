-- +goose Up
-- The last hour's outcomes, summed over the replicas, for status and the
-- console. Unlogged: a crash may lose them.
CREATE UNLOGGED TABLE millrace_consumer_activity (
    at       timestamptz NOT NULL DEFAULT now(),
    consumer text NOT NULL,
    outcome  text NOT NULL,
    count    bigint NOT NULL
);
CREATE INDEX millrace_consumer_activity_at ON millrace_consumer_activity (at);
