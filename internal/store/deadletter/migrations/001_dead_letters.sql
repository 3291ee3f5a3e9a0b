-- +goose Up
CREATE TABLE millrace_dead_letters (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer   text NOT NULL,
    -- For people: cleaned and cut short. Replay reads the id from headers and body.
    message_id text NOT NULL DEFAULT '',
    -- A hash of the exact id and body, so a redelivery finds its row.
    digest     bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()),
    headers    text NOT NULL DEFAULT '', -- URL-encoded
    body       bytea NOT NULL DEFAULT '',
    reason     text NOT NULL,
    attempts   integer NOT NULL DEFAULT 1,
    -- How often it was parked: redeliveries, identical copies and failed replays.
    times      integer NOT NULL DEFAULT 1,
    parked_at  timestamptz NOT NULL DEFAULT now(),
    UNIQUE (consumer, digest)
);
