package contract

import (
	"fmt"
	"slices"
	"strings"
)

// meeting compares what each of two services sends with what the other reads.
type meeting struct {
	Verdict
	sent            []term // what any of the given services sends
	fields, ignored int
}

// meet also returns how many types it has compared, or has found to be ignored on purpose.
func meet(ours, theirs Document, sent []term) (_ Verdict, types int) {
	m := meeting{sent: sent}
	toThem, toUs := m.oneWay(ours, theirs), m.oneWay(theirs, ours)
	m.Compared = fmt.Sprintf("types sent to %s: %d, and read from it: %d; fields compared: %d", theirs.Service, toThem, toUs, m.fields)
	if m.ignored > 0 {
		m.Compared += fmt.Sprintf("; types ignored: %d", m.ignored)
	}
	return m.Verdict, toThem + toUs + m.ignored
}

// oneWay returns how many types pass from one service to the other.
func (m *meeting) oneWay(from, to Document) int {
	types := map[[2]string]bool{} // Several operations may send one.
	readers := where(to.terms, isRead)
	for _, w := range where(from.terms, isSent) {
		onTopic := where(readers, func(r term) bool { return r.place == w.place })
		for _, r := range onTopic {
			if w.format != "" && r.format != "" && !reads(r.format, w.format) {
				m.fail(w, "", fmt.Sprintf("%s sends the format %s, and %s reads %s", from.Service, w.format, to.Service, r.format))
			}
		}
		takers := where(onTopic, w.isTakenBy)
		for _, r := range takers {
			misfits, fields := deliver(w, r, r.byMillrace)
			for _, found := range misfits {
				m.add(w, found, between(from.Service, to.Service))
			}
			m.fields += fields
		}
		if len(takers) > 0 {
			types[[2]string{w.place, w.name}] = true
			continue
		}
		m.findRenamed(w, readers, from.Service, to.Service)
		if slices.ContainsFunc(onTopic, w.isIgnoredBy) {
			m.ignored++
		} else if len(onTopic) > 0 {
			m.add(w, misfit{reason: noted, cause: to.Service + " reads the topic, and neither takes nor ignores this type"}, nil)
		}
	}
	return len(types)
}

// findRenamed is for a type that nobody takes. That is an added one, unless a reader waits for one that nobody sends.
func (m *meeting) findRenamed(w term, readers []term, from, to string) {
	for _, r := range readers {
		otherType := r.place == w.place && !w.isIgnoredBy(r)
		otherTopic := r.place != w.place && len(w.types) > 0 && len(r.types) > 0 && w.isTakenBy(r)
		if !otherType && !otherTopic {
			continue
		}
		switch fed := slices.ContainsFunc(m.sent, r.isFedBy); {
		case otherType && !fed:
			m.fail(r, "", fmt.Sprintf("%s reads it, but %s does not send it, and sends %s", to, from, w.types[0]))
		case otherTopic && !fed:
			m.fail(r, "", fmt.Sprintf("%s reads it, but %s sends it to the %s", to, from, w.place))
		case otherTopic:
			m.add(w, misfit{reason: noted, cause: fmt.Sprintf("%s sends it, and %s reads that type only on the %s", from, to, r.place)}, nil)
		}
	}
}

func between(writer, reader string) wording {
	return func(m misfit) string {
		return map[reason]string{
			otherValue:   fmt.Sprintf("%s sends %s, and %s reads %s", writer, m.sent, reader, m.read),
			mayBeNull:    fmt.Sprintf("%s may send null, and %s does not take that", writer, reader),
			mayBeLeftOut: fmt.Sprintf("%s requires it, but %s may leave it out", reader, writer),
			neverSent:    fmt.Sprintf("%s reads it, but %s does not send it", reader, writer),
			notTaken:     fmt.Sprintf("%s may send it, but %s does not allow it", writer, reader),
		}[m.reason]
	}
}

func isSent(t term) bool { return t.direction == send }
func isRead(t term) bool { return t.direction == receive }

func (t term) isFedBy(w term) bool { return w.place == t.place && w.isTakenBy(t) }

func (t term) isIgnoredBy(reader term) bool {
	reader.types = reader.ignores
	return len(reader.ignores) > 0 && t.isTakenBy(reader)
}

// unfed names what a service reads and none of the given ones sends. It returns "" if there is nothing.
func unfed(d Document, sent []term) string {
	var names []string
	for _, r := range where(d.terms, isRead) {
		if !slices.ContainsFunc(sent, r.isFedBy) {
			names = append(names, r.place+", "+r.name)
		}
	}
	if names == nil {
		return ""
	}
	return fmt.Sprintf("not checked: what %s reads, and no given document sends: %s", d.Service, strings.Join(sortedSet(names), "; "))
}

// nothingCompared shows both sides, since the cause is most often a name.
func nothingCompared(ours, theirs Document) string {
	topics := func(d Document, in func(term) bool) string {
		var names []string
		for _, t := range where(d.terms, in) {
			names = append(names, strings.TrimPrefix(t.place, "topic "))
		}
		if names = sortedSet(names); len(names) > 10 {
			names = append(names[:10], "others")
		} else if names == nil {
			return "no topic"
		}
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("nothing was compared, since no type passes between the two: %s sends to %s and reads %s; %s sends to %s and reads %s",
		theirs.Service, topics(theirs, isSent), topics(theirs, isRead), ours.Service, topics(ours, isSent), topics(ours, isRead))
}
