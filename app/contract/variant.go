package contract

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"
)

// variant is a part of what a shape allows: values of one kind, on one path through its anyOf and oneOf.
// It may stand for more values than the shape allows, and never for fewer. So a keyword that it
// does not look at, such as not, can make a comparison fail but cannot make one pass.
type variant struct {
	kind  kinds
	parts []*shape // Each value fits them all. Their allOf and anyOf have been taken apart already.
	value *any     // the only value, if the shape lists its values
	whole bool     // It is an integer, and the shape allows no fractions.
}

const maxAlternatives = 2000

// variants splits up all that s allows.
func variants(s *shape) (all []variant) {
	var alternatives [][]*shape
	if !expand(nil, []*shape{s}, &alternatives) {
		alternatives = [][]*shape{{{unreadable: fmt.Sprintf("its schema has more than %d alternatives", maxAlternatives)}}}
	}
	for _, parts := range alternatives {
		allowed := kindsOf(parts)
		if values, listed := valuesOf(parts); listed {
			for _, value := range values {
				if kind := kindOf(value); allowed&kind != 0 {
					all = append(all, variant{kind: kind, parts: parts, value: &value})
				}
			}
			continue
		}
		for kind := nullKind; kind <= objectKind; kind <<= 1 {
			if allowed&kind != 0 {
				all = append(all, variant{kind: kind, parts: parts, whole: allowed&numberKinds == integerKind})
			}
		}
	}
	return all
}

// expand adds each way of choosing among the anyOf of todo. It returns false if there are too many.
func expand(done, todo []*shape, alternatives *[][]*shape) bool {
	for len(todo) > 0 {
		s := todo[0]
		todo = todo[1:]
		if slices.Contains(done, s) {
			continue
		}
		done = append(slices.Clip(done), s)
		todo = slices.Concat(s.allOf, todo)
		if s.anyOf == nil {
			continue
		}
		for _, choice := range s.anyOf {
			if !expand(done, append([]*shape{choice}, todo...), alternatives) {
				return false
			}
		}
		return true
	}
	*alternatives = append(*alternatives, done)
	return len(*alternatives) <= maxAlternatives
}

// kindsOf takes a schema that has no type, but has properties or items, for an object or an array. Registries and code generators do so too.
func kindsOf(parts []*shape) kinds {
	var excluded, implied kinds
	for _, p := range parts {
		excluded |= p.excluded
		if p.fields != nil || p.otherFields != nil {
			implied |= objectKind
		}
		if p.firstItems != nil || p.otherItems != nil {
			implied |= arrayKind
		}
	}
	if excluded == 0 && implied != 0 {
		return implied
	}
	return allKinds &^ excluded
}

func valuesOf(parts []*shape) (values []any, listed bool) {
	for _, p := range parts {
		switch {
		case p.values == nil:
		case listed:
			values = where(values, p.lists)
		default:
			values, listed = p.values, true
		}
	}
	return values, listed
}

func (s *shape) lists(value any) bool {
	return slices.ContainsFunc(s.values, func(listed any) bool { return reflect.DeepEqual(listed, value) })
}

func kindOf(value any) kinds {
	switch value := value.(type) {
	case bool:
		return booleanKind
	case float64:
		if value == math.Trunc(value) {
			return integerKind
		}
		return fractionKind
	case string:
		return stringKind
	case []any:
		return arrayKind
	case map[string]any:
		return objectKind
	}
	return nullKind
}

func variantsOfKind(s *shape, kind kinds) []variant {
	return where(variants(s), func(v variant) bool { return v.kind == kind })
}

// shape returns a shape that allows the variant's values.
func (v variant) shape() *shape {
	s := &shape{excluded: allKinds &^ v.kind}
	if v.value != nil {
		s.values = []any{*v.value}
	}
	for _, p := range v.parts {
		plain := *p
		plain.allOf, plain.anyOf = nil, nil
		s.allOf = append(s.allOf, &plain)
	}
	return s
}

func (v variant) has(property func(*shape) bool) bool { return slices.ContainsFunc(v.parts, property) }

// first returns the first text that a part has.
func (v variant) first(text func(*shape) string) (found string) {
	for _, p := range v.parts {
		found = cmp.Or(found, text(p))
	}
	return found
}

func (v variant) isTyped() bool { return v.has(func(p *shape) bool { return p.excluded != 0 }) }

func (v variant) unreadable() string { return v.first(func(p *shape) string { return p.unreadable }) }

// inner returns what all the parts say of something inside the value. inside returns nil for a part that says nothing.
func (v variant) inner(inside func(*shape) *shape) *shape {
	s := &shape{}
	for _, p := range v.parts {
		if found := inside(p); found != nil {
			s.allOf = append(s.allOf, found)
		}
	}
	return s
}

// size returns the range of a number, or of another value's length. An integer with no limit is taken to have 64 bits.
func (v variant) size() (least, most float64) {
	if v.value != nil {
		switch value := (*v.value).(type) {
		case float64:
			return value, value
		case string:
			length := float64(utf8.RuneCountInString(value))
			return length, length
		}
	}
	least, most = 0, math.Inf(1)
	if v.kind&numberKinds != 0 {
		least = math.Inf(-1)
	}
	for _, l := range v.limits() {
		if l.upper {
			most = min(most, l.inclusive(v.kind))
		} else {
			least = max(least, l.inclusive(v.kind))
		}
	}
	if v.kind == integerKind && v.whole && math.IsInf(least, -1) {
		least = min(most, math.MinInt64)
	}
	if v.kind == integerKind && v.whole && math.IsInf(most, 1) {
		most = max(least, math.MaxInt64)
	}
	for _, p := range v.parts {
		if v.kind == arrayKind && p.otherItems != nil && p.otherItems.excluded == allKinds {
			most = min(most, float64(len(p.firstItems)))
		}
	}
	return least, most
}

func (v variant) limits() (limits []limit) {
	for _, p := range v.parts {
		limits = append(limits, where(p.limits, func(l limit) bool { return l.of&v.kind != 0 })...)
	}
	return limits
}

func (v variant) item(i int) *shape { return v.inner(func(p *shape) *shape { return p.item(i) }) }

// names lists the fields that an object's schema names.
func (v variant) names() (names []string) {
	for _, p := range v.parts {
		names = append(names, p.names()...)
	}
	return sortedSet(names)
}

func (s *shape) names() []string {
	names := slices.Clone(s.required)
	for name := range s.fields {
		names = append(names, name)
	}
	return sortedSet(names)
}

func (v variant) requires(name string) bool {
	return v.has(func(p *shape) bool { return slices.Contains(p.required, name) })
}

// field returns what a member may hold. declared is false if the schema says nothing of it, neither by its name nor as one of the others.
func (v variant) field(name string) (s *shape, declared bool) {
	s = &shape{}
	for _, p := range v.parts {
		s.allOf = append(s.allOf, p.field(name)...)
	}
	return s, s.allOf != nil || v.requires(name)
}

// otherFields returns what the members that are not named may hold.
func (v variant) otherFields() (s *shape, declared bool) {
	s = v.inner(func(p *shape) *shape {
		if p.otherFields == nil {
			return nil
		}
		others := &shape{anyOf: []*shape{p.otherFields}}
		for _, pattern := range p.patternFields {
			others.anyOf = append(others.anyOf, pattern.shape)
		}
		return others
	})
	return s, s.allOf != nil
}

// describe names what a shape allows, apart from null, as in "integer from 0 to 255".
func describe(s *shape) string {
	var names []string
	var seen kinds
	for _, v := range variants(s) {
		seen |= v.kind
		name := v.String()
		if v.kind != nullKind && !slices.Contains(names, name) {
			if names = append(names, name); len(names) > 8 {
				names[8] = "others"
				break
			}
		}
	}
	switch {
	case seen|nullKind == allKinds:
		return "any value"
	case seen == 0:
		return "nothing"
	case seen == nullKind:
		return "null"
	}
	return strings.Join(names, " or ")
}

func (v variant) String() string {
	if v.value != nil {
		text, _ := json.Marshal(*v.value) // It was read from JSON.
		return fmt.Sprintf("%.60s", text)
	}
	name := map[kinds]string{
		nullKind: "null", booleanKind: "boolean", integerKind: "number", fractionKind: "number",
		stringKind: "string", arrayKind: "array", objectKind: "object",
	}[v.kind]
	switch format := v.first(func(p *shape) string { return p.format }); {
	case v.kind == integerKind && v.whole:
		name = "integer"
	case v.kind&numberKinds != 0 && format == "float", v.kind == stringKind && format == "date-time":
		name = format
	}

	words := []string{name}
	limits := where(v.limits(), func(l limit) bool { return math.Abs(l.at) < math.MaxInt64 })
	if len(limits) > 0 && v.kind&numberKinds == 0 {
		words = append(words, "of length")
	}
	if least, most := v.size(); least == most {
		words, limits = append(words, fmt.Sprint(least)), nil
	}
	for _, l := range slices.Concat(where(limits, func(l limit) bool { return !l.upper }), where(limits, func(l limit) bool { return l.upper })) {
		words = append(words, l.String())
	}
	for _, p := range v.parts {
		words = append(words, p.details(v.kind)...)
	}
	return strings.Join(slices.Compact(words), " ")
}

func (s *shape) details(kind kinds) (words []string) {
	if kind&numberKinds != 0 && s.multipleOf != nil {
		words = append(words, "in steps of "+s.multipleOf.RatString())
	}
	if kind == stringKind && s.pattern != "" {
		words = append(words, "that matches "+s.pattern)
	}
	if kind == stringKind && s.encoding != "" {
		words = append(words, "in "+s.encoding)
	}
	if kind == stringKind && s.content != nil {
		plain := shape{excluded: s.content.excluded, limits: s.content.limits, format: s.content.format} // It may hold itself.
		words = append(words, "that holds "+describe(&plain))
	}
	if kind == arrayKind && s.uniqueItems {
		words = append(words, "with no item twice")
	}
	return words
}

func where[T any](all []T, keep func(T) bool) (kept []T) {
	for _, one := range all {
		if keep(one) {
			kept = append(kept, one)
		}
	}
	return kept
}

func sortedSet(texts []string) []string {
	slices.Sort(texts)
	return slices.Compact(texts)
}
