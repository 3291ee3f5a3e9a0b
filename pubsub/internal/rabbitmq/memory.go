package rabbitmq

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// name tells this broker's rows from those of the other one in a swap.
func (s *Server) name() string {
	return strings.Join(slices.Sorted(slices.Values(s.nodes.addresses)), ",") + "/" + s.url.Path
}

// remember notes in the database that the group's queue is in use. After a failure, the next subscription does.
func (s *Server) remember(ctx context.Context, group string, tookOver bool) {
	if s.DB == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	_, _ = s.DB.ExecContext(ctx, `
		INSERT INTO millrace_broker_queues AS q VALUES ($1, $2, $3)
		ON CONFLICT (broker, queue) DO UPDATE SET took_over = true WHERE $3 AND NOT q.took_over`,
		s.name(), s.queueOf(group), tookOver)
}

func (s *Server) recall(ctx context.Context, group string) (used, tookOver bool, err error) {
	if s.DB == nil {
		return false, false, nil
	}
	err = s.DB.QueryRowContext(ctx,
		`SELECT count(*) > 0, count(*) FILTER (WHERE took_over) > 0 FROM millrace_broker_queues WHERE broker = $1 AND queue = $2`,
		s.name(), s.queueOf(group)).Scan(&used, &tookOver)
	return used, tookOver, err
}

func (s *Server) tookOver(ctx context.Context, group string) (bool, error) {
	_, tookOver, err := s.recall(ctx, group)
	if err != nil {
		return false, fmt.Errorf("ask the database whether %s was taken over: %w", s.formerQueue(group), err)
	}
	return tookOver, nil
}
