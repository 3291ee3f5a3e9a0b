package contract

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Verdict is what a comparison with one document has found.
type Verdict struct {
	Compared string   // what was compared, in words and counts
	Breaks   []string // Each fails the check: a break, or something that could hide one and was not checked.
	Notes    []string // what else was not checked
}

// Limits says what no check can see.
const Limits = "not checked: what Validate and a type's own JSON methods do, what a field means, and how an ordering key is made from its fields"

// Check compares the service with each document. One with its own name is an earlier version, and any other is another service's.
func (s Service) Check(documents ...Document) ([]Verdict, error) {
	s.withStructs = true
	events, err := s.like(Document{})
	if err != nil {
		return nil, err
	}
	documents = slices.Clone(documents)
	sent := where(events.terms, isSent)
	for i, d := range documents {
		if d.routes && d.Service != s.Name {
			return nil, fmt.Errorf("the routes of %s say nothing about %s; give its AsyncAPI document", d.Service, s.Name)
		}
		documents[i].terms = s.onOurTopics(d.terms, events.terms)
		if d.Service != s.Name {
			sent = append(sent, where(documents[i].terms, isSent)...)
		}
	}

	verdicts := make([]Verdict, len(documents))
	types := make([]int, len(documents))
	for i, d := range documents {
		now, err := s.like(d)
		if err != nil {
			return nil, err
		}
		if d.Service == s.Name {
			verdicts[i] = changes(d, now)
		} else {
			verdicts[i], types[i] = meet(now, d, sent)
			verdicts[i].Notes = append(verdicts[i].Notes, unfed(now, sent), unfed(d, sent))
		}
		if err := s.addUnread(&verdicts[i], d); err != nil {
			return nil, err
		}
	}

	for i, d := range documents {
		// The document of a topic's second producer may only be there to account for its types.
		accounts := slices.Max(types) > 0 && slices.ContainsFunc(where(d.terms, isSent), func(w term) bool {
			return slices.ContainsFunc(events.terms, func(t term) bool { return t.place == w.place })
		})
		switch {
		case d.Service == s.Name || types[i] > 0 || len(verdicts[i].Breaks) > 0:
		case accounts:
			verdicts[i].Compared += "; it only accounts for other types on a topic"
		default:
			verdicts[i].Breaks = []string{nothingCompared(events, d)}
		}
		verdicts[i].sort()
	}
	return verdicts, nil
}

// onOurTopics gives another tool's terms the names of the service's topics that their addresses stand for.
func (s Service) onOurTopics(theirs, ours []term) (placed []term) {
	var names []string
	for _, t := range ours {
		names = append(names, t.topics[0].address)
	}
	names = sortedSet(names)
	for _, t := range theirs {
		matching := where(names, func(name string) bool {
			return !t.byMillrace && slices.ContainsFunc(t.topics, func(t topic) bool { return t.matches(name) || t.matches(s.TopicPrefix+name) })
		})
		if len(matching) == 0 {
			placed = append(placed, t)
		}
		for _, name := range matching {
			t.place = "topic " + name
			placed = append(placed, t)
		}
	}
	return placed
}

// addUnread names what a document has, or lacks, that kept a part of it from being compared.
func (s Service) addUnread(v *Verdict, d Document) error {
	for _, cause := range d.unread {
		v.Breaks = append(v.Breaks, "not checked: "+cause)
	}
	for _, ref := range d.root.file.source.remote {
		if !slices.ContainsFunc(v.Breaks, func(text string) bool { return strings.Contains(text, ref) }) {
			v.Notes = append(v.Notes, "not checked: "+ref+", which is not a local file; no comparison needed it")
		}
	}
	if !d.coarse {
		return nil
	}
	s.withStructs = false
	coarse, err := s.like(d)
	if err != nil {
		return err
	}
	same, err := s.Prints(coarse)
	if err == nil && !same {
		v.Notes = append(v.Notes, "not checked: some details of "+s.Name+"'s types and routes, which a document without "+revisionKey+" does not have; print it again")
	}
	return err
}

// like returns the service's present document of the same kind as d.
func (s Service) like(d Document) (Document, error) {
	s.coarse = d.coarse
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
// One that lacks nothing but its revision counts.
func (s Service) Prints(d Document) (bool, error) {
	now, err := s.like(Document{routes: d.routes})
	if err != nil {
		return false, err
	}
	if d.coarse {
		delete(now.root.get("info").value.(map[string]any), revisionKey)
	}
	return reflect.DeepEqual(now.root.value, d.root.value), nil
}

// wording puts a misfit that is a break into words.
type wording func(misfit) string

func (v *Verdict) add(t term, m misfit, words wording) {
	switch m.reason {
	case noted:
		v.Notes = append(v.Notes, t.line(m.path, "not checked: "+m.cause))
	case notChecked:
		v.fail(t, m.path, "not checked: "+m.cause)
	default:
		v.fail(t, m.path, words(m))
	}
}

func (v *Verdict) fail(t term, path, text string) { v.Breaks = append(v.Breaks, t.line(path, text)) }

func (t term) line(path, text string) string {
	if path != "" {
		path = ", field " + strings.TrimPrefix(path, ".")
	}
	return t.place + ", " + t.name + path + ": " + text
}

func (v *Verdict) sort() {
	v.Breaks = sortedSet(v.Breaks)
	v.Notes = sortedSet(where(v.Notes, func(note string) bool { return note != "" }))
}
