-- +goose Up
-- These are the tables of a service, besides those of package idempotency. The block makes the file one statement, which
-- is applied whole and only once. IF NOT EXISTS is for a database that was taken over from an earlier release.
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_service') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

---- Events on their way out

-- An event is written here in the transaction that emits it, and deleted once the broker has it.
CREATE TABLE IF NOT EXISTS millrace_outbox (
    -- Drawn last in a transaction, after its business locks, so it orders a key's rows.
    id         bigint GENERATED ALWAYS AS IDENTITY,
    topic      text COLLATE "C" NOT NULL,
    headers    text NOT NULL, -- URL-encoded, with the event id and ordering key
    payload    bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    last_error text,
    -- By topic first, so that a blocked topic's rows cost the others nothing.
    PRIMARY KEY (topic, id)
) WITH (
    -- Every row dies young. Truncating would lock out the handlers.
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false
);

-- A timer is an outbox row that is not due yet.
CREATE TABLE IF NOT EXISTS millrace_timers (
    name    text COLLATE "C" PRIMARY KEY,
    due_at  timestamptz NOT NULL,
    topic   text COLLATE "C" NOT NULL,
    headers text NOT NULL,
    payload bytea NOT NULL
);
CREATE INDEX IF NOT EXISTS millrace_timers_due ON millrace_timers (due_at);

---- Messages that are parked

CREATE TABLE IF NOT EXISTS millrace_dead_letters (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer        text NOT NULL,
    -- For people: cleaned and cut short. Replay reads the id from headers and body.
    message_id      text NOT NULL DEFAULT '',
    -- A hash of the exact id and body, so a redelivery finds its row.
    digest          bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()),
    headers         text NOT NULL DEFAULT '', -- URL-encoded
    body            bytea NOT NULL DEFAULT '',
    reason          text NOT NULL,
    attempts        integer NOT NULL DEFAULT 1,
    -- How often it was parked: redeliveries, identical copies and failed replays.
    times           integer NOT NULL DEFAULT 1,
    parked_at       timestamptz NOT NULL DEFAULT now(),
    -- The reason without its ids and dates, by which letters are grouped. NULL means the reason as it is.
    cause           text,
    -- What else it can be looked up by, such as its business key and its ordering key.
    names           text[],
    -- While an operator's replay runs, no other replay or discard may start.
    replaying_until timestamptz,
    -- Its ordering key, if it has one.
    key             text COLLATE "C",
    -- It may yet be applied, so no later letter of its key is replayed before it.
    blocks          boolean NOT NULL DEFAULT false,
    UNIQUE (consumer, digest)
);
CREATE INDEX IF NOT EXISTS millrace_dead_letters_order ON millrace_dead_letters (key, consumer, id) WHERE blocks;

-- A discarded message stays discarded when it is delivered again. Its body is not kept.
CREATE TABLE IF NOT EXISTS millrace_discarded_letters (
    consumer     text NOT NULL,
    digest       bytea NOT NULL,
    letter       bigint NOT NULL,
    message_id   text NOT NULL,
    names        text[],
    reason       text NOT NULL,
    discarded_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, digest)
);

---- Messages that wait

-- An ordering key has a row here for as long as any of its messages waits.
CREATE TABLE IF NOT EXISTS millrace_waiting_keys (
    consumer text COLLATE "C" NOT NULL,
    key      text COLLATE "C" NOT NULL,
    since    timestamptz NOT NULL DEFAULT now(),
    -- When its first message runs next. While a replica runs the key, this is when its lease ends.
    due_at   timestamptz NOT NULL,
    -- Names the replica's turn at the key, and is NULL between turns.
    lease    text,
    cause    text NOT NULL DEFAULT '',
    -- The cause is an outage, and not a wait that the handler asked for.
    outage   boolean NOT NULL DEFAULT false,
    -- The parked message that holds the key. Replaying or discarding it lets the key go.
    held_by  bigint REFERENCES millrace_dead_letters ON DELETE SET NULL,
    -- The type of the key's first message, while that waits for a version of the consumer that handles it.
    needs    text COLLATE "C",
    PRIMARY KEY (consumer, key)
);
CREATE INDEX IF NOT EXISTS millrace_waiting_keys_due ON millrace_waiting_keys (consumer, due_at) WHERE held_by IS NULL;
CREATE INDEX IF NOT EXISTS millrace_waiting_keys_held ON millrace_waiting_keys (held_by) WHERE held_by IS NOT NULL;
CREATE INDEX IF NOT EXISTS millrace_waiting_keys_needs ON millrace_waiting_keys (consumer, needs) WHERE needs IS NOT NULL;

-- When the letter that holds a key goes, the key's next letter that may yet be applied holds it.
-- So a key whose wait was cancelled goes on only after the last of them, in whatever order they are replayed or discarded.
CREATE FUNCTION millrace_pass_hold_on() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE millrace_waiting_keys k SET held_by = (
        SELECT id FROM millrace_dead_letters WHERE key = k.key AND consumer = OLD.consumer AND blocks AND id <> OLD.id
        ORDER BY id LIMIT 1 FOR KEY SHARE)
    WHERE held_by = OLD.id;
    RETURN OLD;
END $$;
CREATE TRIGGER millrace_pass_hold_on BEFORE DELETE ON millrace_dead_letters FOR EACH ROW EXECUTE FUNCTION millrace_pass_hold_on();

-- These have been acked, so this is their only copy.
CREATE TABLE IF NOT EXISTS millrace_waiting_messages (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer      text COLLATE "C" NOT NULL,
    key           text COLLATE "C" NOT NULL,
    -- As in a dead letter, so that a redelivery finds its row.
    digest        bytea NOT NULL,
    -- These two are for lookups.
    event_id      text COLLATE "C" NOT NULL,
    business_key  text COLLATE "C",
    headers       text NOT NULL,
    body          bytea NOT NULL,
    stored_at     timestamptz NOT NULL DEFAULT now(),
    attempts      integer NOT NULL DEFAULT 0,
    -- NULL until it has failed, which a message behind another has not.
    failing_since timestamptz,
    -- How far its consumer's markers had been pruned when the message was stored. It is NULL if it had a marker then.
    horizon       timestamptz,
    -- With the consumer first, the planner would take this index to find a key's messages, and read all of them.
    UNIQUE (digest, consumer)
);
CREATE INDEX IF NOT EXISTS millrace_waiting_messages_order ON millrace_waiting_messages (consumer, key, id);
CREATE INDEX IF NOT EXISTS millrace_waiting_messages_event ON millrace_waiting_messages (event_id);
CREATE INDEX IF NOT EXISTS millrace_waiting_messages_business ON millrace_waiting_messages (business_key) WHERE business_key IS NOT NULL;

CREATE TABLE IF NOT EXISTS millrace_paused_consumers (
    consumer text PRIMARY KEY,
    since    timestamptz NOT NULL DEFAULT now()
);

-- Each schedule has a row here. Its last three columns are NULL until a replica has looked at it.
CREATE TABLE IF NOT EXISTS millrace_cron_ticks (
    consumer    text PRIMARY KEY,
    -- The last tick that has been given to the consumer.
    tick        timestamptz NOT NULL,
    -- The line in force.
    line        text,
    -- When the newest replica with that line started.
    deployed_at timestamptz,
    -- When a replica with that line last looked. Every tick up to then has been stored or skipped.
    seen_at     timestamptz
);

---- Calls to providers

-- A message has a row here from its first call to a provider until its marker is written, unless that call was refused.
CREATE TABLE IF NOT EXISTS millrace_provider_calls (
    consumer   text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    first_at   timestamptz NOT NULL DEFAULT now(),
    -- Set once a second call has begun. The first call's refusal then no longer shows that nothing has happened.
    repeated   boolean NOT NULL DEFAULT false,
    PRIMARY KEY (message_id, consumer)
);

-- The time of each named rate is handed out in turns, one after another.
CREATE TABLE IF NOT EXISTS millrace_rates (
    name    text COLLATE "C" PRIMARY KEY,
    free_at timestamptz NOT NULL -- when the last turn ends
);

-- The latest turn of each consumer on each replica.
CREATE TABLE IF NOT EXISTS millrace_rate_turns (
    holder   text COLLATE "C" PRIMARY KEY,
    name     text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    ends_at  timestamptz NOT NULL
);

---- Read models

-- A consumer has a row here once it has been rebuilt.
CREATE TABLE IF NOT EXISTS millrace_consumer_rebuilds (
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

-- These find the holes in a read model: what had been applied, and a rebuild could not apply again.
CREATE INDEX IF NOT EXISTS millrace_dead_letters_holes ON millrace_dead_letters (consumer)
    WHERE strpos('&' || headers, '&_millrace_finished=') > 0;
CREATE INDEX IF NOT EXISTS millrace_waiting_messages_holes ON millrace_waiting_messages (consumer)
    WHERE strpos('&' || headers, '&_millrace_finished=') > 0;

---- The ledger

-- Each starting replica records here what each of its consumers is. A row is one version of one consumer.
CREATE TABLE IF NOT EXISTS millrace_consumer_versions (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Its first name, which its markers have.
    consumer   text COLLATE "C" NOT NULL,
    -- These are empty for a consumer that only its markers tell of.
    service    text NOT NULL DEFAULT '',
    topic      text NOT NULL DEFAULT '',
    cron       text NOT NULL DEFAULT '',
    handlers   jsonb NOT NULL DEFAULT '[]',
    -- When this version was last deployed.
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- An operator has said that this version is over. It is kept so that a rollback to it is recognised.
    retired    boolean NOT NULL DEFAULT false,
    -- No message waits for a retired version, but later builds are still compared with it, unless it is also forgotten.
    forgotten  boolean NOT NULL DEFAULT false
);

-- Markers can be older than the ledger, such as those of the middleware alone. A build that has lost
-- their consumer's name would apply its messages again. The markers of a webhook have a space in their consumer.
IF NOT EXISTS (TABLE millrace_consumer_versions) THEN
    INSERT INTO millrace_consumer_versions (consumer)
    SELECT consumer FROM processed_messages WHERE strpos(consumer, ' ') = 0
    UNION SELECT consumer FROM millrace_prune_horizons WHERE strpos(consumer, ' ') = 0;
END IF;

-- What any build has declared that it sends.
CREATE TABLE IF NOT EXISTS millrace_consumer_emits (
    service text NOT NULL,
    topic   text NOT NULL,
    type    text NOT NULL,
    PRIMARY KEY (service, topic, type)
);

---- What a broker may forget

-- The TOPIC_PREFIX of the one environment that uses this schema.
CREATE TABLE IF NOT EXISTS millrace_broker_prefix (
    prefix   text NOT NULL,
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Each service's broker, by its name. Services in one schema share its outbox, so one on another broker is refused.
    brokers  jsonb NOT NULL DEFAULT '{}'
);

-- Where each Kafka group last stood. It is read only once Kafka has forgotten, to tell what was lost.
CREATE TABLE IF NOT EXISTS millrace_broker_positions (
    cluster          text NOT NULL,
    topic            text NOT NULL,
    consumer_group   text NOT NULL,
    partition        integer NOT NULL,
    topic_id         text NOT NULL,
    position         bigint NOT NULL, -- -1 until the first commit
    -- The StartAt with which the group began, if it had one then. Records that are dated earlier are not for it.
    started_at       timestamptz,
    -- The Options.ConsumerGroup that it reads under, if any, and where that stood. What lies before was the older code's.
    adopted_group    text,
    adopted_position bigint,
    PRIMARY KEY (cluster, topic, consumer_group, partition)
);

-- The RabbitMQ queues that have been consumed from, so that one which goes missing is known to be a loss.
CREATE TABLE IF NOT EXISTS millrace_broker_queues (
    broker    text NOT NULL,
    queue     text NOT NULL,
    took_over boolean NOT NULL, -- from the queue of the same name without the prefix
    PRIMARY KEY (broker, queue)
);

---- For operators

-- Each replica says here, every second, which consumers it runs and what stalls
-- them. The table is unlogged, so that this works while commits wait for a standby.
CREATE UNLOGGED TABLE IF NOT EXISTS millrace_consumer_replicas (
    consumer      text NOT NULL,
    replica       text NOT NULL,
    seen_at       timestamptz NOT NULL DEFAULT now(),
    problem       text NOT NULL, -- empty if there is none
    problem_since timestamptz,
    -- The messages that the replica has taken from the broker, and that the broker's backlog leaves out.
    held          bigint NOT NULL DEFAULT 0,
    -- The replica's build gives the consumer the option Reset, and so notices when a rebuild begins.
    resets        boolean NOT NULL DEFAULT false,
    -- The row of the ledger that the replica runs; NULL if unknown.
    version       bigint,
    PRIMARY KEY (consumer, replica)
);

-- What the replicas have lately done, for status and lookups. It is unlogged, so a crash or a failover empties it.
--   A row with a count is one second's outcomes on one replica, and stays for an hour.
--   A row with the count 0 is a note of a message that leaves no other row: it was ignored, its try failed, or it is a timer that fired.
--   The row with the id 0 says since when the table has been counting.
CREATE UNLOGGED TABLE IF NOT EXISTS millrace_consumer_activity (
    id       bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    consumer text NOT NULL,
    outcome  text NOT NULL,
    count    bigint NOT NULL,
    -- Some of the types of the ignored events that it counts.
    types    text[],
    -- These are for a note. It is found by its names.
    detail   text NOT NULL DEFAULT '',
    event_id text NOT NULL DEFAULT '',
    names    text[]
);
CREATE INDEX IF NOT EXISTS millrace_consumer_activity_counts ON millrace_consumer_activity (at) WHERE count > 0;
CREATE INDEX IF NOT EXISTS millrace_consumer_activity_notes ON millrace_consumer_activity (id) WHERE count = 0;

-- What operators have done.
CREATE TABLE IF NOT EXISTS millrace_operator_actions (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    action   text NOT NULL,
    subject  text NOT NULL,
    result   text NOT NULL DEFAULT '',
    -- Set for an action on one dead letter.
    letter   bigint,
    -- Set for that letter if it was one of many: the id of the action on all of them.
    part_of  bigint,
    -- These are for an action on many.
    total    bigint NOT NULL DEFAULT 0,
    outcomes jsonb NOT NULL DEFAULT '{}',
    alive_at timestamptz, -- NULL once it has ended
    stopping boolean NOT NULL DEFAULT false
);
CREATE INDEX IF NOT EXISTS millrace_operator_actions_letter ON millrace_operator_actions (letter) WHERE letter IS NOT NULL;
CREATE INDEX IF NOT EXISTS millrace_operator_actions_whole ON millrace_operator_actions (id) WHERE part_of IS NULL;
-- An action on many letters is summed up from its parts.
CREATE INDEX IF NOT EXISTS millrace_operator_actions_parts ON millrace_operator_actions (part_of, id) WHERE part_of IS NOT NULL;
-- A double click cannot start a second action on the same letters.
CREATE UNIQUE INDEX IF NOT EXISTS millrace_operator_actions_running ON millrace_operator_actions (md5(subject)) WHERE alive_at IS NOT NULL;

END $migration$;
-- +goose StatementEnd
