// Package deadletter keeps the messages that a consumer gave up on, byte for
// byte, until they are replayed or discarded.
package deadletter

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the millrace_dead_letters table.
var Schema = postgres.Schema{Name: "deadletter", Files: migrations}

// ErrNotFound is the error for an id that is not parked.
var ErrNotFound = errors.New("no such dead letter; it may have been replayed or discarded")

// Unhandled begins the reason of a letter whose type nobody has decided about.
const Unhandled = "unhandled: the consumer does not handle the type"

// Letter describes a parked message.
type Letter struct {
	ID        int64     `json:"id"`
	Consumer  string    `json:"consumer"`
	MessageID string    `json:"messageId"`
	Reason    string    `json:"reason"`
	Attempts  int       `json:"attempts"`
	Times     int       `json:"times"`
	ParkedAt  time.Time `json:"parkedAt"`
	Digest    string    `json:"-"` // as bytes

	// These are only written. A letter that blocks is replayed before the later ones of its ordering key.
	Key    string `json:"-"`
	Blocks bool   `json:"-"`
}

const columns = `id, consumer, message_id, reason, attempts, times, parked_at, digest`

func (l *Letter) columns() []any {
	return []any{&l.ID, &l.Consumer, &l.MessageID, &l.Reason, &l.Attempts, &l.Times, &l.ParkedAt, &l.Digest}
}

// Store parks msg under its digest, with more names to be found by, and returns its row's id. Parking it again updates that row.
// It reads the letter's Consumer, MessageID, Reason, Attempts, Key and Blocks.
// It returns [ErrDiscarded] for a message that has been.
func Store(
	ctx context.Context, db *sql.DB, l Letter, digest []byte, msg *message.Message, names ...string,
) (id int64, err error) {
	tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return 0, err
	}
	defer tx.Rollback()
	if err := tx.QueryRowContext(ctx, `
		INSERT INTO millrace_dead_letters AS d (consumer, message_id, digest, headers, body, reason, attempts, cause, names, key, blocks)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, nullif($10, ''), $11)
		ON CONFLICT (consumer, digest) DO UPDATE
		SET message_id = excluded.message_id, reason = excluded.reason, cause = excluded.cause, names = excluded.names,
		    attempts = greatest(d.attempts, excluded.attempts), times = d.times + 1,
		    key = coalesce(d.key, excluded.key), blocks = excluded.blocks
		RETURNING id`,
		l.Consumer, text(l.MessageID), digest, event.PackHeaders(msg), append([]byte{}, msg.Payload...),
		text(l.Reason), l.Attempts, causeOf(l.Reason), texts(names), l.Key, l.Blocks).Scan(&id); err != nil {
		return 0, err
	}
	// The insert has waited for a discard that was under way, so this sees it.
	if err := CheckDiscarded(ctx, tx, l.Consumer, digest); err != nil {
		return 0, err
	}
	return id, tx.Commit()
}

// particulars matches a word that has a digit, which may be an id or a date.
var particulars = regexp.MustCompile(`[\w.:+/#-]*\d[\w.:+/#-]*\b`)

// causeOf leaves out of a reason what differs from one message to the next. Short numbers, such as a status code, stay.
func causeOf(reason string) string {
	return particulars.ReplaceAllStringFunc(fmt.Sprintf("%.300s", text(reason)), func(word string) string {
		if _, err := strconv.Atoi(word); err == nil && len(word) <= 3 || word == "UTF-8" {
			return word
		}
		return "…"
	})
}

// text makes s fit a text column.
func text(s string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(s[:min(len(s), 2000)], "\x00", "\ufffd"), "\ufffd")
}

func texts(all []string) (fitting pq.StringArray) {
	for _, s := range all {
		fitting = append(fitting, text(s))
	}
	return fitting
}

// Release deletes the rows of messages that tx has now handled. It returns [ErrDiscarded] if one
// of them must not be. It reports whether the consumer had any letters or discards at all.
func Release(ctx context.Context, tx postgres.Querier, consumer string, digests [][]byte) (some bool, err error) {
	// The order keeps this on the index. EXISTS would read all the rows of another consumer that has many.
	const first = ` WHERE consumer = $1 ORDER BY digest LIMIT 1`
	var discarded, raced bool
	err = tx.QueryRowContext(ctx, `
		WITH released AS (DELETE FROM millrace_dead_letters`+these+` RETURNING id)
		SELECT coalesce((SELECT true FROM millrace_dead_letters`+first+`), (SELECT true FROM millrace_discarded_letters`+first+`), false),
		       EXISTS (SELECT FROM millrace_discarded_letters`+these+`),
		       (SELECT count(*) FROM released) < (SELECT count(*) FROM millrace_dead_letters`+these+`)`,
		consumer, pq.ByteaArray(digests)).Scan(&some, &discarded, &raced)
	if discarded || raced { // Someone else deleted a row meanwhile, and only a new statement can see why.
		err = CheckDiscarded(ctx, tx, consumer, digests...)
	}
	return some, err
}

// Get returns a letter, and its message as it arrived.
func Get(ctx context.Context, db *sql.DB, id int64) (Letter, *message.Message, error) {
	var (
		l       Letter
		headers string
		body    []byte
	)
	err := db.QueryRowContext(ctx, `SELECT `+columns+`, headers, body FROM millrace_dead_letters WHERE id = $1`, id).
		Scan(append(l.columns(), &headers, &body)...)
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNotFound
	}
	return l, event.Unpack(headers, body), err
}
