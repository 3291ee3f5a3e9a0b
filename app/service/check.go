package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

// Check tries the database and each broker, changes nothing, and prints a line for each.
func (s *Service) Check(ctx context.Context, out io.Writer) (err error) {
	try := func(name string, probe func(context.Context) error) {
		ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		if cause := probe(ctx); cause != nil {
			fmt.Fprintf(out, "FAIL  %v\n", cause)
			err = errors.New("the check failed")
		} else {
			fmt.Fprintf(out, "ok    %s\n", name)
		}
	}
	try("DATABASE_URL", s.checkDatabase)
	if len(s.Brokers) == 0 {
		try("", func(context.Context) error { return ErrNoBroker })
	}
	for i, broker := range s.Brokers {
		try(brokerSettings[i]+" "+broker.String(), func(ctx context.Context) error {
			if err := broker.Ping(ctx); err != nil {
				return fmt.Errorf("%s: %w", brokerSettings[i], err)
			}
			for _, c := range s.consumers {
				if _, err := broker.Backlog(ctx, c.Topic, s.Group(c)); err != nil {
					fmt.Fprintf(out, "note  %s cannot read %s on %s yet: %v; serve creates what is missing, if these credentials may\n", s.Group(c), c.Topic, broker, err)
				}
			}
			return nil
		})
	}
	return err
}

func (s *Service) checkDatabase(ctx context.Context) error {
	if s.background == nil {
		return ErrNoDatabase
	}
	var standby, hasSchema, durable bool
	err := s.background.QueryRowContext(ctx, `SELECT pg_is_in_recovery(), current_schema() IS NOT NULL, current_setting('synchronous_commit') <> 'off'`).
		Scan(&standby, &hasSchema, &durable)
	switch {
	case err != nil:
		return explainDatabase(err)
	case standby:
		return errors.New("DATABASE_URL: this is a read-only standby; name the primary")
	case !hasSchema:
		return errors.New("DATABASE_URL: no schema on the search_path exists; create it first")
	case !durable:
		return errors.New("DATABASE_URL: synchronous_commit is off, so a crash can lose an acked message; add synchronous_commit=on to the URL's options")
	}
	return nil
}
