package consume

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/waiting"
)

// park tries to write a message's dead letter until that is committed, or ctx ends.
func (c *Consumer) park(ctx context.Context, d *delivery, r result) result {
	if d.source == fromOperator && failure.IsOutage(r.cause) { // Its dead letter keeps the first cause.
		return r
	}
	for failures := 1; ; failures++ {
		err := c.writeLetter(ctx, d, r.cause)
		switch {
		case err == nil:
			return r
		case errors.Is(err, deadletter.ErrDiscarded):
			return result{outcome: Discarded}
		case ctx.Err() != nil:
			return result{outcome: again}
		}
		c.observer.waited(d, fmt.Errorf("park a message: %w", err))
		pause.Backoff(ctx, failures)
	}
}

func (c *Consumer) writeLetter(ctx context.Context, d *delivery, cause error) error {
	digest := d.digest()
	untyped, err := c.untypedDigests(ctx, c.db, []*delivery{d})
	if err != nil {
		return err
	}
	if len(untyped) > 0 {
		digest = untyped[0]
	}
	letter := deadletter.Letter{
		Consumer:  c.spec.Name,
		MessageID: d.envelope.ID,
		Reason:    cause.Error(),
		Attempts:  max(d.attempts, 1),
		Blocks:    c.mayYetApply(cause),
	}
	if !d.keyless {
		letter.Key = d.key
	}
	id, err := deadletter.Store(ctx, c.db, letter, digest, d.msg, d.names()...)
	if err != nil {
		return err
	}
	// The cause is left out of the log, because it may quote the payload.
	c.observer.about(d).Error("message parked; see dead-letters show", "deadLetter", id)
	if !c.holdsKey(d, cause) || d.source == fromOperator {
		return nil
	}
	return c.changeLine(ctx, d, func(db postgres.Querier) error { return waiting.Hold(ctx, db, c.spec.Name, d.key, id) })
}

// mayYetApply reports whether a parked message keeps its place in its key's order.
func (c *Consumer) mayYetApply(cause error) bool {
	if errors.Is(cause, errUnhandled) {
		return false
	}
	return c.options.HoldKey || !failure.IsPermanent(cause) ||
		errors.Is(cause, errOutcomeUnknown) || errors.Is(cause, failure.ErrFatal)
}

// holdsKey reports whether the later messages of its key wait for a parked one.
func (c *Consumer) holdsKey(d *delivery, cause error) bool {
	return c.mayYetApply(cause) && !c.options.SkipParked && !d.keyless
}

// HoldsOnCancel is holdsKey for the messages that wait under a key, if an operator parks them.
func HoldsOnCancel(c handlers.Consumer, key string) bool {
	return !c.Options.SkipParked && c.Schedule == nil && !strings.HasPrefix(key, noKey)
}

// digest names the message's dead letter. A replay finds its letter even if the message now reads differently.
func (d *delivery) digest() []byte {
	if d.replay.Digest != nil {
		return d.replay.Digest
	}
	return deadletter.Digest(d.envelope, d.msg)
}

// untypedDigests finds the letters and discards that these messages got before digests held the type.
func (c *Consumer) untypedDigests(ctx context.Context, db postgres.Querier, deliveries []*delivery) (own [][]byte, _ error) {
	digests := make([][]byte, len(deliveries))
	for i, d := range deliveries {
		digests[i] = deadletter.UntypedDigest(d.envelope.ID, d.msg.Payload)
	}
	found, err := deadletter.Under(ctx, db, c.spec.Name, digests)
	for i, d := range deliveries {
		parked, exists := found[string(digests[i])]
		if exists && d.replay.Digest == nil && (parked == nil || c.decoder.typeOf(ctx, parked) == d.envelope.Type) {
			own = append(own, digests[i])
		}
	}
	return own, err
}

// mayBeParked is false for most messages. Most consumers have no dead letters or discards, and
// once a query has shown that, the messages that had arrived by then cannot have one.
func (c *Consumer) mayBeParked(d *delivery) bool { return d.number > c.neverParked.Load() }

// unpark deletes, in the handler's transaction, the dead letters of messages that
// have now got through, by a replay or by a redelivery. It fails for one that has been discarded.
func (c *Consumer) unpark(ctx context.Context, tx *sql.Tx, deliveries []*delivery) error {
	var candidates []*delivery
	var digests [][]byte
	for _, d := range deliveries {
		if c.mayBeParked(d) {
			candidates = append(candidates, d)
			digests = append(digests, d.digest())
		}
	}
	if len(candidates) == 0 {
		return nil
	}
	arrived := c.arrivals.Load()
	hasLetters, err := deadletter.Release(ctx, tx, c.spec.Name, digests)
	if err != nil {
		return err
	}
	if !hasLetters {
		c.neverParked.Store(arrived)
		return nil
	}
	if digests, err = c.untypedDigests(ctx, tx, candidates); err == nil && len(digests) > 0 {
		_, err = deadletter.Release(ctx, tx, c.spec.Name, digests)
	}
	return err
}

// checkDiscarded fails for a message that has been.
func (c *Consumer) checkDiscarded(ctx context.Context, d *delivery) error {
	if !c.mayBeParked(d) {
		return nil
	}
	untyped := deadletter.UntypedDigest(d.envelope.ID, d.msg.Payload)
	return deadletter.CheckDiscarded(ctx, c.db, c.spec.Name, d.digest(), untyped)
}

// forget deletes the dead letter of a replayed message that turns out to hold nothing for the consumer.
func (c *Consumer) forget(ctx context.Context, d *delivery, r result) result {
	if d.source != fromOperator || !d.isIgnored() {
		return r
	}
	if _, err := deadletter.Release(ctx, c.db, c.spec.Name, [][]byte{d.digest()}); err != nil {
		return result{outcome: Parked, cause: err}
	}
	return r
}
