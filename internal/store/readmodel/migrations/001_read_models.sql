-- +goose Up
-- A consumer has a row here once it has been rebuilt.
CREATE TABLE millrace_consumer_rebuilds (
    consumer      text COLLATE "C" PRIMARY KEY,
    -- What the code called it then, which differs after a rename.
    present_name  text COLLATE "C" NOT NULL,
    -- When its read model was last emptied. Its markers from before then do not count.
    reset_at      timestamptz NOT NULL,
    -- The topic has not been read to its end. Meanwhile the replicas leave the consumer alone.
    unfinished    boolean NOT NULL,
    -- The rebuild keeps this a few seconds ahead while it runs, and then while the replicas catch up.
    running_until timestamptz NOT NULL
);
