package idempotency

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
)

// HTTP makes requests safe to repeat, as the IETF draft "The Idempotency-Key
// HTTP Header Field" describes. The handler works in [Tx](r.Context()), and its
// answer is stored in that transaction and sent after the commit. A 4xx is stored
// without the handler's writes. A 5xx stores nothing, nor does a 401, 408, 425 or 429.
// A stored answer goes only to a request with the credentials of the first.
func HTTP(db *sql.DB, next http.Handler) http.Handler { return Requests{DB: db}.Middleware(next) }

// Requests is [HTTP] with options.
type Requests struct {
	// DB is PostgreSQL, with Migrations applied. Required.
	DB *sql.DB

	// Transact, if set, begins and ends each transaction in place of DB.
	Transact Transact

	// Admit, if set, is asked once the body has been read. A refusal is answered with 503.
	Admit Admit

	// Caller, if set, says who made a request. Each caller has keys of its own, whatever its credentials.
	Caller func(context.Context) string

	// Target, if set, returns the path and query that a repeat must have. Default: those of the request's URL.
	Target func(*http.Request) string

	// OnDuplicate, if set, runs before a stored answer is given, as in [Config].
	OnDuplicate func(context.Context) error

	// Fail, if set, logs and answers a request whose transaction failed. Unless the error is [ErrInDoubt], nothing was changed.
	Fail func(http.ResponseWriter, *http.Request, error)
}

// ReadBody returns a request's body of up to 1 MiB, and leaves it to be read again.
// If it cannot, it answers and reports false.
func ReadBody(w http.ResponseWriter, r *http.Request) ([]byte, bool) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
	if errors.As(err, new(*http.MaxBytesError)) {
		WriteProblem(w, http.StatusRequestEntityTooLarge, "The body is larger than 1 MiB.")
	} else if err != nil {
		WriteProblem(w, http.StatusBadRequest, "The body was cut off.")
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	return body, err == nil
}

// Middleware is [HTTP].
func (q Requests) Middleware(next http.Handler) http.Handler {
	if q.Caller == nil {
		q.Caller = func(context.Context) string { return "" }
	}
	if q.Target == nil {
		q.Target = func(r *http.Request) string { return r.URL.RequestURI() }
	}
	if q.Fail == nil {
		q.Fail = fail
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, ok := keyOf(r.Header)
		if !ok {
			WriteProblem(w, http.StatusBadRequest,
				"Send one Idempotency-Key header of 1 to 255 ASCII characters, such as a UUID, and the same one with each retry.")
			return
		}
		body, ok := ReadBody(w, r)
		if !ok {
			return
		}
		reply := &answer{header: http.Header{}}
		if err := q.answerOnce(next, reply, r, body, newRequest(r, q.Target(r), key, q.Caller(r.Context()), body)); err != nil {
			q.Fail(w, r, err)
			return
		}
		maps.Copy(w.Header(), reply.header)
		w.WriteHeader(reply.status)
		_, _ = w.Write(reply.body) // A client that left can ask again.
	})
}

func fail(w http.ResponseWriter, r *http.Request, err error) {
	slog.ErrorContext(r.Context(), "request failed", "route", r.Pattern, "error", err)
	if errors.Is(err, ErrTxEnded) {
		WriteProblem(w, http.StatusInternalServerError, "The request failed. The cause is in the service's log.")
		return
	}
	if isRefusal(err) {
		WriteProblem(w, http.StatusInternalServerError, "Nothing was changed. The cause is in the service's log.")
		return
	}
	WriteProblem(w, http.StatusServiceUnavailable, "The request may or may not have taken effect. Repeat it with the same Idempotency-Key.")
}

func (q Requests) answerOnce(next http.Handler, reply *answer, r *http.Request, body []byte, req request) error {
	ctx, done, err := q.Admit.enter(r.Context())
	if err != nil {
		WriteProblem(reply, http.StatusServiceUnavailable, "The service is too busy. Try again shortly.")
		return nil
	}
	defer done()
	var committing bool
	err = q.Transact.orOn(q.DB)(ctx, func(ctx context.Context, tx *sql.Tx) error {
		*reply = answer{header: http.Header{}}
		r.Body = io.NopCloser(bytes.NewReader(body))
		err := q.answerIn(ctx, tx, next, reply, r, req)
		committing = err == nil
		return err
	})
	switch {
	case errors.Is(err, errUndo):
		return nil
	case committing:
		return CommitError(err)
	}
	return err
}

func (q Requests) answerIn(ctx context.Context, tx *sql.Tx, next http.Handler, reply *answer, r *http.Request, req request) error {
	// A lock, not a row, marks a running request, so a crash leaves nothing to clean up.
	const tryLock = `SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' key ' || $1, 0))`
	var alone bool
	if err := tx.QueryRowContext(ctx, tryLock, req.key).Scan(&alone); err != nil {
		return err
	}
	stored, err := req.find(ctx, tx)
	switch isNew := errors.Is(err, sql.ErrNoRows); {
	case isNew && alone:
		return req.runAndStore(ctx, tx, next, reply, r)
	case isNew:
		reply.header.Set("Retry-After", "1")
		WriteProblem(reply, http.StatusConflict, "A request with this Idempotency-Key is still running.")
	case err != nil:
		return err
	case !bytes.Equal(stored.fingerprint, req.fingerprint):
		WriteProblem(reply, http.StatusUnprocessableEntity, "This Idempotency-Key was used for a different request.")
	case !req.owns(stored):
		WriteProblem(reply, http.StatusUnprocessableEntity, "This Idempotency-Key was used under other credentials or headers, so this "+
			"request was not run. If the first request was yours, it has been dealt with: do not send it under a new key.")
	default:
		*reply = stored.answer
		reply.header = req.keepable(reply.header)
		reply.header.Set("Idempotent-Replayed", "true")
		return q.confirm(ctx, tx, stored.key)
	}
	return errUndo
}

// confirm returns when a stored answer may be given. Locking its row is a write, so the commit waits until the standby has it too.
func (q Requests) confirm(ctx context.Context, tx *sql.Tx, key string) error {
	if _, err := tx.ExecContext(ctx, `SELECT FROM millrace_idempotency_keys WHERE key = $1 FOR KEY SHARE`, key); err != nil {
		return err
	}
	if q.OnDuplicate != nil {
		if err := q.OnDuplicate(ctx); err != nil {
			return fmt.Errorf("%w: %w", ErrInDoubt, err)
		}
	}
	return nil
}

// storedAnswer is a row of millrace_idempotency_keys.
type storedAnswer struct {
	answer
	key         string
	fingerprint []byte
	proof       []byte
}

// find also finds the answer to this very request from before its route knew its callers.
func (req request) find(ctx context.Context, tx *sql.Tx) (stored storedAnswer, err error) {
	var headers []byte
	err = tx.QueryRowContext(ctx, `
		SELECT key, fingerprint, credentials, status, headers, body FROM millrace_idempotency_keys
		WHERE key IN ($1, $2) AND (key = $1 OR fingerprint = $3)
		ORDER BY key = $1 DESC LIMIT 1`,
		req.key, req.bareKey, req.fingerprint).
		Scan(&stored.key, &stored.fingerprint, &stored.proof, &stored.status, &headers, &stored.body)
	if err != nil {
		return stored, err
	}
	stored.header = http.Header{}
	err = json.Unmarshal(headers, &stored.header)
	return stored, err
}

func (req request) runAndStore(ctx context.Context, tx *sql.Tx, next http.Handler, reply *answer, r *http.Request) error {
	if _, err := tx.ExecContext(ctx, `SAVEPOINT handler`); err != nil {
		return err
	}
	err := Protect(context.WithValue(ctx, requestKey{}, fmt.Sprintf("%x %s", req.fingerprint, req.key)), tx, func(ctx context.Context) error {
		next.ServeHTTP(reply, r.WithContext(ctx))
		return nil
	})
	if err != nil {
		return err
	}
	reply.WriteHeader(http.StatusOK) // This is for a handler that wrote nothing.
	if reply.invitesRetry() {
		return errUndo
	}
	if reply.status >= 400 {
		if _, err := tx.ExecContext(ctx, `ROLLBACK TO handler`); err != nil {
			return err
		}
	}
	headers, err := json.Marshal(req.keepable(reply.header))
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO millrace_idempotency_keys (key, fingerprint, credentials, status, headers, body) VALUES ($1, $2, $3, $4, $5, $6)`,
		req.key, req.fingerprint, req.proof(req.key), reply.status, string(headers), append([]byte{}, reply.body...))
	if sqlState(err) == failedTransaction {
		return fmt.Errorf("the route ignored the error of one of its statements: %w", err)
	}
	return err
}

type requestKey struct{}

// RequestID returns a text that is the same for every repeat of the request that
// [HTTP] is running, and for no other request.
func RequestID(ctx context.Context) string {
	id, _ := ctx.Value(requestKey{}).(string)
	return id
}
