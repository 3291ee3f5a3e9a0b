-- +goose Up
-- This gives the tables of an earlier release their prefix, before the other migrations look for them.
-- +goose StatementBegin
DO $$
DECLARE old text;
BEGIN
    IF to_regclass('outbox_migrations') IS NULL THEN RETURN; END IF;
    FOR old IN SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace AND relname !~ '_migrations' AND relname ~ (
        '^(prune_horizons|idempotency_keys|event_locks|consumer_(activity|replicas|ignored|versions|emits|rebuilds)|recent_notes|'
        'activity_start|operator_(actions|logouts)|erased_records|provider_calls|(dead|discarded)_letters|rates|rate_turns|cron_ticks|'
        'waiting_(keys|messages)|paused_consumers|broker_(prefix|positions|queues|topics|messages|offsets)|two_phases|outbox|timers|suspects)')
    LOOP
        EXECUTE format('ALTER TABLE %I RENAME TO %I', old, 'millrace_' || old);
    END LOOP;
END $$;
-- +goose StatementEnd
