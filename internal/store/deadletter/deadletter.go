// Package deadletter keeps the messages that a consumer gave up on, byte for
// byte, until they are replayed or discarded.
package deadletter

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Unhandled begins the reason of a letter whose type nobody has decided about.
const Unhandled = "unhandled: the consumer does not handle the type"

// Letter describes a message to park.
type Letter struct {
	Consumer, MessageID, Reason string
	Attempts                    int

	// A letter that blocks is replayed before the later ones of its ordering key.
	Key    string
	Blocks bool
}

// Store parks msg under its digest, with more names to be found by, and returns its row's id. Parking it again updates that row.
// It returns [ErrDiscarded] for a message that has been, and tx must then be rolled back.
func Store(ctx context.Context, tx *postgres.Tx, l Letter, digest []byte, msg *message.Message, names ...string) (id int64, err error) {
	if err := tx.QueryRowContext(ctx, `
		INSERT INTO millrace_dead_letters AS d (consumer, message_id, digest, headers, body, reason, attempts, cause, names, key, blocks)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, nullif($10, ''), $11)
		ON CONFLICT (consumer, digest) DO UPDATE
		SET message_id = excluded.message_id, reason = excluded.reason, cause = excluded.cause, names = excluded.names,
		    attempts = greatest(d.attempts, excluded.attempts), times = d.times + 1,
		    key = coalesce(d.key, excluded.key), blocks = excluded.blocks
		RETURNING id`,
		l.Consumer, Text(l.MessageID), digest, event.PackHeaders(msg), append([]byte{}, msg.Payload...),
		Text(l.Reason), l.Attempts, causeOf(l.Reason), Texts(names), l.Key, l.Blocks).Scan(&id); err != nil {
		return 0, err
	}
	// The insert has waited for a discard that was under way, so this sees it.
	return id, CheckDiscarded(ctx, tx, l.Consumer, digest)
}

// particulars matches a word that has a digit, which may be an id or a date.
var particulars = regexp.MustCompile(`[\w.:+/#-]*\d[\w.:+/#-]*\b`)

// causeOf leaves out of a reason what differs from one message to the next. Short numbers, such as a status code, stay.
func causeOf(reason string) string {
	return particulars.ReplaceAllStringFunc(fmt.Sprintf("%.300s", Text(reason)), func(word string) string {
		if _, err := strconv.Atoi(word); err == nil && len(word) <= 3 || word == "UTF-8" {
			return word
		}
		return "…"
	})
}

// Text makes s fit a text column.
func Text(s string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(s[:min(len(s), 2000)], "\x00", "\ufffd"), "\ufffd")
}

// Texts is [Text] for an array.
func Texts(all []string) (fitting pq.StringArray) {
	for _, s := range all {
		fitting = append(fitting, Text(s))
	}
	return fitting
}

// Release deletes the rows of messages that tx has now handled. It returns [ErrDiscarded] if one of them must not be.
func Release(ctx context.Context, tx postgres.Querier, consumer string, digests [][]byte) error {
	if _, err := tx.ExecContext(ctx, `DELETE FROM millrace_dead_letters`+these, consumer, pq.ByteaArray(digests)); err != nil {
		return err
	}
	// The delete has waited for a discard that was under way, so this sees it.
	return CheckDiscarded(ctx, tx, consumer, digests...)
}

// TakeBack deletes letters that a rebuild has taken out of their keys' order.
// Call it in the transaction that stores their messages to wait.
func TakeBack(ctx context.Context, tx postgres.Execer, consumer string, digests [][]byte) error {
	_, err := tx.ExecContext(ctx, `DELETE FROM millrace_dead_letters`+these+` AND NOT blocks`, consumer, pq.ByteaArray(digests))
	return err
}

// ErrDiscarded is the error for a message that an operator has discarded.
var ErrDiscarded = errors.New("an operator has discarded this message")

// CheckDiscarded returns [ErrDiscarded] if any of the messages has been.
func CheckDiscarded(ctx context.Context, db postgres.Querier, consumer string, digests ...[]byte) error {
	found, err := postgres.Select(ctx, db, func(id *int64) []any { return []any{id} },
		`SELECT letter FROM millrace_discarded_letters WHERE consumer = $1 AND digest = ANY($2)`, consumer, pq.ByteaArray(digests))
	if len(found) > 0 {
		return ErrDiscarded
	}
	return err
}

// CountUnhandled counts a consumer's letters whose type nobody has decided about.
func CountUnhandled(ctx context.Context, db *postgres.DB, consumer string) (letters int64, err error) {
	err = db.QueryRowContext(ctx, `SELECT count(*) FROM millrace_dead_letters WHERE consumer = $1 AND strpos(reason, $2) > 0`,
		consumer, Unhandled).Scan(&letters)
	return letters, err
}
