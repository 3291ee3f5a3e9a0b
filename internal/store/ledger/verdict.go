package ledger

import (
	"errors"
	"fmt"
	"slices"
)

// judge returns the build with what it inherits, or else all the reasons why it may not start.
//
// A build is compared with every version that was not forgotten, of any consumer and any service, and not only
// with the one that runs. A version that was rolled back long ago has left its markers and its effects all the same.
func (past History) judge(build History) (accepted History, err error) {
	var reasons []error
	for _, v := range build {
		own := past.of(v.Consumer)
		var reason error
		v.Handlers, reason = own.inherit(v)
		if !own.includes(v) {
			reasons = append(reasons, reason, own.remembered().checkChanges(v), past.remembered().checkTakeover(v, own, build))
		}
		accepted = append(accepted, v)
	}
	if err := errors.Join(reasons...); err != nil {
		return nil, fmt.Errorf("this build may not start: %w", err)
	}
	return accepted, nil
}

// includes reports whether v has run before, which makes it a restart or a rollback.
func (past History) includes(v Version) bool {
	return slices.ContainsFunc(past, func(old Version) bool {
		return v.Service == old.Service && v.Topic == old.Topic &&
			slices.EqualFunc(v.Handlers, old.Handlers, func(a, b Handler) bool {
				return slices.Equal(a.Types, b.Types) && slices.Equal(a.KeyedBy, b.KeyedBy)
			})
	})
}

// onPurpose is the way out for a change that is meant.
func onPurpose(consumer string) string {
	return "To change it on purpose, let " + consumer + " finish its backlog and all that waits, stop the replicas, and run: forget " + consumer
}

// checkChanges compares a consumer with its own earlier versions. Each type
// is compared with the last version that handled it, which was compared with those before it.
func (past History) checkChanges(v Version) error {
	for _, old := range past {
		switch {
		case old.isUndescribed():
		case old.Service != v.Service:
			return fmt.Errorf("the consumer %s belongs to the service %s, and this is %s. Under another name it would call providers "+
				"under new keys, and two services would skip each other's messages. Set SERVICE_NAME=%[2]s, or give this service "+
				"a schema of its own. %[4]s", v.Consumer, old.Service, v.Service, onPurpose(v.Consumer))
		case old.Topic != v.Topic:
			return fmt.Errorf("the consumer %s read the topic %q, and would now read %q, leaving behind what it has not read. %s",
				v.Consumer, old.Topic, v.Topic, onPurpose(v.Consumer))
		}
	}
	for _, h := range v.Handlers {
		for _, eventType := range h.Types {
			if was, _, handled := past.lastHandler(eventType); handled && !h.keyedAlike(was) {
				return fmt.Errorf("the consumer %s recognised a duplicate of %s by %s, and would now go by %s, so it would apply "+
					"events again. Put KeyedBy back as it was. %s", v.Consumer, eventType, was.key(), h.key(), onPurpose(v.Consumer))
			}
		}
	}
	return nil
}

// keyedAlike is exact about whether there is a business key. About what the key is made of it can only refuse:
// a change that it misses is caught by the event's id, in package idempotency.
func (h Handler) keyedAlike(other Handler) bool {
	if h.KeyedBy == nil || other.KeyedBy == nil {
		return len(h.KeyedBy) == len(other.KeyedBy)
	}
	return h.KeyedBy[0] == other.KeyedBy[0] || h.KeyedBy[1] == other.KeyedBy[1]
}

func (h Handler) key() string {
	if h.KeyedBy == nil {
		return "its event id"
	}
	return fmt.Sprintf("the business key %q", h.KeyedBy[0])
}

// checkTakeover looks for work that v takes over from another consumer, whose markers it does not have.
func (past History) checkTakeover(v Version, own, build History) error {
	for _, old := range slices.Backward(past) {
		if old.Consumer == v.Consumer {
			continue
		}
		eventType := v.takesFrom(old, own, build.latest(old.Consumer))
		if eventType == "" {
			continue
		}
		gone := len(build.of(old.Consumer)) == 0
		ifNew := "If its work is really new, first run: forget " + old.Consumer
		if gone && !old.Retired {
			ifNew = "If its work is really new, first run with this build: retire " + old.Consumer
		}
		switch {
		case !old.isUndescribed() && old.Service != v.Service:
			return fmt.Errorf("the consumer %s would take the type %s, which the consumer %s of the service %s has handled in this "+
				"schema. That looks like a rename, and would apply events again. Set SERVICE_NAME=%[4]s and the option "+
				"RenamedFrom: %[3]q, or give this service a schema of its own. If %[4]s is over and this work is really new, "+
				"first run: forget %[3]s", v.Consumer, eventType, old.Consumer, old.Service)
		case gone && len(own) == 0:
			return fmt.Errorf("the consumer %s is new and %s is gone, which looks like a rename. Under a new name it would apply "+
				"again what the broker still holds. Give it the option RenamedFrom: %[2]q. %s", v.Consumer, old.Consumer, ifNew)
		default:
			return fmt.Errorf("the type %s would move from the consumer %s to %s, which does not have its markers and would apply "+
				"events again. Leave its handler in %[2]s. %[4]s", eventType, old.Consumer, v.Consumer, ifNew)
		}
	}
	return nil
}

// takesFrom returns a type that v has never had, and that old may have applied and has given up. now is what old has become.
//
// Two handlers that have been accepted for one type, or take it in the same build,
// do different work. So v may also take the other names that old has had for that type.
func (v Version) takesFrom(old Version, own History, now Version) string {
	own = own.where(func(earlier Version) bool { return earlier.isUndescribed() || earlier.Topic == v.Topic })
	for _, h := range v.Handlers {
		bothTake := func(name string) bool { return h.takes(name) && (now.handles(name) || own.handled(name)) }
		for _, eventType := range h.Types {
			if own.handled(eventType) {
				continue
			}
			if old.isUndescribed() && now.Consumer == "" && !slices.ContainsFunc(own, Version.isUndescribed) {
				return eventType
			}
			for _, former := range old.Handlers {
				if old.Topic == v.Topic && old.Cron == v.Cron && former.takes(eventType) && !slices.ContainsFunc(former.Types, bothTake) {
					return eventType
				}
			}
		}
	}
	return ""
}
