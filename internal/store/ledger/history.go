package ledger

import (
	"fmt"
	"slices"
	"time"
)

// History is versions in the order of their latest start.
type History []Version

func (past History) where(keep func(Version) bool) History {
	return slices.DeleteFunc(slices.Clone(past), func(v Version) bool { return !keep(v) })
}

func (past History) of(consumer string) History {
	return past.where(func(v Version) bool { return v.Consumer == consumer })
}

func (past History) remembered() History {
	return past.where(func(v Version) bool { return !v.Forgotten })
}

// latest returns the zero Version for a consumer that has none.
func (past History) latest(consumer string) Version {
	for _, v := range slices.Backward(past) {
		if v.Consumer == consumer {
			return v
		}
	}
	return Version{}
}

// KeyRetentions returns how long the consumers whose keys have ever expired now keep them, where zero is for good.
// It goes by the version that was deployed last, so that all replicas agree, whichever build they run.
func (past History) KeyRetentions() map[string]time.Duration {
	deployed := past.where(func(v Version) bool { return !v.Retired })
	retentions := map[string]time.Duration{}
	for _, v := range past.where(Version.letsKeysExpire) {
		if retention, hasKeys := slices.Concat(past, deployed).latest(v.Consumer).keyRetention(); hasKeys {
			retentions[v.Consumer] = retention
		}
	}
	return retentions
}

// lastHandler returns the handler that last had a type in this spelling, or else in another.
func (past History) lastHandler(eventType string) (_ Handler, forgotten, found bool) {
	exactly := func(h Handler) bool { return slices.Contains(h.Types, eventType) }
	loosely := func(h Handler) bool { return h.takes(eventType) }
	for _, takes := range []func(Handler) bool{exactly, loosely} {
		for _, v := range slices.Backward(past) {
			if i := slices.IndexFunc(v.Handlers, takes); i >= 0 {
				return v.Handlers[i], v.Forgotten, true
			}
		}
	}
	return Handler{}, false, false
}

func (past History) handled(eventType string) bool {
	return slices.ContainsFunc(past, func(v Version) bool { return v.handles(eventType) })
}

// TypesBeyond returns those of v's types that none of these versions has.
func (past History) TypesBeyond(v Version) (types []string) {
	for _, h := range v.Handlers {
		for _, eventType := range h.Types {
			if !past.handled(eventType) {
				types = append(types, eventType)
			}
		}
	}
	return types
}

// inherit returns v's handlers, each with what it inherits from the one that last took any of its types. So its
// markers go on when its event is renamed, or it moves into a group. Markers that were joined or split could not.
func (past History) inherit(v Version) (heirs Handlers, err error) {
	for _, h := range v.Handlers {
		heir := h
		heir.KeysExpire = v.letsKeysExpire() || slices.ContainsFunc(past, Version.letsKeysExpire)
		var firstName string
		for _, eventType := range h.Types {
			old, forgotten, found := past.lastHandler(eventType)
			if !found {
				continue
			}
			keyed := h.KeyedBy != nil && old.KeyedBy != nil
			joined := firstName != "" && old.KeyPrefix != heir.KeyPrefix
			split := slices.ContainsFunc(heirs, func(other Handler) bool { return other.KeyedBy != nil && other.KeyPrefix == old.KeyPrefix })
			switch {
			case keyed && (joined || split) && !forgotten:
				err = fmt.Errorf("the consumer %s has joined or split the keyed handler of %s, whose markers would no longer fit. "+
					"Give its types the handlers that they had. %s", v.Consumer, eventType, onPurpose(v.Consumer))
			case keyed && !joined && !split:
				heir.KeyPrefix = old.KeyPrefix
			}
			if firstName == "" {
				firstName = old.firstName(eventType)
				heir.Fields = old.Fields
			}
		}
		heir.FirstNames = past.firstNames(h.Types, firstName)
		heirs = append(heirs, heir)
	}
	return heirs, err
}

// firstNames takes a type that is added to a handler for a new name of the one that it had.
func (past History) firstNames(types []string, had string) map[string]string {
	names := map[string]string{}
	for _, eventType := range types {
		first := had
		if old, _, found := past.lastHandler(eventType); found {
			first = old.firstName(eventType)
		}
		if first != "" && first != eventType {
			names[eventType] = first
		}
	}
	return names
}
