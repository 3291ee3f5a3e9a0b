-- +goose Up
-- When the letter that holds a key goes, the key's next letter that may yet be applied holds it.
-- So a key whose wait was cancelled goes on only after the last of them, in whatever order they are replayed or discarded.
-- +goose StatementBegin
CREATE FUNCTION millrace_pass_hold_on() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE millrace_waiting_keys k SET held_by = (
        SELECT id FROM millrace_dead_letters WHERE key = k.key AND consumer = OLD.consumer AND blocks AND id <> OLD.id
        ORDER BY id LIMIT 1 FOR KEY SHARE)
    WHERE held_by = OLD.id;
    RETURN OLD;
END $$;
-- +goose StatementEnd
CREATE TRIGGER millrace_pass_hold_on BEFORE DELETE ON millrace_dead_letters FOR EACH ROW EXECUTE FUNCTION millrace_pass_hold_on();

-- A rebuild used to leave a message both waiting and parked. It stays waiting, with
-- the letter's headers, which say whether it had been applied before the rebuild.
WITH gone AS (
    DELETE FROM millrace_dead_letters l USING millrace_waiting_messages m
    WHERE m.digest = l.digest AND m.consumer = l.consumer COLLATE "C" AND NOT l.blocks
      AND NOT EXISTS (SELECT FROM millrace_waiting_keys WHERE held_by = l.id)
    RETURNING m.id, l.headers)
UPDATE millrace_waiting_messages m SET headers = gone.headers FROM gone WHERE m.id = gone.id;

-- These find the holes in a read model: what had been applied, and a rebuild could not apply again.
CREATE INDEX millrace_dead_letters_holes ON millrace_dead_letters (consumer) WHERE strpos('&' || headers, '&_millrace_finished=') > 0;
CREATE INDEX millrace_waiting_messages_holes ON millrace_waiting_messages (consumer) WHERE strpos('&' || headers, '&_millrace_finished=') > 0;
