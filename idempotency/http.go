package idempotency

import (
	"bytes"
	"cmp"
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
}

// Middleware is [HTTP].
func (q Requests) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("Idempotency-Key")
		if len(key) >= 2 && key[0] == '"' && key[len(key)-1] == '"' {
			key = unescape.Replace(key[1 : len(key)-1])
		}
		if !validKey.MatchString(key) || len(r.Header.Values("Idempotency-Key")) > 1 {
			WriteProblem(w, http.StatusBadRequest, "Send one Idempotency-Key header of 1 to 255 ASCII characters, such as a UUID, and the same one with each retry.")
			return
		}
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
		if errors.As(err, new(*http.MaxBytesError)) {
			WriteProblem(w, http.StatusRequestEntityTooLarge, "The body is larger than 1 MiB.")
			return
		} else if err != nil {
			WriteProblem(w, http.StatusBadRequest, "The body was cut off.")
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))

		reply := &answer{header: http.Header{}}
		if err := q.answerOnce(next, reply, r, key, requestFingerprint(r, body)); err != nil {
			slog.WarnContext(r.Context(), "request not completed", "route", r.Pattern, "error", err)
			WriteProblem(w, http.StatusServiceUnavailable, "The request may or may not have taken effect. Repeat it with the same Idempotency-Key.")
			return
		}
		maps.Copy(w.Header(), reply.header)
		w.WriteHeader(reply.status)
		_, _ = w.Write(reply.body) // a client that left can ask again
	})
}

func (q Requests) answerOnce(next http.Handler, reply *answer, r *http.Request, key string, fingerprint []byte) error {
	ctx, done, err := q.Admit.enter(r.Context())
	if err != nil {
		WriteProblem(reply, http.StatusServiceUnavailable, "The service is too busy. Try again shortly.")
		return nil
	}
	defer done()
	tx, err := begin(ctx, q.DB)
	if err != nil {
		return err
	}
	defer tx.Rollback()

	// A lock, not a row, marks a running request: a crash leaves nothing to clean up.
	var first bool
	if err := tx.QueryRowContext(ctx, `SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' key ' || $1, 0))`, key).Scan(&first); err != nil {
		return err
	}
	var original, headers []byte
	var stored answer
	// Locking the row is a write, so a replay's commit waits until the standby has the first answer too.
	err = tx.QueryRowContext(ctx, `SELECT fingerprint, status, headers, body FROM idempotency_keys WHERE key = $1 FOR KEY SHARE`, key).
		Scan(&original, &stored.status, &headers, &stored.body)
	switch {
	case err == nil && bytes.Equal(original, fingerprint):
		reply.status, reply.body = stored.status, stored.body
		reply.header.Set("Idempotent-Replayed", "true")
		return errors.Join(json.Unmarshal(headers, &reply.header), tx.Commit())
	case err == nil:
		WriteProblem(reply, http.StatusUnprocessableEntity, "This Idempotency-Key was used for a different request.")
		return nil
	case !errors.Is(err, sql.ErrNoRows):
		return err
	case !first:
		reply.header.Set("Retry-After", "1")
		WriteProblem(reply, http.StatusConflict, "A request with this Idempotency-Key is still running.")
		return nil
	}

	if _, err := tx.ExecContext(ctx, `SAVEPOINT handler`); err != nil {
		return err
	}
	ctx = context.WithValue(WithTx(ctx, tx), requestKey{}, fmt.Sprintf("%x %s", fingerprint, key))
	next.ServeHTTP(reply, r.WithContext(ctx))
	reply.WriteHeader(http.StatusOK)
	if reply.status >= 500 {
		return nil
	}
	if reply.status >= 400 {
		if _, err := tx.ExecContext(ctx, `ROLLBACK TO handler`); err != nil {
			return err
		}
	}
	if headers, err = json.Marshal(reply.header); err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, `INSERT INTO idempotency_keys (key, fingerprint, status, headers, body) VALUES ($1, $2, $3, $4, $5)`,
		key, fingerprint, reply.status, string(headers), append([]byte{}, reply.body...)); err != nil {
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

// answer holds a response back until its transaction has committed.
type answer struct {
	status int
	header http.Header
	body   []byte
}

func (a *answer) Header() http.Header    { return a.header }
func (a *answer) WriteHeader(status int) { a.status = cmp.Or(a.status, status) }

func (a *answer) Write(p []byte) (int, error) {
	a.WriteHeader(http.StatusOK)
	a.body = append(a.body, p...)
	return len(p), nil
}

// WriteProblem answers with application/problem+json (RFC 9457). A 503 gets a Retry-After.
func WriteProblem(w http.ResponseWriter, status int, detail string) {
	if status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", cmp.Or(w.Header().Get("Retry-After"), "1"))
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(struct {
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{http.StatusText(status), status, detail})
}
