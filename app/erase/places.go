package erase

import "example.com/millrace/pubsub/event"

// place is some columns of a table, in which a text can come to rest.
type place struct {
	name  string
	table string
	key   string // the columns of its primary key
	where string // Default: all rows.

	// A row has some of these: any text, a message's packed headers, and a body.
	text, headers, body string

	// A place has one of these: what to set in a row that holds the text, that the row is deleted, or why it must stay.
	set    string
	delete bool
	stays  string

	label  string // names a row to an operator
	source string // its topic, or "consumer " and its consumer, for the format that can open its body

	optional bool // Its table comes with a broker or an extra, which the service may lack.
	unread   bool // The row stays, unless [Request.AlsoUnread] is set.
}

// readUpTo is the last position of a message's topic that all of its consumers have read, and NULL if the topic has none.
// $unstarted stands for the topics of which some consumer has no offset to show.
const readUpTo = `(CASE WHEN topic = ANY($unstarted) THEN 0
	ELSE (SELECT min(position) FROM millrace_broker_offsets o WHERE o.topic = millrace_broker_messages.topic) END)`

// onBroker is a topic without the prefix that it has on sql://.
const onBroker = `substr(topic, 1 + length($prefix))`

const blank = `headers = '` + event.Erased + `=true', body = ''`

// places must list every column that can hold what a producer, a client or a handler's error has said.
var places = []place{
	{
		name: "stored HTTP answers", table: "millrace_idempotency_keys", key: "key", text: "headers", body: "body",
		set: `status = 410, headers = '{"Content-Type":["application/problem+json"]}', body = (
			'{"title":"Gone","status":410,"detail":"This request was answered with ' || status::text ||
			', and that answer has been erased. Do not send it under a new key."}')::bytea`,
	},
	{
		name: "consumed messages on sql://", table: "millrace_broker_messages", key: "topic, position", where: "position <= " + readUpTo,
		optional: true, label: "topic || ' ' || position", source: onBroker, headers: "headers", body: "body", set: blank,
	},
	{
		name: "topics on sql:// that have no consumer", table: "millrace_broker_messages", key: "topic, position", where: readUpTo + " IS NULL",
		optional: true, label: "topic", source: onBroker, headers: "headers", body: "body", set: blank, unread: true,
		stays: "Erase again once a consumer has read them. If none ever will, add --also-unread.",
	},
	{
		name: "what markers keep for lookups", table: "processed_messages", key: "message_id, consumer",
		text: "key, correlation", set: `key = NULL, correlation = NULL`,
	},
	{
		name: "causes of giving up", table: "processed_messages", key: "message_id, consumer", where: "outcome <> '' AND outcome <> 'skipped'",
		text: "substr(outcome, length('given up: '))", set: `outcome = 'given up: (erased)'`,
	},
	{
		name: "discarded letters", table: "millrace_discarded_letters", key: "consumer, digest",
		text: "message_id, names, reason", set: `message_id = '', names = NULL, reason = '(erased)'`,
	},
	{
		name: "the log of actions", table: "millrace_operator_actions", key: "id", text: "subject, result",
		set: `subject = '(erased) ' || id, result = CASE WHEN result LIKE 'failed%' THEN 'failed: (erased)' ELSE result END`,
	},
	{
		name: "notes of failed and ignored messages", table: "millrace_consumer_activity", key: "id", where: "count = 0",
		text: "detail, event_id, to_jsonb(names)", delete: true,
	},
	{name: "ignored types", table: "millrace_consumer_activity", key: "id", where: "types IS NOT NULL", text: "to_jsonb(types)", set: "types = NULL"},
	{name: "replicas' problems", table: "millrace_consumer_replicas", key: "consumer, replica", text: "problem", set: `problem = '(erased)'`},
	{name: "causes of waits", table: "millrace_waiting_keys", key: "consumer, key", text: "cause", set: `cause = '(erased)'`},
	{name: "causes of crashes", table: "millrace_suspects", optional: true, key: "consumer, digest", text: "cause", set: `cause = '(erased)'`},

	{
		name: "dead letters", table: "millrace_dead_letters", key: "id", label: "id", source: "'consumer ' || consumer",
		text: "message_id, reason, cause, names, key", headers: "headers", body: "body",
		stays: "Replay or discard them, and erase again.",
	},
	{
		name: "waiting messages", table: "millrace_waiting_messages", key: "id", label: "consumer || ' ' || key", source: "'consumer ' || consumer",
		text: "key, event_id, business_key", headers: "headers", body: "body",
		stays: "They are still to be applied. Erase again once they are.",
	},
	{
		name: "timers", table: "millrace_timers", key: "name", label: "name", source: "topic", text: "name", headers: "headers", body: "payload",
		stays: "Let them fire or cancel them, and erase again.",
	},
	{
		name: "the outbox", table: "millrace_outbox", key: "topic, id", label: "topic", source: "topic",
		text: "last_error", headers: "headers", body: "payload",
		stays: "They are still to be sent. Erase again once they are.",
	},
	{
		name: "unread messages on sql://", table: "millrace_broker_messages", key: "topic, position", where: "position > " + readUpTo,
		optional: true, label: "topic", source: onBroker, headers: "headers", body: "body",
		stays: "They are still to be applied. Erase again once they are.",
	},
	{
		name: "markers' ids", table: "processed_messages", key: "message_id, consumer", label: "consumer", text: "message_id, consumer, alias",
		stays: "They stop duplicates. An event id goes after RETENTION. A business key and the event id beside it go after KeyRetention, if that is set. A webhook's id never does.",
	},
	{
		name: "calls to providers", table: "millrace_provider_calls", key: "message_id, consumer", label: "consumer", text: "message_id",
		stays: "They stop a call from being repeated under a key that the provider has forgotten.",
	},
	{
		name: "HTTP keys", table: "millrace_idempotency_keys", key: "key", text: "key",
		stays: "They stop repeats, and go after RETENTION.",
	},
}
