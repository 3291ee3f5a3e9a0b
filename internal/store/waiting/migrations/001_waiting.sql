-- +goose Up
-- An ordering key has a row here for as long as any of its messages waits.
CREATE TABLE millrace_waiting_keys (
    consumer text COLLATE "C" NOT NULL,
    key      text COLLATE "C" NOT NULL,
    since    timestamptz NOT NULL DEFAULT now(),
    -- When its first message runs next. While a replica runs the key, this is when its lease ends.
    due_at   timestamptz NOT NULL,
    -- Names the replica's turn at the key, and is NULL between turns.
    lease    text,
    cause    text NOT NULL DEFAULT '',
    -- The cause is an outage, and not a wait that the handler asked for.
    outage   boolean NOT NULL DEFAULT false,
    -- The parked message that holds the key. Replaying or discarding it lets the key go.
    held_by  bigint REFERENCES millrace_dead_letters ON DELETE SET NULL,
    PRIMARY KEY (consumer, key)
);
CREATE INDEX millrace_waiting_keys_due ON millrace_waiting_keys (consumer, due_at) WHERE held_by IS NULL;
CREATE INDEX millrace_waiting_keys_held ON millrace_waiting_keys (held_by) WHERE held_by IS NOT NULL;

-- These have been acked, so this is their only copy.
CREATE TABLE millrace_waiting_messages (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer      text COLLATE "C" NOT NULL,
    key           text COLLATE "C" NOT NULL,
    -- As in millrace_dead_letters, so that a redelivery finds its row.
    digest        bytea NOT NULL,
    -- These two are for lookups.
    event_id      text COLLATE "C" NOT NULL,
    business_key  text COLLATE "C",
    headers       text NOT NULL,
    body          bytea NOT NULL,
    stored_at     timestamptz NOT NULL DEFAULT now(),
    attempts      integer NOT NULL DEFAULT 0,
    -- NULL until it has failed, which a message behind another has not.
    failing_since timestamptz,
    UNIQUE (consumer, digest)
);
CREATE INDEX millrace_waiting_messages_order ON millrace_waiting_messages (consumer, key, id);
CREATE INDEX millrace_waiting_messages_event ON millrace_waiting_messages (event_id);
CREATE INDEX millrace_waiting_messages_business ON millrace_waiting_messages (business_key) WHERE business_key IS NOT NULL;

CREATE TABLE millrace_paused_consumers (
    consumer text PRIMARY KEY,
    since    timestamptz NOT NULL DEFAULT now()
);

-- The last tick of each schedule that has been given to its consumer.
CREATE TABLE millrace_cron_ticks (
    consumer text PRIMARY KEY,
    tick     timestamptz NOT NULL
);
