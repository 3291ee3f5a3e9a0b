-- +goose Up
-- The event types that each consumer has lately acked without a handler.
CREATE UNLOGGED TABLE millrace_consumer_ignored (
    consumer text NOT NULL,
    type     text NOT NULL,
    seen_at  timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, type)
);
