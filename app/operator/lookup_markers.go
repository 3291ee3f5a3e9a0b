package operator

import (
	"context"
	"slices"

	"example.com/millrace/internal/postgres"
)

// hourOf is the first column of the markers' indexes for keys and for flows. The second is a short hash.
const hourOf = `(date_part('epoch', processed_at - '2000-01-01 00:00Z') / 3600)::int`

// findMarkers returns the latest markers, one more than is shown, of which an id, the ordering key or the flow is
// among the names. Only the first name can be an ordering key.
//
// It tries the last few hours, and then ever more of them. So a busy key costs no more than its latest markers.
func (o *Operator) findMarkers(ctx context.Context, names, businessKeys []string) ([]Processed, error) {
	var first, last int32
	bound := func(end, column string) string {
		return `(SELECT ` + end + `(` + hourOf + `) FROM processed_messages WHERE ` + column + ` <> '')`
	}
	if err := o.svc.DB.QueryRowContext(ctx, `
		SELECT coalesce(least(`+bound("min", "key")+`, `+bound("min", "correlation")+`), 0),
		       coalesce(greatest(`+bound("max", "key")+`, `+bound("max", "correlation")+`), 0)`).Scan(&first, &last); err != nil {
		return nil, err
	}
	for span := int32(2); ; span *= 16 {
		from := max(last-span+1, first)
		markers, err := o.findMarkersWithin(ctx, names, businessKeys, from, last)
		if err != nil || from == first || len(markers) > maxFound && markers[maxFound].hour >= from {
			return markers, err
		}
	}
}

// findMarkersWithin looks for keys and flows in some hours, and for ids in all.
// The subqueries hide the arrays' lengths, for which the planner would read the whole table.
func (o *Operator) findMarkersWithin(ctx context.Context, names, businessKeys []string, from, to int32) ([]Processed, error) {
	const latest = ` ORDER BY processed_at DESC LIMIT $3`
	named := func(column, names string) string {
		return `
			SELECT * FROM processed_messages
			WHERE ` + hourOf + ` = ANY(ARRAY(SELECT generate_series($4::int, $5::int))) AND ` + column + ` <> ''
			  AND hashtext(` + column + `) & 65535 = ANY(ARRAY(SELECT hashtext(name) & 65535 FROM unnest(` + names + `) AS name))
			  AND ` + column + ` = ANY(` + names + `)` + latest
	}
	return postgres.Select(ctx, o.svc.DB, func(p *Processed) []any {
		return []any{&p.Consumer, &p.ProcessedAt, &p.EventID, &p.Outcome, &p.Key, &p.CorrelationID, &p.storedAs, &p.hour}
	}, `
		SELECT consumer, processed_at, event_id, outcome, coalesce(key, ''),
		       CASE correlation WHEN '' THEN event_id ELSE coalesce(correlation, '') END, message_id, `+hourOf+`
		FROM (SELECT *, coalesce(nullif(alias, ''), message_id) AS event_id FROM (
			(SELECT * FROM processed_messages WHERE message_id = ANY($1))
			UNION (SELECT * FROM processed_messages WHERE alias <> '' AND alias = ANY($2)
			       AND hashtextextended(alias, 0) = ANY(ARRAY(SELECT hashtextextended(name, 0) FROM unnest($2::text[]) AS name)) LIMIT $3)
			UNION (`+named("key", "$6::text[]")+`)
			UNION (`+named("correlation", "$2::text[]")+`)
		) found) markers`+latest, slices.Concat(names, businessKeys), names, maxFound+1, from, to, names[:1])
}

// latestGivenUp returns the last few messages that were given up in the last day.
func (o *Operator) latestGivenUp(ctx context.Context) ([]Processed, error) {
	return postgres.Select(ctx, o.svc.DB, func(p *Processed) []any { return []any{&p.Consumer, &p.ProcessedAt, &p.EventID, &p.Outcome} }, `
		SELECT consumer, processed_at, coalesce(nullif(alias, ''), message_id), outcome FROM processed_messages
		WHERE outcome <> '' AND outcome <> 'skipped' AND processed_at > now() - interval '1 day' ORDER BY processed_at DESC LIMIT 5`)
}
