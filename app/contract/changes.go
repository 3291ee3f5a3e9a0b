package contract

import (
	"cmp"
	"fmt"
	"slices"
)

// changes finds what has changed since an earlier document, in a way that would break a reader, a producer or a client.
func changes(before, now Document) Verdict {
	var v Verdict
	compared, fields := 0, 0
	for _, old := range before.terms {
		heirs := where(now.terms, old.isFollowedBy)
		if same := where(heirs, func(t term) bool { return t.owner == old.owner }); len(same) > 0 {
			heirs = same
		}
		if len(heirs) == 0 {
			v.fail(old, "", map[direction]string{send: "it is no longer sent", receive: "it is no longer read"}[old.direction])
			continue
		}
		var nearest Verdict
		var itsFields int
		for i, heir := range heirs { // If its consumer was renamed or removed, the one that is most like it stands in.
			if found, n := changesOf(old, heir); i == 0 || len(found.Breaks) < len(nearest.Breaks) {
				nearest, itsFields = found, n
			}
		}
		v.Breaks, v.Notes = append(v.Breaks, nearest.Breaks...), append(v.Notes, nearest.Notes...)
		compared++
		fields += itsFields
	}

	what := "messages"
	if before.routes {
		what = "requests and answers"
	}
	v.Compared = fmt.Sprintf("an earlier document of %s; %s compared: %d, and fields: %d", now.Service, what, compared, fields)
	if len(before.terms) == 0 && !before.ByMillrace { // One of Millrace's says for certain that there were none.
		v.Breaks = append(v.Breaks, "nothing was compared: it has no operations")
	}
	return v
}

func (old term) isFollowedBy(now term) bool {
	sameName := old.name == now.name || !old.byMillrace && old.isTakenBy(now)
	return old.direction == now.direction && old.place == now.place && sameName
}

func changesOf(old, now term) (v Verdict, fields int) {
	fit := reads(now.format, old.format)
	if old.direction == send { // Its readers need not be Millrace's, and may take nothing else.
		fit = written(now.format) == written(old.format)
	}
	if !fit && old.format != "" {
		v.fail(old, "", fmt.Sprintf("its format was %s, and is now %s", old.format, now.format))
	}
	if old.direction == send && old.orderingKey != "" && old.orderingKey != now.orderingKey {
		v.fail(old, "", fmt.Sprintf("its ordering key was %s, and is now %s", old.orderingKey, cmp.Or(now.orderingKey, "not declared")))
	}
	for _, need := range now.needs {
		if !slices.Contains(old.needs, need) {
			v.fail(old, "", "it now needs "+need)
		}
	}
	if old.subpaths && !now.subpaths {
		v.fail(old, "", "it no longer serves the paths below its own")
	}
	if old.status != now.status && now.status == anySuccess {
		v.add(old, misfit{reason: noted, cause: "that its status is still " + old.status}, nil)
	} else if old.status != now.status && old.status != anySuccess {
		v.fail(old, "", fmt.Sprintf("its status was %s, and is now %s", old.status, now.status))
	}

	switch {
	case old.payload == nil:
		return v, 0
	case now.payload == nil:
		v.fail(old, "", gone)
		return v, 0
	}
	writer, reader, words := old, now, editOfWhatIsRead
	if old.direction == send {
		writer, reader, words = now, old, editOfWhatIsSent
	}
	misfits, fields := deliver(writer, reader, false)
	for _, m := range misfits {
		v.add(old, m, words)
	}
	lost(old.ownFields(), now.ownFields(), "", func(path, text string) {
		if !old.flatEnvelope().hasPath(path) && !now.flatEnvelope().hasPath(path) {
			v.fail(old, path, text)
		}
	})
	v.sort()
	return v, fields
}

const gone = "it is gone, or renamed"

func editOfWhatIsSent(m misfit) string {
	return map[reason]string{
		otherValue:   fmt.Sprintf("it was %s, and is now %s", m.read, m.sent),
		mayBeNull:    "it may now be null",
		mayBeLeftOut: "it may now be left out",
		neverSent:    gone,
		notTaken:     "it is new, and no other fields were allowed",
	}[m.reason]
}

func editOfWhatIsRead(m misfit) string {
	return map[reason]string{
		otherValue:   fmt.Sprintf("it was %s, and is now %s", m.sent, m.read),
		mayBeNull:    "it may no longer be null",
		mayBeLeftOut: "it is now required",
		neverSent:    "it is new, and required; give it omitempty, or make it a pointer",
		notTaken:     "it is no longer taken",
	}[m.reason]
}

// lost reports two edits that leave every value valid, so that no comparison of schemas finds them: a field that is gone,
// on which others may count, and a value that is now read by a method, which may refuse it. now is Millrace's, so it has an end.
func lost(old, now *shape, path string, report func(path, text string)) {
	readBy := func(v variant) string { return v.first(func(p *shape) string { return p.readBy }) }
	for _, is := range variants(now) {
		for _, was := range variantsOfKind(old, is.kind) {
			switch {
			case readBy(is) != "" && readBy(is) != readBy(was):
				report(path, "it is now read by its type's own method, in "+readBy(is)+", which may refuse what was taken")
			case !is.isTyped(): // It is any value.
			case is.kind == arrayKind:
				lost(was.item(0), is.item(0), path+"[]", report)
			case is.kind == objectKind:
				lostFields(was, is, path, report)
			}
		}
	}
}

func lostFields(was, is variant, path string, report func(path, text string)) {
	for _, name := range was.names() {
		old, _ := was.field(name)
		if now, declared := is.field(name); declared {
			lost(old, now, path+"."+name, report)
		} else if len(variants(old)) > 0 {
			report(path+"."+name, gone)
		}
	}
	old, hadOthers := was.otherFields()
	now, hasOthers := is.otherFields()
	switch {
	case hasOthers:
		keys := func(v variant) *shape { return v.inner(func(p *shape) *shape { return p.fieldNames }) }
		lost(keys(was), keys(is), path+".(key)", report)
		lost(old, now, path+".*", report)
	case hadOthers && len(variants(old)) > 0:
		report(path+".*", gone)
	}
}
