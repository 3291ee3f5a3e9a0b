-- +goose Up
-- When the letter that holds a key goes, the key's next letter that may yet be applied holds it.
-- So a key whose wait was cancelled goes on only after the last of them, in whatever order they are replayed or discarded.
-- +goose StatementBegin
CREATE FUNCTION pass_hold_on() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE waiting_keys k SET held_by = (
        SELECT id FROM dead_letters WHERE key = k.key AND consumer = OLD.consumer AND blocks AND id <> OLD.id
        ORDER BY id LIMIT 1 FOR KEY SHARE)
    WHERE held_by = OLD.id;
    RETURN OLD;
END $$;
-- +goose StatementEnd
CREATE TRIGGER pass_hold_on BEFORE DELETE ON dead_letters FOR EACH ROW EXECUTE FUNCTION pass_hold_on();

-- A rebuild used to leave a message both waiting and parked. It stays waiting, with
-- the letter's headers, which say whether it had been applied before the rebuild.
WITH gone AS (
    DELETE FROM dead_letters l USING waiting_messages m
    WHERE m.digest = l.digest AND m.consumer = l.consumer COLLATE "C" AND NOT l.blocks
      AND NOT EXISTS (SELECT FROM waiting_keys WHERE held_by = l.id)
    RETURNING m.id, l.headers)
UPDATE waiting_messages m SET headers = gone.headers FROM gone WHERE m.id = gone.id;

-- These find the holes in a read model: what had been applied, and a rebuild could not apply again.
CREATE INDEX dead_letters_holes ON dead_letters (consumer) WHERE strpos('&' || headers, '&_millrace_finished=') > 0;
CREATE INDEX waiting_messages_holes ON waiting_messages (consumer) WHERE strpos('&' || headers, '&_millrace_finished=') > 0;
