package demo

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/demo/edits"
	"example.com/millrace/internal/pause"
)

// build is what a replica of the chaos test has been made from.
type build struct {
	Edits edits.Build
	Bad   bool // It fails every message.
}

var errBadBuild = errors.New("this build fails every message")

func failEverything(message.HandlerFunc) message.HandlerFunc {
	return func(*message.Message) ([]*message.Message, error) { return nil, errBadBuild }
}

// deploys take seconds each, so replicas are killed and frozen meanwhile.
func (c *chaos) deploys() []chaosFault {
	return []chaosFault{
		{"deploy", 8, c.deployEdits},
		{"deploy: rollback", 3, c.rollBack},
		{"deploy: a bad build, and back", 1, c.deployBadBuild},
	}
}

// deployEdits rolls out a build with some of the edits.
func (c *chaos) deployEdits(ctx context.Context) error {
	var next build
	for _, edit := range edits.All {
		if c.builds.IntN(3) == 0 {
			next.Edits = append(next.Edits, edit)
		}
	}
	c.previous = c.current
	return c.deploy(ctx, next)
}

func (c *chaos) rollBack(ctx context.Context) error {
	c.previous, c.current = c.current, c.previous
	return c.deploy(ctx, c.current)
}

// deployBadBuild lets it run for a few seconds, and then goes back.
func (c *chaos) deployBadBuild(ctx context.Context) error {
	good := c.current
	if err := c.deploy(ctx, build{Edits: good.Edits, Bad: true}); err != nil {
		return err
	}
	pause.For(ctx, time.Duration(1+c.builds.IntN(4))*time.Second)
	return c.deploy(ctx, good)
}

// deploy replaces the replicas in turn.
func (c *chaos) deploy(ctx context.Context, b build) error {
	c.current = b
	for i := range c.replicas {
		grace, cancel := context.WithTimeout(ctx, time.Second)
		next, err := c.replace(grace, &c.replicas[i], b)
		if err == nil {
			_ = next.await(grace, next.ready) // The deploy rolls on if this one is slow, or is killed.
		}
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

// replace lets a replica drain until ctx ends, and starts a build in its place.
func (c *chaos) replace(ctx context.Context, r *replica, b build) (*child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.checkAlive(); err != nil {
		return nil, err
	}
	r.job.Build = &b
	r.process.stop(ctx)
	err := c.respawn(r)
	return r.process, err
}

// replayBadBuilds does the one thing that is left to an operator.
func (c *chaos) replayBadBuilds(ctx context.Context) {
	// What fails here is tried again a moment later, or fails the audit.
	letters, _ := c.stage.service.Operator.DeadLetters(ctx, operator.Filter{Cause: errBadBuild.Error(), Limit: 1000})
	for _, letter := range letters {
		if _, err := c.stage.service.Operator.Replay(ctx, letter.ID, false); err == nil {
			c.replayed++
		}
	}
}
