-- +goose Up
-- This makes the table of versions. On a new database that is all it does, and the schema is in the files after it.
--
-- The rest takes over a database of an earlier release, whose tables had no prefix: that of the middleware alone, or that of
-- a whole service. It is one statement, so with any tool it happens whole or not at all. It renames what is there and adds
-- the columns that are missing. The later files then add the tables and indexes that are missing.
-- The numbers begin at 10 because the earlier files had those below, and your tool may remember them.
-- +goose StatementBegin
DO $migration$
DECLARE
    callers_path text := current_setting('search_path');
    callers_lock_timeout text := current_setting('lock_timeout');
    -- The last migration that a service had applied of each of its packages, such as {"outbox": 2}.
    applied jsonb := '{}';
    latest bigint;
    watched regclass[];
    watch_began timestamptz;
    seems_frozen boolean;
    -- These are parts of the statements that an idle replica repeated.
    polls constant text[] := ARRAY['%FROM outbox WHERE topic > t.topic%', '%DELETE FROM timers WHERE ctid%', '%INTO consumer_replicas (consumer, replica%',
        '%name IN (SELECT consumer FROM paused_consumers)%', '%FROM paused_consumers WHERE consumer = $1)%', '%LEFT JOIN broker_topics USING (topic) LEFT JOIN%'];
    item record;
    part record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(coalesce(current_schema(), '') || ' migrations', 0));
    IF EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'millrace_migrations') THEN
        RETURN;
    END IF;

    -- Each of Millrace's files records itself here, and does nothing if it finds its row. So it does not matter which tools apply it, or how often.
    CREATE TABLE millrace_migrations (
        name          text PRIMARY KEY,
        applied_at    timestamptz NOT NULL DEFAULT now(),
        -- If this is set, the tables are safe only with the module of this name, which this Go package has. A service without it does not start.
        needs_package text
    );
    INSERT INTO millrace_migrations (name) VALUES ('millrace_takeover');

    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'processed_messages') THEN
        RETURN;
    END IF;
    -- Another schema on the path may be another service's.
    PERFORM set_config('search_path', quote_ident(current_schema()), true), set_config('lock_timeout', '3s', true);
    IF to_regclass('prune_horizons') IS NULL THEN
        RAISE 'this schema has a table processed_messages that is not Millrace''s; rename it, or give Millrace a schema of its own with search_path';
    END IF;

    -- A table is ours only if one of these says so, since an owner may have one of the same name.
    -- A package counts only from the release that brought it, which the version of the first one tells.
    IF to_regclass('idempotency_migrations') IS NOT NULL AND to_regclass('outbox_migrations') IS NOT NULL
        AND to_regclass('deadletter_migrations') IS NOT NULL THEN
        FOR item IN SELECT package, since FROM (VALUES
            (0, '{idempotency, outbox, deadletter, broker, admin}'::text[]),
            (2, '{waiting, engine}'),
            (4, '{ticks, calls, rates, readmodel, ledger, backend}'),
            (9, '{erase}')) AS releases (since, packages), unnest(packages) AS package
        LOOP
            CONTINUE WHEN to_regclass(item.package || '_migrations') IS NULL OR (applied->'idempotency')::int < item.since;
            EXECUTE format('SELECT coalesce(max(version_id), 0) FROM %I', item.package || '_migrations') INTO latest;
            applied := applied || jsonb_build_object(item.package, latest);
        END LOOP;
    END IF;

    -- An earlier build cannot work on the renamed tables, so none may be running. Every replica of a service reads the outbox
    -- four times a second, whether or not it has consumers, and the middleware reads the horizons for each message.
    -- So this locks those and sees whether anyone comes to wait for them, which holds a replica up only for a moment.
    watched := ARRAY['prune_horizons'::regclass];
    IF applied ? 'outbox' THEN
        watched := watched || 'outbox'::regclass;
    END IF;
    EXECUTE 'LOCK ' || array_to_string(watched, ', ');
    watch_began := clock_timestamp();
    seems_frozen := coalesce((applied->'admin')::int >= 2, false);
    WHILE clock_timestamp() < watch_began + interval '1.5 seconds' LOOP
        IF EXISTS (SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
                   WHERE datname = current_database() AND relation = ANY(watched) AND NOT granted) THEN
            RAISE lock_not_available;
        END IF;
        -- A replica that is frozen asks for nothing, like one that was killed, and both have left their last report behind.
        -- But the frozen one is still connected: some client's polls ended when those reports did. That says nothing
        -- behind a pooler, whose sessions outlive their clients. This session is then older than the report too.
        IF seems_frozen THEN
            PERFORM pg_stat_clear_snapshot();
            seems_frozen := EXISTS (
                SELECT FROM consumer_replicas, (
                    SELECT max(state_change) AS last_poll FROM pg_stat_activity
                    WHERE datname = current_database() AND query LIKE ANY(polls) AND strpos(query, 'polls constant') = 0 -- That would be this file.
                    GROUP BY client_addr) AS clients
                WHERE last_poll < watch_began AND last_poll BETWEEN seen_at - interval '2 seconds' AND seen_at + interval '2 seconds'
                  AND seen_at < (SELECT backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()));
        END IF;
        PERFORM pg_sleep(0.02);
    END LOOP;
    IF seems_frozen THEN
        RAISE 'a replica of an earlier release has stopped working but is still connected, and this upgrade renames its tables; %',
            'nothing was changed. Stop every such replica, and then migrate again. If all are gone, first run: DELETE FROM consumer_replicas';
    END IF;

    -- A build that was not noticed, or that is started later, can do no harm. It can neither write a marker nor park a message
    -- once these are gone, so it acks nothing. And without its table of versions it stops at its first migration.
    FOR item IN SELECT jsonb_object_keys(applied) AS package LOOP
        EXECUTE format('DROP TABLE %I', item.package || '_migrations');
    END LOOP;
    DROP FUNCTION IF EXISTS prune_horizon(text);
    IF to_regprocedure('markers_of_events(text, text[], bigint[])') IS NOT NULL THEN
        DROP FUNCTION markers_of_events(text, text[], bigint[]);
        DROP TABLE event_locks;
    END IF;
    IF (applied->'waiting')::int >= 3 THEN
        DROP TRIGGER pass_hold_on ON dead_letters;
        DROP FUNCTION pass_hold_on();
    END IF;

    -- These held only the last hour's statistics.
    FOR item IN SELECT name FROM (VALUES (1, 'consumer_activity'), (3, 'consumer_ignored'), (5, 'recent_notes'), (5, 'activity_start'))
        AS statistics (version, name) WHERE (applied->'admin')::int >= version
    LOOP
        EXECUTE format('DROP TABLE %I', item.name);
    END LOOP;

    -- The distribute command made this table before it spread any other.
    IF applied ? 'ledger' AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('two_phases') AND attname = 'unused') THEN
        applied := applied || '{"distribute": 1}';
        INSERT INTO millrace_migrations (name, needs_package) VALUES ('millrace_citus', 'example.com/millrace/app/citus');
    END IF;

    -- Renaming keeps a table's rows, its grants and its shards, and takes no time.
    FOR item IN SELECT name, name::regclass AS id FROM (VALUES
        (NULL, NULL, '{prune_horizons, idempotency_keys}'::text[]),
        ('outbox', 1, '{outbox}'),
        ('outbox', 2, '{timers}'),
        ('deadletter', 1, '{dead_letters}'),
        ('deadletter', 2, '{discarded_letters}'),
        ('broker', 1, '{broker_topics, broker_messages, broker_offsets}'),
        ('waiting', 1, '{waiting_keys, waiting_messages, paused_consumers, cron_ticks}'),
        ('calls', 1, '{provider_calls}'),
        ('rates', 1, '{rates, rate_turns}'),
        ('readmodel', 1, '{consumer_rebuilds}'),
        ('engine', 1, '{suspects}'),
        ('ledger', 1, '{consumer_versions, consumer_emits}'),
        ('erase', 1, '{erased_records}'),
        ('admin', 2, '{consumer_replicas}'),
        ('admin', 5, '{operator_actions}'),
        ('admin', 7, '{operator_logouts}'),
        ('backend', 1, '{broker_prefix, broker_positions, broker_queues}'),
        ('distribute', 1, '{two_phases}')) AS made (package, version, names), unnest(names) AS name
        WHERE package IS NULL OR (applied->package)::int >= version
    LOOP
        EXECUTE format('ALTER TABLE %I RENAME TO %I', item.name, 'millrace_' || item.name);
        FOR part IN
            SELECT 'ALTER INDEX ' || quote_ident(relname) || ' RENAME' AS action, relname AS name
            FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = item.id
            UNION ALL
            SELECT 'ALTER SEQUENCE ' || quote_ident(relname) || ' RENAME', relname
            FROM pg_depend JOIN pg_class ON oid = objid WHERE classid = 'pg_class'::regclass AND refobjid = item.id AND relkind = 'S'
            UNION ALL
            SELECT format('ALTER TABLE %s RENAME CONSTRAINT %I', item.id, conname), conname
            FROM pg_constraint WHERE conrelid = item.id AND contype IN ('c', 'f')
        LOOP
            CONTINUE WHEN NOT starts_with(part.name, item.name || '_'); -- It is the owner's.
            EXECUTE format('%s TO %I', part.action, 'millrace_' || part.name);
        END LOOP;
    END LOOP;

    -- The middleware's files may have been applied by any tool, so its columns say how far they had come.
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'millrace_idempotency_keys'::regclass AND attname = 'credentials') THEN
        ALTER TABLE millrace_idempotency_keys ADD credentials bytea;
        -- The ids of webhooks are never pruned, since a sender may repeat an event at any time.
        UPDATE processed_messages SET forever = true WHERE consumer LIKE 'POST %' AND NOT forever;
    END IF;
    -- A stand-in was a second marker, under the id that an earlier release had given the message.
    -- It would make another event with that id pass for a duplicate. The release that added format had deleted them.
    IF ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = 'processed_messages'::regclass AND attname IN ('stand_in', 'format')) = '{stand_in}' THEN
        DELETE FROM processed_messages WHERE stand_in;
    END IF;
    ALTER TABLE processed_messages DROP IF EXISTS stand_in;
    ALTER TABLE processed_messages ADD IF NOT EXISTS alias text COLLATE "C", ADD IF NOT EXISTS format text COLLATE "C",
        ADD IF NOT EXISTS fields bytea, ADD IF NOT EXISTS key text COLLATE "C", ADD IF NOT EXISTS correlation text COLLATE "C";

    ALTER TABLE IF EXISTS millrace_dead_letters ADD IF NOT EXISTS cause text, ADD IF NOT EXISTS names text[],
        ADD IF NOT EXISTS replaying_until timestamptz, ADD IF NOT EXISTS key text COLLATE "C", ADD IF NOT EXISTS blocks boolean NOT NULL DEFAULT false;
    ALTER TABLE IF EXISTS millrace_cron_ticks ADD IF NOT EXISTS line text, ADD IF NOT EXISTS deployed_at timestamptz, ADD IF NOT EXISTS seen_at timestamptz;
    ALTER TABLE IF EXISTS millrace_consumer_replicas ADD IF NOT EXISTS held bigint NOT NULL DEFAULT 0,
        ADD IF NOT EXISTS resets boolean NOT NULL DEFAULT false, ADD IF NOT EXISTS version bigint;
    ALTER TABLE IF EXISTS millrace_broker_prefix ADD brokers jsonb NOT NULL DEFAULT '{}';
    ALTER TABLE IF EXISTS millrace_broker_positions ADD IF NOT EXISTS started_at timestamptz, ADD adopted_group text, ADD adopted_position bigint;
    ALTER TABLE IF EXISTS millrace_broker_offsets ADD holder text, ADD held_until timestamptz;

    IF applied->'waiting' = '1' THEN
        ALTER TABLE millrace_waiting_keys ADD needs text COLLATE "C";
        ALTER TABLE millrace_waiting_messages ADD horizon timestamptz,
            DROP CONSTRAINT millrace_waiting_messages_consumer_digest_key, ADD UNIQUE (digest, consumer);
        UPDATE millrace_waiting_messages w
        SET horizon = coalesce((SELECT horizon FROM millrace_prune_horizons WHERE consumer = w.consumer), '0001-01-01T00:00:00Z')
        WHERE NOT EXISTS (SELECT FROM processed_messages WHERE consumer = w.consumer AND message_id = w.event_id);
    END IF;
    -- A rebuild used to leave a message both waiting and parked. It stays waiting, with
    -- the letter's headers, which say whether it had been applied before the rebuild.
    IF applied->'waiting' = '2' THEN
        WITH gone AS (
            DELETE FROM millrace_dead_letters l USING millrace_waiting_messages m
            WHERE m.digest = l.digest AND m.consumer = l.consumer COLLATE "C" AND NOT l.blocks
              AND NOT EXISTS (SELECT FROM millrace_waiting_keys WHERE held_by = l.id)
            RETURNING m.id, l.headers)
        UPDATE millrace_waiting_messages m SET headers = gone.headers FROM gone WHERE m.id = gone.id;
    END IF;
    -- Calls that failed before they were recorded are in doubt too. A row for a handler that makes no call is never read.
    IF to_regclass('millrace_waiting_messages') IS NOT NULL AND to_regclass('millrace_provider_calls') IS NULL THEN
        CREATE TABLE millrace_provider_calls (consumer text COLLATE "C" NOT NULL, message_id text COLLATE "C" NOT NULL,
            first_at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (message_id, consumer));
        INSERT INTO millrace_provider_calls
        SELECT consumer, coalesce(business_key, event_id), min(failing_since)
        FROM millrace_waiting_messages JOIN millrace_waiting_keys USING (consumer, key)
        WHERE failing_since IS NOT NULL AND (outage OR attempts > 0) GROUP BY 1, 2;
    END IF;
    ALTER TABLE IF EXISTS millrace_provider_calls ADD IF NOT EXISTS repeated boolean NOT NULL DEFAULT false;
    -- A slow rate now books its time under a name of its own. What it has booked under the plain name would hold up a faster one.
    IF applied->'rates' = '1' THEN
        DELETE FROM millrace_rates WHERE free_at > now() + interval '10 seconds';
        DELETE FROM millrace_rate_turns WHERE ends_at > now() + interval '10 seconds';
    END IF;
    IF applied->'ledger' = '1' THEN
        ALTER TABLE millrace_consumer_versions ADD forgotten boolean NOT NULL DEFAULT false;
        UPDATE millrace_consumer_versions SET forgotten = retired;
    END IF;

    PERFORM set_config('search_path', callers_path, true), set_config('lock_timeout', callers_lock_timeout, true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RAISE 'the tables are in use, and this upgrade renames them; nothing was changed. %',
        'Stop every replica of the earlier release, and whatever else reads its tables, and then migrate again';
END $migration$;
-- +goose StatementEnd
