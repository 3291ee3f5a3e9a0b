-- +goose Up
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_erase') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- The records in which an erased text was found, on a broker that cannot remove them.
-- A rebuild and a reprocess leave them out. The digest is the SHA-256 of a whole record.
CREATE TABLE IF NOT EXISTS millrace_erased_records (
    topic  text COLLATE "C" NOT NULL,
    digest bytea NOT NULL,
    PRIMARY KEY (topic, digest)
);

END $migration$;
-- +goose StatementEnd
