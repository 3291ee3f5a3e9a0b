// Package jsonfield lists the fields of a struct as package json sees them.
package jsonfield

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unicode"
)

// Field is one field, which may be that of an embedded struct.
type Field struct {
	Name     string
	GoType   reflect.Type
	Quoted   bool // Its tag has the option string.
	Optional bool // It may be left out when it is written.
	OmitsNil bool // Its tag has omitempty or omitzero, so it is left out if it is nil.

	BehindPointer bool // It belongs to a struct that is embedded as a pointer.

	// Of the fields with one name, that of the lowest rank is filled: the least deeply embedded, and then the tagged one.
	rank int
}

// Named returns the field that a member of an object fills. Its GoType is nil if there is none.
func Named(t reflect.Type, name string) (found Field) {
	for _, f := range Of(t) {
		if f.Name == name {
			return f
		}
		if found.GoType == nil && strings.EqualFold(f.Name, name) {
			found = f
		}
	}
	return found
}

var fieldCache sync.Map // reflect.Type to []Field

// Of returns a struct's fields in their order.
func Of(t reflect.Type) []Field {
	if cached, ok := fieldCache.Load(t); ok {
		return cached.([]Field)
	}
	all := declaredFields(t, nil)
	var filled []Field
	for i, f := range all {
		hides := func(other Field) bool { return other.Name == f.Name && other.rank <= f.rank }
		if !slices.ContainsFunc(all[:i], hides) && !slices.ContainsFunc(all[i+1:], hides) {
			filled = append(filled, f)
		}
	}
	fieldCache.Store(t, filled)
	return filled
}

// declaredFields lists the fields of a struct and of those that it embeds. within has the structs that embed it.
func declaredFields(t reflect.Type, within []reflect.Type) (fields []Field) {
	if slices.Contains(within, t) {
		return nil
	}
	for f := range t.Fields() {
		tag := f.Tag.Get("json")
		options := strings.Split(tag, ",")
		name := options[0]
		if strings.ContainsFunc(name, isNotForNames) {
			name = ""
		}
		inner := f.Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		embedded := f.Anonymous && inner.Kind() == reflect.Struct
		switch {
		case tag == "-" || !f.IsExported() && !embedded:
		case embedded && name == "":
			for _, promoted := range declaredFields(inner, append(within, t)) {
				if inner != f.Type { // The pointer may be nil.
					promoted.Optional, promoted.BehindPointer = true, true
				}
				fields = append(fields, promoted)
			}
		default:
			rank := 2 * len(within)
			if name == "" {
				rank++
			}
			has := func(option string) bool { return slices.Contains(options[1:], option) }
			omits := has("omitempty") || has("omitzero")
			fields = append(fields, Field{
				Name: cmp.Or(name, f.Name), GoType: f.Type, Quoted: has("string"), Optional: omits, OmitsNil: omits, rank: rank,
			})
		}
	}
	return fields
}

// isNotForNames tells a character that makes package json pass over the name in a tag.
func isNotForNames(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", r)
}
