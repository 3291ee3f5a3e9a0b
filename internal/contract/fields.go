package contract

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const anyKind = "any value"

// kindOf names what a schema holds, apart from null.
func kindOf(s *schema) string {
	for _, kind := range append([]string{s.Type}, s.Types...) {
		if kind != "" && kind != "null" {
			return cmp.Or(s.Format, kind)
		}
	}
	return anyKind
}

// fits reports whether every value of one kind can be read as another.
func fits(sent, read string) bool {
	return sent == read || read == anyKind || sent == "integer" && read == "number" || sent == "date-time" && read == "string"
}

func mayBeNull(s *schema) bool { return slices.Contains(s.Types, "null") }

// finding is the end of a failure's line, after its topic and type.
func finding(path, format string, args ...any) []string {
	if path != "" {
		path = ", field " + strings.TrimPrefix(path, ".")
	}
	return []string{path + ": " + fmt.Sprintf(format, args...)}
}

// changedFields compares two versions of one value. Added fields are no change.
func changedFields(old, now *schema, d direction, path string) (found []string) {
	switch {
	case old == nil:
		return nil
	case now == nil:
		return finding(path, "it is gone, or renamed")
	}
	was, is := kindOf(old), kindOf(now)
	switch {
	case d == send && !fits(is, was), d == receive && !fits(was, is):
		return finding(path, "it was %s, and is now %s", was, is)
	case is == anyKind || was == anyKind:
		return nil
	case d == send && mayBeNull(now) && !mayBeNull(old):
		found = finding(path, "it may now be null")
	}
	for name, field := range old.Properties {
		found = append(found, changedFields(field, now.Properties[name], d, path+"."+name)...)
		if d == send && now.Properties[name] != nil && slices.Contains(old.Required, name) && !slices.Contains(now.Required, name) {
			found = append(found, finding(path+"."+name, "it may now be left out")...)
		}
	}
	return slices.Concat(found,
		changedFields(old.Items, now.Items, d, path+"[]"),
		changedFields(old.AdditionalProperties, now.AdditionalProperties, d, path+".*"))
}

// meeting names two services, of which one reads what the other writes.
type meeting struct{ writer, reader string }

// misfits goes by what Millrace reads: names match in any case, and null fits any field.
func (m meeting) misfits(sent, read *schema, path string) (found []string) {
	if sent == nil || read == nil || kindOf(sent) == anyKind {
		return nil
	}
	if !fits(kindOf(sent), kindOf(read)) {
		return finding(path, "%s sends %s, and %s reads %s", m.writer, kindOf(sent), m.reader, kindOf(read))
	}
	for name, field := range read.Properties {
		its := cmp.Or(member(sent, name), sent.AdditionalProperties)
		if its == nil && slices.Contains(read.Required, name) {
			found = append(found, finding(path+"."+name, "%s reads it, but %s does not send it", m.reader, m.writer)...)
		}
		found = append(found, m.misfits(its, field, path+"."+name)...)
	}
	for name, field := range sent.Properties {
		found = append(found, m.misfits(field, read.AdditionalProperties, path+"."+name)...)
	}
	return slices.Concat(found,
		m.misfits(sent.Items, read.Items, path+"[]"),
		m.misfits(sent.AdditionalProperties, read.AdditionalProperties, path+".*"))
}

func member(s *schema, name string) *schema {
	if exact := s.Properties[name]; exact != nil {
		return exact
	}
	for other, field := range s.Properties {
		if strings.EqualFold(other, name) {
			return field
		}
	}
	return nil
}
