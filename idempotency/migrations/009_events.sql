-- +goose Up
-- This table is always empty. A transaction inserts a row and deletes it at once, and another that inserts the
-- same row waits until the first has ended. Advisory locks would do that too, but the server has room for only a few thousand.
CREATE UNLOGGED TABLE millrace_event_locks (id bigint PRIMARY KEY)
    WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- This returns the ids of a consumer's markers that were made for any of these event ids, under whatever business key.
-- It first waits for copies that are being applied under another key, and then reads in a snapshot of its own.
-- The limit is for a producer that sends one id with everything.
--
-- Its plans are kept, because the subqueries hide the arrays' lengths from the planner. They may be made while the
-- table is empty, so each search leaves the planner just one index: concat keeps the consumer from suggesting another.
-- +goose StatementBegin
CREATE FUNCTION millrace_markers_of_events(text, ids text[], locks bigint[]) RETURNS text[] LANGUAGE plpgsql VOLATILE
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken tid[];
    found_ids text[];
    one text := ids[1];
    most integer := 100 + 4 * cardinality(ids);
BEGIN
    WITH locked AS (INSERT INTO millrace_event_locks SELECT unnest((SELECT locks)) RETURNING ctid) SELECT array_agg(ctid) INTO taken FROM locked;
    DELETE FROM millrace_event_locks WHERE ctid = ANY((SELECT taken)::tid[]);
    SELECT array_agg(message_id) INTO found_ids FROM (
        SELECT message_id FROM processed_messages WHERE alias = ANY((SELECT ids)::text[]) AND concat(consumer) = $1 COLLATE "C" LIMIT most) markers;
    -- A marker has no alias if its key is the event's id. Citus asks only one shard about a single id.
    IF cardinality(ids) = 1 THEN
        RETURN found_ids || ARRAY(SELECT message_id FROM processed_messages WHERE message_id = one AND concat(consumer) = $1 COLLATE "C");
    END IF;
    RETURN found_ids || ARRAY(SELECT message_id FROM processed_messages WHERE message_id = ANY(ids) AND concat(consumer) = $1 COLLATE "C");
END $$;
-- +goose StatementEnd
