package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/pubsub"
)

// catchUpTime is how long a consumer has to work off its backlog after a start or a stall, before it is pruned all the same.
const catchUpTime = 10 * time.Minute

// pruner deletes what is older than the retention, but no marker of a consumer that is behind.
// That one's messages are still on the broker, and would become too old if its pruning went on.
type pruner struct {
	*Service
	wellSince map[string]time.Time // by consumer, since when it has run without a problem
}

func (s *Service) prune(ctx context.Context) {
	p := pruner{s, map[string]time.Time{}}
	retention := s.config.Retention
	shortest := retention
	for _, c := range s.consumers {
		shortest = min(shortest, cmp.Or(c.Options.KeyRetention, retention))
	}
	interval := min(max(shortest/4, 100*time.Millisecond), time.Minute)
	for running := true; running; running = pause.For(ctx, interval) {
		err := errors.Join(p.pruneMarkers(ctx), pubsub.Prune(ctx, s.pools.chores, retention))
		if err != nil && ctx.Err() == nil {
			s.config.Log.Warn("pruning failed, will try again", "error", err)
		}
	}
}

func (p pruner) pruneMarkers(ctx context.Context) error {
	behind, err := p.findBehind(ctx)
	if err != nil {
		return fmt.Errorf("find the consumers that are behind: %w", err)
	}
	versions, err := ledger.Read(ctx, p.pools.chores)
	if err != nil {
		return err
	}
	retentions := versions.KeyRetentions()
	for _, consumer := range behind {
		retentions[consumer] = 0
	}
	_, err = idempotency.Pruning{
		Transact: p.pools.chores.TransactSQL, Retention: p.config.Retention, RetentionOf: retentions,
		Keep: waiting.InUse + " OR p.consumer IN (SELECT consumer " + readmodel.Behind + ")",
	}.Run(ctx)
	return err
}

// findBehind returns the consumers that are stalled on any replica. It adds those that have
// a backlog while no replica runs them, or soon after their stall or this replica's start.
func (p pruner) findBehind(ctx context.Context) (behind []string, err error) {
	type report struct {
		consumer       string
		stalled, holds bool
	}
	reports, err := postgres.Select(ctx, p.pools.chores, func(r *report) []any { return []any{&r.consumer, &r.stalled, &r.holds} }, `
		SELECT consumer, bool_or(problem <> ''), bool_or(held > 0) FROM millrace_consumer_replicas
		WHERE seen_at > now() - interval '10 seconds' GROUP BY consumer`)
	if err != nil {
		return nil, err
	}
	running := map[string]report{}
	for _, r := range reports {
		running[r.consumer] = r
		if r.stalled {
			behind = append(behind, r.consumer)
		}
	}
	for _, c := range p.consumers {
		r, runs := running[c.Name]
		since, wasWell := p.wellSince[c.Name]
		switch {
		case !runs || r.stalled:
			delete(p.wellSince, c.Name)
		case !wasWell:
			p.wellSince[c.Name] = time.Now()
		case time.Since(since) > catchUpTime:
			continue
		}
		if !r.stalled && (r.holds || p.mayHaveBacklog(ctx, c)) {
			behind = append(behind, c.Name)
		}
	}
	return behind, nil
}

func (p pruner) mayHaveBacklog(ctx context.Context, c handlers.Consumer) bool {
	if c.Topic == "" { // It has a schedule.
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for _, broker := range p.brokers {
		backlog, err := broker.Backlog(ctx, c.Topic, p.Group(c))
		if err != nil || backlog+broker.Held(p.Group(c)) > 0 {
			return true
		}
	}
	return false
}
