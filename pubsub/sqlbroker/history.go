package sqlbroker

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/topiclog"
)

func (d *database) Span(ctx context.Context, topic, group string, since time.Time) (span topiclog.Span, err error) {
	var p topiclog.Part
	var start int64
	var oldest sql.NullTime
	err = d.DB.QueryRowContext(ctx, `
		SELECT coalesce((SELECT min(position) FROM millrace_broker_messages WHERE topic = $1), past), coalesce(position, past), past, published_at,
		       1 + coalesce((SELECT max(position) FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group IN ($2, $3)), 0)
		FROM (SELECT 1 + coalesce((SELECT head FROM millrace_broker_topics WHERE topic = $1), 0) AS past) log
		LEFT JOIN (SELECT * FROM millrace_broker_messages WHERE topic = $1 AND published_at >= $4 ORDER BY position LIMIT 1) first ON true`,
		topic, group, d.FormerName(group), since).Scan(&start, &p.From, &p.To, &oldest, &p.Next)
	if err != nil {
		return span, err
	}
	span = topiclog.Span{Parts: []topiclog.Part{p}, Cut: start > 1 && p.From <= start, Oldest: oldest.Time}
	span.Elsewhere, err = topiclog.ReadElsewhere(ctx, d.Env, topic, group, "sql")
	return span, err
}

func (d *database) Read(ctx context.Context, topic string, parts []topiclog.Part, each func(backend.Record) error) error {
	for p := &parts[0]; p.From < p.To; {
		var last int64
		row := d.DB.QueryRowContext(ctx, `WITH turn AS (SELECT $4::bigint - 1 AS position)`+pageAfter,
			topic, min(p.To-p.From, backend.WindowMessages/2), backend.WindowBytes/2, p.From)
		page, err := scanPage(row, &last, new(time.Time))
		if errors.Is(err, sql.ErrNoRows) || err == nil && last-int64(len(page)) >= p.From {
			return topiclog.ErrDropped
		} else if err != nil {
			return err
		}
		for _, msg := range page {
			if err := each(backend.Record{Message: msg, Position: p.From, Finished: p.From < p.Next}); err != nil {
				return err
			}
			p.From++
		}
	}
	return nil
}

func (d *database) Count(ctx context.Context, topic string, parts []topiclog.Part) (count int64, err error) {
	p := &parts[0]
	err = d.DB.QueryRowContext(ctx, `SELECT count(*) FROM millrace_broker_messages WHERE topic = $1 AND position >= $2 AND position < $3`,
		topic, p.From, p.To).Scan(&count)
	if err == nil {
		p.From = p.To
	}
	return count, err
}

// Start needs only a position, since the database dates the messages.
func (d *database) Start(ctx context.Context, topic, group string, at time.Time) (notBefore time.Time, err error) {
	var hasPosition bool
	err = d.DB.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group IN ($2, $3))`,
		topic, group, d.FormerName(group)).Scan(&hasPosition)
	if err != nil || hasPosition {
		return notBefore, err
	}
	if at.After(time.Now()) {
		return notBefore, backend.ErrNotYet
	}
	_, err = d.DB.ExecContext(ctx, `
		INSERT INTO millrace_broker_offsets
		SELECT $1, $2, coalesce((SELECT min(position) - 1 FROM millrace_broker_messages WHERE topic = $1 AND published_at >= $3), head)
		FROM millrace_broker_topics WHERE topic = $1
		ON CONFLICT DO NOTHING`, topic, group, at)
	return notBefore, err
}

// Check says how many messages a new group is about to read.
func (d *database) Check(ctx context.Context, topic, group string) (note string, err error) {
	var count int64
	err = d.DB.QueryRowContext(ctx, `
		SELECT count(*) FROM millrace_broker_messages WHERE topic = $1 AND published_at >= $4
		AND NOT EXISTS (SELECT FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group IN ($2, $3))`,
		topic, group, d.FormerName(group), d.Starts[group]).Scan(&count)
	if postgres.HasCode(err, "42P01") { // The tables have yet to be made.
		return "", nil
	}
	return topiclog.OldMessages(count, topic, ""), err
}
