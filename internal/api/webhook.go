package api

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
)

// webhook applies each of a sender's events once. It uses a marker and not a stored
// answer, so that a delivery which failed is run again when the sender repeats it.
type webhook struct {
	Path string
	job.Endpoint
}

func (h webhook) handler(a *api) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, ok := idempotency.ReadBody(w, r)
		if !ok {
			return
		}
		a.answering(func(r *http.Request) (job.Answer, error) {
			return job.Answer{Status: http.StatusOK}, h.take(a, r, body)
		}).ServeHTTP(w, r)
	})
}

func (h webhook) take(a *api, r *http.Request, body []byte) error {
	id, err := h.verifiedID(r, body)
	if err != nil {
		return err
	}
	marker := webhookMarker{
		pattern: http.MethodPost + " " + h.Path,
		scope:   http.MethodPost + " " + h.scope(r),
		id:      idempotency.StoredID(id),
		content: content{sent: hashOf(r, body), read: hashOf(r, h.Readable(r, body))},
	}
	ctx, done, err := a.admit(r.Context())
	if err != nil {
		return err
	}
	defer done()
	var known, committing bool
	err = a.DB.TransactSQL(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
		r.Body = io.NopCloser(bytes.NewReader(body))
		known, err = h.applyOnce(a, r.WithContext(ctx), tx, marker, id)
		committing = err == nil
		return err
	})
	if committing {
		err = idempotency.CommitError(err)
	}
	if err != nil || !known {
		return err
	}
	return a.DB.AwaitCommits(ctx)
}

func (h webhook) applyOnce(a *api, r *http.Request, tx *sql.Tx, marker webhookMarker, id string) (known bool, err error) {
	first, known, err := marker.claim(r.Context(), tx)
	switch {
	case err != nil:
	case !known:
		_, err = a.write(r, a.Service+" "+marker.scope+" "+id, h.Endpoint)
	case first.sent.matches(marker.content.sent):
	case first.read.matches(marker.content.read), first.sent == nil:
		a.Log.Warn("a webhook was skipped as a repeat, though its body may differ from the first", "route", r.Pattern, "id", marker.id)
	default:
		a.Log.Error("a webhook was refused, because its id is known with other content", "route", r.Pattern, "id", marker.id)
		err = handlers.Problem(http.StatusConflict, "An event with this id and other content was applied already. This one was not.")
	}
	return known, err
}

func (h webhook) verifiedID(r *http.Request, body []byte) (string, error) {
	id, err := h.Verify(r, body)
	switch {
	case errors.As(err, new(failure.Problem)), failure.IsOutage(failure.OfOwner(r.Context(), err)):
		return "", err
	case err != nil:
		return "", handlers.Problem(http.StatusUnauthorized, "The webhook's signature was not accepted.")
	case id == "":
		return "", handlers.Problem(http.StatusBadRequest, "The webhook has no id.")
	}
	return id, nil
}

// scope names the sender: the request's path, in one spelling, and its caller.
// Markers and minted ids depend on it, so the way it is derived must never change.
func (h webhook) scope(r *http.Request) string {
	scope := h.Path
	if strings.Contains(strings.TrimSuffix(h.Path, "{$}"), "{") || strings.HasSuffix(h.Path, "/") {
		segments := strings.Split(r.URL.EscapedPath(), "/")
		for i, segment := range segments {
			plain, _ := url.PathUnescape(segment) // EscapedPath returns only valid escapes.
			segments[i] = url.PathEscape(plain)
		}
		host, _, _ := strings.Cut(h.Path, "/")
		scope = host + strings.Join(segments, "/")
		if scope == h.Path { // The root of a subtree is one sender among others, and the bare pattern stands for all.
			scope += "{$}"
		}
	}
	if caller := handlers.CallerOf(r.Context()); caller != "" {
		scope += fmt.Sprintf("#%x", sha256.Sum256([]byte(caller)))
	}
	return scope
}

// content tells a repeat from another event. One of its two hashes must match: a sender may change fields that
// nobody reads, such as a count of attempts, and a deploy may change which are read. It is zero if it is unknown.
type content struct{ sent, read hash }

// hash is the first bytes of a SHA-256 sum: hashSize of them, or four in a marker that has only its fingerprint.
type hash []byte

const hashSize = 16

func (stored hash) matches(h hash) bool { return stored != nil && bytes.HasPrefix(h, stored) }

// hashOf covers the host and the query, which may name a tenant. They do not scope the id, since few signatures cover them.
func hashOf(r *http.Request, body []byte) hash {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %s", idempotency.HostName(r), r.URL.RawQuery, idempotency.CanonicalBody(body)))
	return sum[:hashSize]
}

// fingerprint is the start of both hashes. It is all that earlier builds store and compare.
func (c content) fingerprint() int64 {
	return int64(binary.BigEndian.Uint64(slices.Concat(c.sent[:4], c.read[:4])))
}

func storedContent(fingerprint int64, hashes []byte) content {
	if hashes == nil && fingerprint == 0 {
		return content{}
	}
	if hashes == nil {
		hashes = binary.BigEndian.AppendUint64(nil, uint64(fingerprint))
	}
	half := len(hashes) / 2
	return content{sent: hashes[:half], read: hashes[half:]}
}

// webhookMarker is a row of processed_messages that is never pruned.
type webhookMarker struct {
	pattern, scope, id string
	content            content
}

// claim inserts the marker, or returns the content that its id is known with.
// Locking a known marker is a write, so the repeat's commit waits until the standby has it too.
func (m webhookMarker) claim(ctx context.Context, tx *sql.Tx) (first content, known bool, err error) {
	fingerprint, hashes := m.content.fingerprint(), []byte(slices.Concat(m.content.sent, m.content.read))
	scope := idempotency.StoredID(m.scope)

	// A marker under the bare pattern does not say who sent its event. It counts for every sender, if the content is the
	// same or unknown, but only for longer than senders go on repeating. After that it would only hide new events.
	const unscoped = `consumer = $4 AND message_id = $2 AND fingerprint IN (0, $3) AND processed_at > now() - interval '90 days'`
	var inserted bool // Citus would count a row that met a conflict among those affected.
	err = tx.QueryRowContext(ctx, `
		INSERT INTO processed_messages (consumer, message_id, fingerprint, fields, forever)
		SELECT $1::text, $2::text, $3::bigint, $5::bytea, true WHERE NOT EXISTS (SELECT 1 FROM processed_messages WHERE `+unscoped+`)
		ON CONFLICT DO NOTHING RETURNING forever`, scope, m.id, fingerprint, m.pattern, hashes).Scan(&inserted)
	if !errors.Is(err, sql.ErrNoRows) {
		return content{}, false, err
	}
	err = tx.QueryRowContext(ctx, `
		SELECT fingerprint, fields FROM processed_messages WHERE message_id = $2 AND consumer IN ($1, $3)
		ORDER BY consumer = $1 DESC LIMIT 1 FOR KEY SHARE`, scope, m.id, m.pattern).Scan(&fingerprint, &hashes)
	return storedContent(fingerprint, hashes), true, err
}
