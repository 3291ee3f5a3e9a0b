package fingerprint

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"slices"
)

// Past is what earlier versions of a handler have left in their markers.
type Past struct {
	// Names are all that the event's type has had, the first one first. There is at least one.
	Names []string

	// Fields are those that the handler read when it entered the ledger.
	Fields []string
}

// Content is an event as its marker remembers it. Both values are stored.
type Content struct {
	Fingerprint int64

	// Fields is a hash of each field, and then one of the struct's shape.
	Fields []byte

	event any
	past  Past
}

const shapeSize = 4

// ContentOf hashes an event that has come under one of its type's names.
func ContentOf(eventType string, e any, past Past) *Content {
	fields := hashFields(past.Names[0], e, false)
	fields = binary.BigEndian.AppendUint32(fields, mix(shapeOf(reflect.TypeOf(e)), []byte(eventType)))
	return &Content{Fingerprint: Of(eventType, e), Fields: fields, event: e, past: past}
}

// Repeats reports whether a marker was made from the same content.
//
// The fingerprint covers the whole struct, so it decides whenever the marker was made from a struct of this
// shape. Only across a deploy that has changed the shape, or the type's name, are the fields compared one by one.
func (c *Content) Repeats(fingerprint int64, fields []byte) bool {
	if len(fields)%entrySize != shapeSize {
		return c.repeatsShapeless(fingerprint, fields)
	}
	ours, ourShape := splitShape(c.Fields)
	theirs, theirShape := splitShape(fields)
	if bytes.Equal(ourShape, theirShape) && fingerprint != c.Fingerprint {
		return false
	}
	return agree(ours, theirs)
}

func splitShape(fields []byte) (entries, shape []byte) {
	return fields[:len(fields)-shapeSize], fields[len(fields)-shapeSize:]
}

// repeatsShapeless is for the markers of data formats 1 to 3, which do not name their shape.
//
// Those of format 3 have hashes of up to 64 fields. They count only if the list is whole,
// and if it has other fields than this struct, which shows that the shape was another.
func (c *Content) repeatsShapeless(fingerprint int64, theirs []byte) bool {
	const mostEntries = 64
	first := c.past.Names[0]
	underName := func(name string) bool { return fingerprint == Of(name, c.event) }
	if slices.ContainsFunc(c.past.Names, underName) {
		return true
	}
	if len(theirs) == 0 {
		return fingerprint == ofFields(first, c.event, c.past.Fields)
	}
	ours := hashFields(first, c.event, true)
	if !agree(ours, theirs) {
		return false
	}
	if len(theirs) >= mostEntries*entrySize {
		return fingerprint == ofFields(first, c.event, c.past.Fields)
	}
	return !slices.Equal(pathsOf(ours), pathsOf(theirs))
}
