-- +goose Up
-- These are the ways to find a marker other than by its id. They replace an earlier release's, which took more room than the markers.
-- A query must repeat an index's expressions exactly.
-- +goose StatementBegin
DO $migration$
DECLARE
    callers_path text := current_setting('search_path');
BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_marker_indexes') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- Another schema on the path may be another service's.
PERFORM set_config('search_path', quote_ident(current_schema()), true);
-- Citus drops only one in a statement.
DROP INDEX IF EXISTS processed_messages_age;
DROP INDEX IF EXISTS processed_messages_alias;
DROP INDEX IF EXISTS processed_messages_key;
DROP INDEX IF EXISTS processed_messages_flow;

-- The command check tries this file for a few seconds and rolls it back. It could not wait for these, and needs none of them.
IF current_setting('millrace.rehearsal', true) IS DISTINCT FROM 'on' THEN
    -- An index stores equal entries once, and then six bytes for each row. So these three are coarse on purpose.
    -- This one is for pruning, and has a marker's age in whole seconds. With the bare consumer, a search for one marker might take it.
    CREATE INDEX processed_messages_age ON processed_messages
        ((consumer || ''), (date_part('epoch', greatest(processed_at, occurred_at) - '2000-01-01 00:00Z')::bigint)) WHERE NOT forever;

    -- These are for lookups, which try each hour, and read one marker in 65,536 in vain.
    -- With the hour first, inserts go to the few pages of the present hour, however large the table is.
    CREATE INDEX processed_messages_key ON processed_messages
        (((date_part('epoch', processed_at - '2000-01-01 00:00Z') / 3600)::int), (hashtext(key) & 65535)) WHERE key <> '';
    CREATE INDEX processed_messages_flow ON processed_messages
        (((date_part('epoch', processed_at - '2000-01-01 00:00Z') / 3600)::int), (hashtext(correlation) & 65535)) WHERE correlation <> '';

    CREATE INDEX processed_messages_alias ON processed_messages (hashtextextended(alias, 0)) WHERE alias <> '';
END IF;

-- This returns the ids of a consumer's markers that may have been made for any of these event ids, under whatever business key.
-- It first waits for copies that are being applied under another key, and then reads in a snapshot of its own.
-- It returns NULL if there are just as many as the caller has inserted itself.
-- The limit is for a producer that sends one id with everything. A marker has no alias if its key is the event's id.
--
-- Its plans are kept, because the subqueries hide the arrays' lengths from the planner. They may be made while the
-- table is empty, so each search leaves the planner just one index: concat keeps the consumer from suggesting another.
CREATE FUNCTION millrace_markers_of_events(text, ids text[], locks bigint[], own integer) RETURNS text[] LANGUAGE plpgsql VOLATILE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    taken tid[];
    found_ids text[];
    one text := ids[1];
    hashes bigint[] := ARRAY(SELECT hashtextextended(id, 0) FROM unnest((SELECT ids)) AS id);
    most integer := 100 + 4 * cardinality(ids);
BEGIN
    WITH locked AS (INSERT INTO millrace_event_locks SELECT unnest((SELECT locks)) RETURNING ctid) SELECT array_agg(ctid) INTO taken FROM locked;
    DELETE FROM millrace_event_locks WHERE ctid = ANY((SELECT taken)::tid[]);
    SELECT array_agg(message_id) INTO found_ids FROM (
        SELECT message_id FROM processed_messages
        WHERE hashtextextended(alias, 0) = ANY((SELECT hashes)::bigint[]) AND alias <> '' AND concat(consumer) = $1 COLLATE "C" LIMIT most) markers;
    IF cardinality(ids) = 1 THEN -- Citus then asks only one shard.
        found_ids := found_ids || ARRAY(SELECT message_id FROM processed_messages WHERE message_id = one AND concat(consumer) = $1 COLLATE "C");
    ELSE
        found_ids := found_ids || ARRAY(SELECT message_id FROM processed_messages WHERE message_id = ANY(ids) AND concat(consumer) = $1 COLLATE "C");
    END IF;
    RETURN CASE WHEN cardinality(found_ids) <> own THEN found_ids END;
END $$;

-- For one event, this says at half the cost whether that function could find any marker but the one that has just been inserted.
CREATE FUNCTION millrace_has_other_marker(text, own_id text, event_id text, event_lock bigint) RETURNS boolean LANGUAGE plpgsql VOLATILE
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken tid;
    has_other boolean;
BEGIN
    INSERT INTO millrace_event_locks VALUES (event_lock) RETURNING ctid INTO taken;
    DELETE FROM millrace_event_locks WHERE ctid = taken RETURNING -- One statement costs less than two.
        EXISTS (SELECT FROM processed_messages WHERE hashtextextended(alias, 0) = hashtextextended(event_id, 0) AND alias <> ''
                AND message_id <> own_id AND concat(consumer) = $1 COLLATE "C")
        OR EXISTS (SELECT FROM processed_messages WHERE message_id = event_id AND event_id <> own_id AND concat(consumer) = $1 COLLATE "C")
    INTO STRICT has_other;
    RETURN has_other;
END $$;

PERFORM set_config('search_path', callers_path, true);
END $migration$;
-- +goose StatementEnd
