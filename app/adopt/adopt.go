// Package adopt makes markers from the rows that older code wrote, so that a consumer which takes that code's place repeats none of its work.
//
//	adoption, err := adopt.Module(adopt.EventIDs(charge, `SELECT event_id FROM charges`))
//	svc, err := service.New(service.Config{Modules: []handlers.Module{payments, adoption}, ...})
//
// Each time before the consumer subscribes, it waits until the older code has left the group or queue, and until
// the transactions that were open then have ended. It then makes the markers that are missing. They are never pruned.
// Remove the module once the older code is gone for good.
package adopt

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// Rows say which messages older code has handled in a consumer's place. Make them with [EventIDs] or [Keys].
type Rows struct {
	consumer handlers.Consumer
	query    string
	keyed    reflect.Type // the event of the handler whose business keys they are, or nil for event ids
}

// EventIDs takes a query whose one column has the ids of the events. It is for the consumer's handlers that have no KeyedBy.
func EventIDs(consumer handlers.Consumer, query string) Rows {
	return Rows{consumer: consumer, query: query}
}

// Keys takes a query whose one column has business keys, as the KeyedBy of the consumer's handler for E returns them.
func Keys[E handlers.Event](consumer handlers.Consumer, query string) Rows {
	return Rows{consumer: consumer, query: query, keyed: reflect.TypeFor[E]()}
}

// fit reports whether a handler's markers are what the query yields.
func (r Rows) fit(h job.Handler) bool {
	if h.BusinessKey == nil {
		return r.keyed == nil
	}
	return r.keyed == h.GoType
}

// Module returns the extra. The consumers themselves stay in their own modules. Each of their handlers
// needs rows that fit it: for one that the older code did not have, give a query that yields none.
func Module(rows ...Rows) (handlers.Module, error) {
	a := &adoption{byConsumer: map[string][]Rows{}, turn: semaphore.NewWeighted(1)}
	for _, r := range rows {
		r.query = strings.TrimRight(r.query, "; \t\n")
		a.byConsumer[r.consumer.Name] = append(a.byConsumer[r.consumer.Name], r)
	}
	for _, r := range rows {
		if err := checkFit(r.consumer, a.byConsumer[r.consumer.Name]); err != nil {
			return handlers.Module{}, err
		}
	}
	return handlers.Module{Name: "millrace_adopt", Check: a.check, Hooks: handlers.Hooks{BeforeSubscribe: a.beforeSubscribe}}, nil
}

// checkFit refuses markers that no handler would look for, and a handler that would find none.
func checkFit(c handlers.Consumer, rows []Rows) error {
	for _, h := range c.Handlers {
		switch {
		case slices.ContainsFunc(rows, func(r Rows) bool { return r.fit(h) }):
		case h.BusinessKey == nil:
			return fmt.Errorf("adopt: the consumer %s knows %s by its event id; give it adopt.EventIDs", c.Name, h.GoType)
		default:
			return fmt.Errorf("adopt: the consumer %s knows %s by its business key; give it adopt.Keys[%[2]s]", c.Name, h.GoType)
		}
	}
	for _, r := range rows {
		if !slices.ContainsFunc(c.Handlers, r.fit) {
			return fmt.Errorf("adopt: no handler of the consumer %s goes by what %q yields; remove that query", c.Name, r.query)
		}
	}
	return nil
}

type adoption struct {
	byConsumer map[string][]Rows

	// turn lets one consumer at a time make markers. Each needs two connections, and several could wait for each other's second.
	turn *semaphore.Weighted
}

func (a *adoption) check(ctx context.Context, db *sql.DB) (err error) {
	for _, rows := range a.byConsumer {
		err = errors.Join(err, tryQueries(ctx, postgres.New(db), rows))
	}
	return err
}

func (a *adoption) beforeSubscribe(ctx context.Context, s handlers.Subscription) error {
	rows := a.byConsumer[s.Consumer.PresentName]
	if len(rows) == 0 {
		return nil
	}
	db := postgres.New(s.DB).Within(postgres.Share{}, statementTimeout)

	// These faults are best shown while the older code is still running.
	if err := checkFit(s.Consumer, rows); err != nil {
		return err
	}
	if err := tryQueries(ctx, db, rows); err != nil {
		return err
	}
	if err := s.AwaitAlone(ctx); err != nil {
		return err
	}
	if err := awaitOpenTransactions(ctx, db); err != nil {
		return fmt.Errorf("adopt: wait for the older code's last writes: %w", err)
	}
	if err := a.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer a.turn.Release(1)
	for _, r := range rows {
		var prefix string
		if r.keyed != nil {
			prefix = s.Consumer.Handlers[slices.IndexFunc(s.Consumer.Handlers, r.fit)].KeyPrefix
		}
		err := db.TransactReadOnly(ctx, func(ctx context.Context, reading *postgres.Tx) error {
			return makeMarkers(ctx, reading, db, s.Consumer.Name, prefix, r.query)
		})
		if err != nil {
			return fmt.Errorf("adopt: make markers from %q: %w", r.query, err)
		}
	}
	return nil
}
