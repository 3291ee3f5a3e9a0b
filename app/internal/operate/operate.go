// Package operate has what the operator, the console, history and erasure share. The core does not link it.
package operate

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/postgres"
)

// Service is a service as an operator reaches it.
type Service struct {
	*service.Service
	service.Parts
}

// Of returns what the extras need of svc.
func Of(svc *service.Service) Service { return Service{svc, svc.Parts()} }

// Patience is how long an operator waits for a server, before being told that it does not answer.
const Patience = 4 * time.Second

// Promptly gives up on ask after [Patience], even if a frozen server keeps it from returning.
func Promptly[T any](ctx context.Context, ask func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	return contain.Call(ctx, func() (T, error) { return ask(ctx) })
}

// Explain names the database in an error that means it is away, and says what to try.
func (s Service) Explain(err error) error {
	if err == nil || errors.As(err, new(explained)) {
		return err
	}
	return explained{s.describe(err)}
}

// explained keeps an error from being explained twice.
type explained struct{ error }

func (e explained) Unwrap() error { return e.error }

func (s Service) describe(err error) error {
	name := strings.TrimSpace("the database " + s.Config.DatabaseName)
	switch {
	case errors.Is(err, context.DeadlineExceeded), postgres.HasCode(err, "57014"): // query_canceled
		return fmt.Errorf("%s did not answer in time; check that PostgreSQL is running, and not overloaded", name)
	case postgres.IsRefused(err), errors.Is(err, postgres.ErrReadOnly):
		return fmt.Errorf("%s cannot be used: %w", name, postgres.Explain(err))
	case postgres.IsTransient(err):
		return fmt.Errorf("%s is away or busy; check the address, and that PostgreSQL is running (%w)", name, err)
	}
	return err
}

// InHand counts the messages that this process has taken for a consumer, and that its brokers do not count.
func (s Service) InHand(c handlers.Consumer) (n int64) {
	for _, broker := range s.Brokers {
		n += broker.Held(s.Group(c))
	}
	return n
}

// HasTable reports whether the database has a table that comes with a broker or an extra.
// It does not go by what this program links, since another build may have made the table and filled it.
func (s Service) HasTable(ctx context.Context, name string) (exists bool, err error) {
	err = s.DB.QueryRowContext(ctx, `SELECT to_regclass($1) IS NOT NULL`, name).Scan(&exists)
	return exists, err
}
