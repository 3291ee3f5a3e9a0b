-- +goose Up
CREATE TABLE processed_messages (
    consumer     text COLLATE "C" NOT NULL,
    message_id   text COLLATE "C" NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT now(),
    -- The latest date that any copy carried; NULL if none did.
    occurred_at  timestamptz,
    -- A hash of the content; 0 if unknown.
    fingerprint  bigint NOT NULL DEFAULT 0,
    -- Set under a business key, which a producer may repeat at any time.
    forever      boolean NOT NULL DEFAULT false,
    -- This constraint is the guarantee: of two racing inserts, one waits and loses.
    -- The id comes first, since it settles almost every comparison in the index.
    PRIMARY KEY (message_id, consumer)
);
CREATE INDEX millrace_processed_messages_age ON processed_messages (greatest(processed_at, occurred_at)) WHERE NOT forever;

-- The latest date among each consumer's pruned markers.
CREATE TABLE millrace_prune_horizons (
    consumer text COLLATE "C" PRIMARY KEY,
    horizon  timestamptz NOT NULL
);

CREATE TABLE millrace_idempotency_keys (
    key         text COLLATE "C" PRIMARY KEY,
    fingerprint bytea NOT NULL,
    status      integer NOT NULL,
    headers     json NOT NULL,
    body        bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX millrace_idempotency_keys_age ON millrace_idempotency_keys (created_at);
