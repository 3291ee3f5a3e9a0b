-- +goose Up
-- These are the tables of package idempotency. The block makes the file one statement, which is applied whole and only once.
-- IF NOT EXISTS is for a database that was taken over from an earlier release.
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_markers') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- A marker says that a consumer has applied a message. It commits with that message's effect.
CREATE TABLE IF NOT EXISTS processed_messages (
    consumer     text COLLATE "C" NOT NULL,
    message_id   text COLLATE "C" NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT now(),
    -- The latest date that any copy carried; NULL if none did.
    occurred_at  timestamptz,
    -- A hash of the content; 0 if unknown.
    fingerprint  bigint NOT NULL DEFAULT 0,
    -- Set under a business key or a webhook's id, which a producer may repeat at any time.
    forever      boolean NOT NULL DEFAULT false,
    -- Another id by which the message may be looked for, such as the event id of a marker under a business key.
    -- It and the key are empty if there is none, since a row with any NULL is eight bytes longer. Older rows have NULL.
    alias        text COLLATE "C",
    -- The way in which the id was read from the message; NULL if unknown.
    format       text COLLATE "C",
    -- A hash of each field of the content, for when a deploy has changed what the fingerprint covers.
    fields       bytea,
    -- These two are for lookups, and decide nothing. An empty correlation id stands for the event's own id.
    key          text COLLATE "C",
    correlation  text COLLATE "C",
    -- This constraint is the guarantee: of two racing inserts, one waits and loses.
    -- The id comes first, since it settles almost every comparison in the index.
    PRIMARY KEY (message_id, consumer)
);

-- The latest date among each consumer's pruned markers.
CREATE TABLE IF NOT EXISTS millrace_prune_horizons (
    consumer text COLLATE "C" PRIMARY KEY,
    horizon  timestamptz NOT NULL
);

-- A volatile function runs its statements in snapshots of their own. So the statement that
-- inserts a marker can call this afterwards, and see a horizon that was committed meanwhile.
CREATE FUNCTION millrace_prune_horizon(text) RETURNS timestamptz LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT horizon FROM millrace_prune_horizons WHERE consumer = $1 COLLATE "C");
END $$;

-- This table is always empty. A transaction inserts a row and deletes it at once, and another that inserts the
-- same row waits until the first has ended. Advisory locks would do that too, but the server has room for only a few thousand.
CREATE UNLOGGED TABLE millrace_event_locks (id bigint PRIMARY KEY)
    WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- The answer that was given to each request with an Idempotency-Key. It commits with that request's effect.
CREATE TABLE IF NOT EXISTS millrace_idempotency_keys (
    key         text COLLATE "C" PRIMARY KEY,
    fingerprint bytea NOT NULL,
    status      integer NOT NULL,
    headers     json NOT NULL,
    body        bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    -- A hash of what showed who made the request; NULL if unknown.
    credentials bytea
);
CREATE INDEX IF NOT EXISTS millrace_idempotency_keys_age ON millrace_idempotency_keys (created_at);

END $migration$;
-- +goose StatementEnd
