-- +goose Up
-- A message has a row here from its first call to a provider until its marker is written, unless that call was refused.
CREATE TABLE millrace_provider_calls (
    consumer   text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    first_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (message_id, consumer)
);

-- Calls that failed before this table was there. A row for a handler that makes no call is never read.
INSERT INTO millrace_provider_calls
SELECT consumer, coalesce(business_key, event_id), min(failing_since)
FROM millrace_waiting_messages JOIN millrace_waiting_keys USING (consumer, key) WHERE failing_since IS NOT NULL AND (outage OR attempts > 0)
GROUP BY 1, 2;
