-- +goose Up
ALTER TABLE millrace_dead_letters
    -- The reason without its ids and dates, by which letters are grouped. NULL means the reason as it is.
    ADD COLUMN cause text,
    -- What else it can be looked up by, such as its business key and its ordering key.
    ADD COLUMN names text[],
    -- While an operator's replay runs, no other replay or discard may start.
    ADD COLUMN replaying_until timestamptz;

-- A discarded message stays discarded when it is delivered again. Its body is not kept.
CREATE TABLE millrace_discarded_letters (
    consumer     text NOT NULL,
    digest       bytea NOT NULL,
    letter       bigint NOT NULL,
    message_id   text NOT NULL,
    names        text[],
    reason       text NOT NULL,
    discarded_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, digest)
);
