package handlers

import (
	"context"

	"example.com/millrace/internal/engine"
)

// Group is one consumer for several event types, each with a struct and a function of its
// own. A key's events keep their order across those types, which separate consumers cannot promise.
func Group(name, topic string, members ...Member) Consumer {
	all := make([]engine.Handler, len(members))
	for i, member := range members {
		all[i] = member.handler
	}
	return engine.NewConsumer(name, topic, all...)
}

// Member is one of a [Group]'s handlers.
type Member struct{ handler engine.Handler }

// On is [Plain] for a group.
func On[E Event](handle func(context.Context, *Tx, E) error, options ...Option[E]) Member {
	return asMember(Plain("", "", handle, options...))
}

// OnCall is [Call] for a group.
func OnCall[E Event, Answer any](
	call func(ctx context.Context, idempotencyKey string, e E) (Answer, error),
	record func(context.Context, *Tx, E, Answer) error,
	options ...Option[E],
) Member {
	return asMember(Call("", "", call, record, options...))
}

// asMember puts the event's name before its business key. Otherwise an order's
// cancellation would be taken for a conflicting copy of its placement.
func asMember(c Consumer) Member {
	h := *engine.OnlyHandler(&c)
	h.KeyPrefix = engine.WireName(h.GoType) + ":"
	return Member{h}
}
