package contract

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/input"
	"example.com/millrace/pubsub/event"
)

// term is one body that a service reads or writes.
type term struct {
	owner       string // the consumer or the module
	direction   direction
	place, name string  // as a failure names them, such as "topic orders" and "type OrderPlaced"
	fields      *schema // nil if there is no body

	// These are for an event.
	eventType, format, orderingKey string
	otherNames, ignores            []string
}

// Document is a contract that has been read back.
type Document struct {
	Service string
	text    []byte
	routes  bool
	terms   []term
}

// Read takes what [Service.AsyncAPI] or [Service.OpenAPI] has returned.
func Read(file io.Reader) (d Document, err error) {
	text, err := input.Read(file, 64<<20)
	if err != nil {
		return d, err
	}
	var events asyncAPI
	var routes openAPI
	if err := cmp.Or(json.Unmarshal(text, &events), json.Unmarshal(text, &routes)); err != nil {
		return d, fmt.Errorf("it is not the JSON that the contract command prints: %w", err)
	}
	if events.Info.Generator != generator {
		return d, errors.New("it is not a document that the contract command has printed")
	}
	d = Document{Service: events.Info.Title, text: text, routes: routes.Version != "", terms: routes.terms()}
	if !d.routes {
		d.terms, err = events.terms()
	}
	return d, err
}

// Command returns the command that prints a document of this kind.
func (d Document) Command() string {
	if d.routes {
		return "contract --openapi"
	}
	return "contract"
}

// like returns the service's present document of the same kind as d.
func (s Service) like(d Document) (Document, error) {
	describe := s.AsyncAPI
	if d.routes {
		describe = s.OpenAPI
	}
	text, err := describe()
	if err != nil {
		return Document{}, err
	}
	return Read(bytes.NewReader(text))
}

// Prints reports whether d is the service's present document, however it has been formatted since.
func (s Service) Prints(d Document) (bool, error) {
	now, err := s.like(d)
	return bytes.Equal(idempotency.CanonicalBody(now.text), idempotency.CanonicalBody(d.text)), err
}

// Verdict is what a comparison with one document has found.
type Verdict struct {
	Compared string // what was compared, in words
	Breaks   []string
}

// Check compares the service with each document. One with its own name is an earlier version, and any other is another service's.
func (s Service) Check(documents ...Document) (verdicts []Verdict, err error) {
	for _, d := range documents {
		now, err := s.like(d)
		if err != nil {
			return nil, err
		}
		var v Verdict
		switch {
		case d.Service == s.Name:
			v = Verdict{"an earlier document of " + s.Name, changes(d.terms, now.terms)}
		case d.routes:
			return nil, fmt.Errorf("the routes of %s say nothing about %s; give its AsyncAPI document", d.Service, s.Name)
		default:
			v = meet(now, d, documents)
		}
		slices.Sort(v.Breaks)
		v.Breaks = slices.Compact(v.Breaks)
		verdicts = append(verdicts, v)
	}
	return verdicts, nil
}

// changes lists what has changed in a way that would break a reader or a producer.
func changes(before, now []term) (breaks []string) {
	for _, old := range before {
		heirs := where(now, func(t term) bool { return t.direction == old.direction && t.place == old.place && t.name == old.name })
		if same := where(heirs, func(t term) bool { return t.owner == old.owner }); len(same) > 0 {
			heirs = same
		}
		found := finding("", "it is no longer read")
		if isSent(old) {
			found = finding("", "it is no longer sent")
		}
		for i, heir := range heirs { // If its consumer was renamed or removed, the one that is most like it stands in.
			if differences := changesOf(old, heir); i == 0 || len(differences) < len(found) {
				found = differences
			}
		}
		breaks = append(breaks, old.naming(found)...)
	}
	return breaks
}

func changesOf(old, now term) (found []string) {
	fit := reads(now.format, old.format)
	if old.direction == send { // Its readers need not be Millrace's, and may take nothing else.
		fit = written(now.format) == written(old.format)
	}
	if !fit {
		found = append(found, finding("", "its format was %s, and is now %s", old.format, now.format)...)
	}
	if old.direction == send && old.orderingKey != "" && old.orderingKey != now.orderingKey {
		found = append(found, finding("", "its ordering key was %s, and is now %s", old.orderingKey, cmp.Or(now.orderingKey, "not declared"))...)
	}
	return append(found, changedFields(old.fields, now.fields, old.direction, "")...)
}

// meet compares what each of two services sends with what the other reads.
func meet(ours, theirs Document, all []Document) Verdict {
	sent := where(ours.terms, isSent)
	for _, d := range all {
		if d.Service != ours.Service {
			sent = append(sent, where(d.terms, isSent)...)
		}
	}
	toThem, breaksThem := deliver(ours, theirs, sent)
	toUs, breaksUs := deliver(theirs, ours, sent)
	return Verdict{
		fmt.Sprintf("types sent to %s: %d, and read from it: %d", theirs.Service, toThem, toUs),
		slices.Concat(breaksThem, breaksUs),
	}
}

// deliver checks one direction. It returns how many types pass that way. sent is what any known service sends.
func deliver(from, to Document, sent []term) (types int, breaks []string) {
	for _, w := range where(from.terms, isSent) {
		readers := where(to.terms, func(r term) bool { return r.direction == receive && r.place == w.place })
		takers := where(readers, w.isTakenBy)
		types += min(len(takers), 1)
		for _, r := range readers {
			if !reads(r.format, w.format) {
				found := finding("", "%s sends the format %s, and %s reads %s", from.Service, w.format, to.Service, r.format)
				breaks = append(breaks, w.naming(found)...)
			}
		}
		for _, r := range takers {
			breaks = append(breaks, w.naming(meeting{from.Service, to.Service}.misfits(w.fields, r.fields, ""))...)
		}
		// A type that nobody takes is an added one. But if a reader waits for one that nobody sends, it has been renamed.
		for _, r := range readers {
			fed := slices.ContainsFunc(sent, func(other term) bool { return other.place == r.place && other.isTakenBy(r) })
			if len(takers) == 0 && !fed && !slices.Contains(r.ignores, w.eventType) {
				found := finding("", "%s reads it, but %s does not send it, and sends %s", to.Service, from.Service, w.eventType)
				breaks = append(breaks, r.naming(found)...)
			}
		}
	}
	return types, breaks
}

func isSent(t term) bool { return t.direction == send }

func (t term) isTakenBy(reader term) bool {
	return slices.ContainsFunc(append([]string{reader.eventType}, reader.otherNames...), func(name string) bool {
		return strings.EqualFold(name, t.eventType) || t.format != defaultFormat && name == event.LastPart(t.eventType)
	})
}

func (t term) naming(found []string) (breaks []string) {
	for _, text := range found {
		breaks = append(breaks, t.place+", "+t.name+text)
	}
	return breaks
}

func where(terms []term, keep func(term) bool) []term {
	return slices.DeleteFunc(slices.Clone(terms), func(t term) bool { return !keep(t) })
}
