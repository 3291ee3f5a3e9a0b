-- +goose Up
-- A replica runs these for each waiting key that it wakes. As functions they take one round trip each, and have their own settings:
-- the tables go from empty to large faster than their statistics, or a plan that is kept, can follow.
-- With key = in place of BETWEEN, the index on id alone would give the messages' order too.
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_turns') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- This returns a key's first messages: up to 500, and about 256 KiB. It returns none if the
-- turn has been taken over, or if a dead letter has come to hold the key.
CREATE FUNCTION millrace_turn_page(of_consumer text, of_key text, of_lease text)
RETURNS TABLE (id bigint, attempts integer, failing_since timestamptz, stored_at timestamptz, horizon timestamptz, headers text, body bytea)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT id, attempts, failing_since, stored_at, horizon, headers, body
    FROM (SELECT *, sum(length(body)) OVER (ORDER BY key, id) - length(body) AS bytes_before FROM (
        SELECT * FROM millrace_waiting_messages WHERE consumer = of_consumer AND key BETWEEN of_key AND of_key ORDER BY key, id LIMIT 500) first) page
    WHERE bytes_before < 262144
      AND (SELECT lease = of_lease AND held_by IS NULL FROM millrace_waiting_keys WHERE consumer = of_consumer AND key = of_key)
    ORDER BY key, id;
END $$;

-- This ends a turn. It deletes the messages that are done, and the key with the last of them.
-- The message with the id failed, if there is one, waits as the other arguments say.
CREATE FUNCTION millrace_finish_turn(of_consumer text, of_key text, of_lease text, done bigint[], failed bigint,
    spent integer, failing_for float8, delay float8, new_cause text, is_outage boolean, new_needs text) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    -- The key is locked whoever has its lease now. So the statements after this see every message that has been stored.
    PERFORM FROM millrace_waiting_keys WHERE consumer = of_consumer AND key = of_key FOR UPDATE;
    DELETE FROM millrace_waiting_messages WHERE id = ANY((SELECT done)::bigint[]);
    IF failed <> 0 THEN
        UPDATE millrace_waiting_messages SET attempts = greatest(attempts, spent), failing_since = now() - make_interval(secs => failing_for)
        WHERE id = failed;
    END IF;
    -- With held_by IS NULL, the planner might search the index of all keys that are due.
    DELETE FROM millrace_waiting_keys WHERE consumer = of_consumer AND key = of_key AND coalesce(held_by, 0) = 0 AND (
        SELECT id FROM millrace_waiting_messages WHERE consumer = of_consumer AND key BETWEEN of_key AND of_key ORDER BY key, id LIMIT 1) IS NULL;
    IF NOT FOUND THEN
        UPDATE millrace_waiting_keys
        SET lease = NULL, due_at = now() + make_interval(secs => delay), cause = new_cause, outage = is_outage, needs = nullif(new_needs, '')
        WHERE consumer = of_consumer AND key = of_key AND lease = of_lease;
    END IF;
END $$;

END $migration$;
-- +goose StatementEnd
