package contract

import (
	"cmp"
	"mime"
	"slices"
	"strings"

	"example.com/millrace/pubsub/event"
)

// isTakenBy reports whether a reader has a name for the writer's type. A message with no name may be any.
func (t term) isTakenBy(reader term) bool {
	if len(t.types) == 0 || len(reader.types) == 0 {
		return true
	}
	for _, sent := range t.types {
		for _, taken := range reader.types {
			if strings.EqualFold(sent, taken) || !t.exactType && isLastPart(taken, sent) || !reader.byMillrace && isLastPart(sent, taken) {
				return true
			}
		}
	}
	return false
}

// isLastPart goes by the rule of [event.Handled.Class].
func isLastPart(name, class string) bool {
	last := event.LastPart(class)
	return last != strings.ToLower(last) && strings.EqualFold(name, last)
}

// ownFields returns the shape of the event inside its envelope. A flat envelope's fields are still among its own.
func (t term) ownFields() *shape {
	member := envelopeOf(t.format, "", t.direction).fieldsIn
	if member == "" {
		return t.payload
	}
	own := &shape{}
	for _, v := range variants(t.payload) {
		field, declared := v.field(member)
		if !declared || v.kind != objectKind {
			return &shape{unreadable: cmp.Or(v.unreadable(), "the message's payload does not describe its member "+member)}
		}
		own.anyOf = append(own.anyOf, field)
	}
	if len(own.anyOf) == 1 {
		return own.anyOf[0]
	}
	return own
}

// wholePayload returns all that a writer sends, with its envelope.
func (t term) wholePayload() *shape {
	if !t.byMillrace {
		return t.payload
	}
	e := envelopeOf(t.format, "", send)
	sent := objectOfTexts(e.alwaysSent, e.sometimesSent)
	sent.allOf = []*shape{t.payload}
	return sent
}

func objectOfTexts(required, optional []string) *shape {
	s := &shape{excluded: allKinds &^ objectKind, fields: map[string]*shape{}, required: required}
	for _, name := range slices.Concat(required, optional) {
		s.fields[name] = &shape{excluded: allKinds &^ stringKind}
	}
	return s
}

// flatEnvelope returns the envelope whose fields stand among those of ownFields, if there is one.
func (t term) flatEnvelope() envelope {
	if e := envelopeOf(t.format, "", t.direction); e.fieldsIn == "" {
		return e
	}
	return envelope{}
}

// deliver compares what one term writes with what another reads. It also returns how many fields it compared.
func deliver(w, r term, goReader bool) (found []misfit, fields int) {
	c := comparison{exactWriter: w.byMillrace, goReader: goReader, foreign: !w.byMillrace || !r.byMillrace}
	c.omitsOnlyZeros = goReader && w.coarse
	if r.byMillrace {
		sent := w.ownFields()
		if goReader && w.format == "cloudevents" && wantsWholeCloudEvent(r.ownFields(), sent) {
			sent = w.wholePayload()
		}
		c.envelope, c.skipEnvelope = r.flatEnvelope(), true
		read := r.ownFields()
		if !w.byMillrace && r.ownStruct != nil { // Its eventId, for one, may be a number.
			read, c.skipEnvelope = r.ownStruct, false
		}
		found = c.compare(sent, read)
	} else { // Another tool's schema is of the whole payload, and may have something to say of the envelope.
		c.envelope = envelopeOf(w.format, "", send)
		found = append(c.compare(w.wholePayload(), r.payload), missingHeaders(w, r)...)
	}
	if c.foreign {
		found = append(found, unknownEnvelope(w, r)...)
	}
	return found, len(c.fields)
}

// wantsWholeCloudEvent tells a struct that is filled from the envelope and not from its data, by the rule of [event.ReadCloudEvent].
func wantsWholeCloudEvent(fields, data *shape) bool {
	return hasField(fields, "specversion") || hasField(fields, "data_base64") || hasField(fields, "data") && !hasField(data, "data")
}

// hasField reports whether a shape names a field, in any letter case.
func hasField(s *shape, name string) bool {
	return slices.ContainsFunc(variantsOfKind(s, objectKind), func(v variant) bool {
		return slices.ContainsFunc(v.names(), func(other string) bool { return strings.EqualFold(other, name) })
	})
}

// missingHeaders compares the headers that another tool's reader describes with those that the format writes.
func missingHeaders(w, r term) (found []misfit) {
	if r.headers == nil {
		return nil
	}
	sent := objectOfTexts([]string{"correlation_id"}, nil)
	sent.allOf = []*shape{w.headers}
	for _, m := range (&comparison{exactWriter: true}).compare(sent, r.headers) {
		if m.reason == neverSent {
			m.reason, m.cause = notChecked, "it is required, and a contract does not list the headers that a handler adds"
		}
		m.path = ".(headers)" + m.path
		found = append(found, m)
	}
	return found
}

// unknownEnvelope names what another tool's document leaves open about the message around the fields.
func unknownEnvelope(w, r term) (found []misfit) {
	ours, theirs := w, r
	if r.byMillrace {
		ours, theirs = r, w
	}
	mediaType, _, _ := mime.ParseMediaType(theirs.contentType)
	switch e := envelopeOf(ours.format, "", ours.direction); {
	case e.contentType == "" && ours.format != "debezium":
		found = append(found, misfit{reason: notChecked, cause: "the format " + ours.format + " is the service's own, and a contract does not say where it has an event's fields"})
	case mediaType != "" && !isJSON(mediaType) && isJSON(e.contentType) && (r.format != "watermill" || !r.byMillrace):
		found = append(found, misfit{reason: otherValue, sent: w.contentType, read: r.contentType})
	}
	if !w.identified {
		found = append(found, misfit{reason: noted, cause: "that it has an id and a type where they are looked for; its schemas do not show them"})
	}
	return found
}

func isJSON(mediaType string) bool { return strings.HasSuffix(mediaType, "json") }
