-- +goose Up
CREATE TABLE millrace_outbox (
    -- Drawn last in a transaction, after its business locks, so it orders a key's rows.
    id         bigint GENERATED ALWAYS AS IDENTITY,
    topic      text COLLATE "C" NOT NULL,
    headers    text NOT NULL, -- URL-encoded, with the event id and ordering key
    payload    bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    last_error text,
    -- By topic first, so that a blocked topic's rows cost the others nothing.
    PRIMARY KEY (topic, id)
) WITH (
    -- Every row dies young. Truncating would lock out the handlers.
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false
);
