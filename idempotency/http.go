package idempotency

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"regexp"
	"strings"
)

const maxBody = 1 << 20

var (
	validKey = regexp.MustCompile(`^[ -~]{1,255}$`)
	unescape = strings.NewReplacer(`\"`, `"`, `\\`, `\`)
)

// HTTP makes requests safe to repeat, as the IETF draft "The Idempotency-Key
// HTTP Header Field" describes. The handler works in [Tx](r.Context()), and its
// answer is stored in that transaction and sent after the commit. A 4xx is
// stored without the handler's writes. A 5xx stores nothing.
func HTTP(db *sql.DB, next http.Handler) http.Handler { return Requests{DB: db}.Middleware(next) }

// Requests is [HTTP] with options.
type Requests struct {
	// DB is PostgreSQL, with Migrations applied. Required.
	DB *sql.DB

	// Admit, if set, is asked once the body has been read. A refusal is answered with 503.
	Admit Admit

	// Caller, if set, says who made a request. Each caller has keys of its own.
	Caller func(context.Context) string
}

// request is what identifies an HTTP request and its repeats.
type request struct {
	bareKey     string // as the client sent it
	key         string // as it is stored, with its caller
	fingerprint []byte
}

// Middleware is [HTTP].
func (q Requests) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		req, ok := q.identify(w, r)
		if !ok {
			return
		}
		reply := &answer{header: http.Header{}}
		if err := q.answerOnce(next, reply, r, req); err != nil {
			slog.WarnContext(r.Context(), "request not completed", "route", r.Pattern, "error", err)
			WriteProblem(w, http.StatusServiceUnavailable,
				"The request may or may not have taken effect. Repeat it with the same Idempotency-Key.")
			return
		}
		maps.Copy(w.Header(), reply.header)
		w.WriteHeader(reply.status)
		_, _ = w.Write(reply.body) // A client that left can ask again.
	})
}

// identify reads the key and the body. If either is unusable it answers, and reports false.
func (q Requests) identify(w http.ResponseWriter, r *http.Request) (request, bool) {
	key := r.Header.Get("Idempotency-Key")
	if len(key) >= 2 && key[0] == '"' && key[len(key)-1] == '"' {
		key = unescape.Replace(key[1 : len(key)-1])
	}
	if !validKey.MatchString(key) || len(r.Header.Values("Idempotency-Key")) > 1 {
		WriteProblem(w, http.StatusBadRequest,
			"Send one Idempotency-Key header of 1 to 255 ASCII characters, such as a UUID, and the same one with each retry.")
		return request{}, false
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if errors.As(err, new(*http.MaxBytesError)) {
		WriteProblem(w, http.StatusRequestEntityTooLarge, "The body is larger than 1 MiB.")
		return request{}, false
	} else if err != nil {
		WriteProblem(w, http.StatusBadRequest, "The body was cut off.")
		return request{}, false
	}
	r.Body = io.NopCloser(bytes.NewReader(body))

	req := request{bareKey: key, key: key, fingerprint: requestFingerprint(r, body)}
	if q.Caller != nil && q.Caller(r.Context()) != "" {
		// No client can send a line break in its key, so no client can reach another's.
		req.key = fmt.Sprintf("%x\n%s", sha256.Sum256([]byte(q.Caller(r.Context()))), key)
	}
	return req, true
}

func (q Requests) answerOnce(next http.Handler, reply *answer, r *http.Request, req request) error {
	ctx, done, err := q.Admit.enter(r.Context())
	if err != nil {
		WriteProblem(reply, http.StatusServiceUnavailable, "The service is too busy. Try again shortly.")
		return nil
	}
	defer done()
	tx, err := q.DB.BeginTx(ctx, readCommitted)
	if err != nil {
		return err
	}
	defer tx.Rollback()

	// A lock, not a row, marks a running request, so a crash leaves nothing to clean up.
	const tryLock = `SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' key ' || $1, 0))`
	var alone bool
	if err := tx.QueryRowContext(ctx, tryLock, req.key).Scan(&alone); err != nil {
		return err
	}
	stored, original, err := req.storedAnswer(ctx, tx)
	switch {
	case err == nil && bytes.Equal(original, req.fingerprint):
		*reply = stored
		reply.header.Set("Idempotent-Replayed", "true")
		return tx.Commit()
	case err == nil:
		WriteProblem(reply, http.StatusUnprocessableEntity, "This Idempotency-Key was used for a different request.")
		return nil
	case !errors.Is(err, sql.ErrNoRows):
		return err
	case !alone:
		reply.header.Set("Retry-After", "1")
		WriteProblem(reply, http.StatusConflict, "A request with this Idempotency-Key is still running.")
		return nil
	}
	return req.runAndStore(ctx, tx, next, reply, r)
}

// storedAnswer also finds the answer to this very request from before its route knew its callers.
// Locking the row is a write, so a replay's commit waits until the standby has the first answer too.
func (req request) storedAnswer(ctx context.Context, tx *sql.Tx) (stored answer, fingerprint []byte, err error) {
	var headers []byte
	err = tx.QueryRowContext(ctx, `
		SELECT fingerprint, status, headers, body FROM idempotency_keys
		WHERE key IN ($1, $2) AND (key = $1 OR fingerprint = $3)
		ORDER BY key = $1 DESC LIMIT 1 FOR KEY SHARE`,
		req.key, req.bareKey, req.fingerprint).Scan(&fingerprint, &stored.status, &headers, &stored.body)
	if err != nil {
		return stored, nil, err
	}
	stored.header = http.Header{}
	err = json.Unmarshal(headers, &stored.header)
	return stored, fingerprint, err
}

func (req request) runAndStore(ctx context.Context, tx *sql.Tx, next http.Handler, reply *answer, r *http.Request) error {
	if _, err := tx.ExecContext(ctx, `SAVEPOINT handler`); err != nil {
		return err
	}
	ctx = context.WithValue(WithTx(ctx, tx), requestKey{}, fmt.Sprintf("%x %s", req.fingerprint, req.key))
	next.ServeHTTP(reply, r.WithContext(ctx))
	reply.WriteHeader(http.StatusOK) // This is for a handler that wrote nothing.
	if reply.status >= 500 {
		return nil
	}
	if reply.status >= 400 {
		if _, err := tx.ExecContext(ctx, `ROLLBACK TO handler`); err != nil {
			return err
		}
	}
	headers, err := json.Marshal(reply.header)
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO idempotency_keys (key, fingerprint, status, headers, body) VALUES ($1, $2, $3, $4, $5)`,
		req.key, req.fingerprint, reply.status, string(headers), append([]byte{}, reply.body...))
	if err != nil {
		return err
	}
	return tx.Commit()
}

type requestKey struct{}

// RequestID returns a text that is the same for every repeat of the request that
// [HTTP] is running, and for no other request.
func RequestID(ctx context.Context) string {
	id, _ := ctx.Value(requestKey{}).(string)
	return id
}

// requestFingerprint ignores the spacing and key order of a JSON body.
func requestFingerprint(r *http.Request, body []byte) []byte {
	if json.Valid(body) {
		var value any
		decoder := json.NewDecoder(bytes.NewReader(body))
		decoder.UseNumber()
		_ = decoder.Decode(&value) // valid, so neither call fails
		body, _ = json.Marshal(value)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %s\n%s", r.Method, r.URL.RequestURI(), body))
	return sum[:]
}
