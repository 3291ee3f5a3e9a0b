-- +goose Up
-- A timer is an outbox row that is not due yet.
CREATE TABLE millrace_timers (
    name    text COLLATE "C" PRIMARY KEY,
    due_at  timestamptz NOT NULL,
    topic   text COLLATE "C" NOT NULL,
    headers text NOT NULL,
    payload bytea NOT NULL
);
CREATE INDEX millrace_timers_due ON millrace_timers (due_at);
