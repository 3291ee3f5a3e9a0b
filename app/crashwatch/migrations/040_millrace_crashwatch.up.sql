-- +goose Up
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_crashwatch') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- After several crashes, a message has a row here while it runs. One that is left
-- was running when a process died. Unlogged, because losing it only delays the verdict.
CREATE UNLOGGED TABLE IF NOT EXISTS millrace_suspects (
    consumer   text NOT NULL,
    digest     bytea NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    -- Where that process's Go runtime would have written why it died.
    crash_file text NOT NULL,
    alone      boolean NOT NULL DEFAULT false,
    -- The process outlived the message's first moment.
    outlived   boolean NOT NULL DEFAULT false,
    -- The process's memory grew fast.
    grew       boolean NOT NULL DEFAULT false,
    -- The weight of the earlier deaths for which it ran alone, and the last one's cause.
    guilt      integer NOT NULL DEFAULT 0,
    cause      text NOT NULL DEFAULT '',
    PRIMARY KEY (consumer, digest)
);

END $migration$;
-- +goose StatementEnd
