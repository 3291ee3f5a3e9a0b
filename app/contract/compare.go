package contract

import (
	"cmp"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// comparison asks whether a reader's schema takes every value that a writer's schema allows. Every check is made of this one question:
//
//	between two services:    the producer writes, and the consumer reads
//	an edit to what is sent: the new schema writes, and the old one reads
//	an edit to what is read: the old schema writes, and the new one reads
//
// It splits what the writer allows into variants, and holds each against the reader's keywords.
// What it cannot show to fit is a misfit, so it errs only towards refusing.
type comparison struct {
	// exactWriter says that the writer's objects have no fields but those that their schemas speak of, as with a Go struct.
	exactWriter bool

	// goReader says that the reader is Millrace: names match in any case, and null is as good as leaving a field out.
	goReader bool

	// omitsOnlyZeros says that a field which the writer may leave out, and which is never null, is left out only when
	// it is zero. A reader in Go then sees the same either way.
	omitsOnlyZeros bool

	// foreign says that one of the documents is not Millrace's, so that its names deserve suspicion.
	foreign bool

	// envelope has the outermost fields that are not the event's own. skipEnvelope leaves them out of the comparison.
	envelope     envelope
	skipEnvelope bool

	fields       map[string]bool // the paths that were compared
	steps, depth int
}

// misfit is one way in which the reader may not take what is written.
type misfit struct {
	path   string
	reason reason

	sent, read string // for otherValue
	cause      string // for notChecked and noted
}

type reason int

const (
	otherValue reason = iota
	mayBeNull
	mayBeLeftOut
	neverSent  // The reader requires a field that the writer does not have.
	notTaken   // The reader allows no value here.
	notChecked // It cannot be told.
	noted      // It cannot be told, and does not fail the check.
)

// A schema that is a part of itself can be compared for ever with one that allows any value.
const maxSteps, maxDepth = 1_000_000, 500

// compare is the way in.
func (c *comparison) compare(writer, reader *shape) []misfit {
	c.fields = map[string]bool{}
	found := c.fit(writer, reader, "")
	if c.steps > maxSteps {
		return []misfit{{reason: notChecked, cause: "the comparison does not come to an end: a schema is too large, or holds itself"}}
	}
	if failures(found) > 0 {
		return found
	}

	// Two objects whose fields are all optional fit each other even if they share none. That is no ground for saying ok.
	sharing := map[string]bool{}
	for path := range c.fields {
		if !c.envelope.hasPath(path) {
			sharing[parentOf(path)] = true
		}
	}
	for _, m := range found {
		if parent := parentOf(m.path); m.cause == undeclared && !sharing[parent] && !c.envelope.hasPath(m.path) {
			return []misfit{{path: parent, reason: notChecked, cause: "none of the fields that are read is among those that are sent"}}
		}
	}
	return found
}

func parentOf(path string) string { return path[:max(0, strings.LastIndex(path, "."))] }

// step counts a step down into a schema. The caller must call c.back, and must stop if it returns false.
func (c *comparison) step() bool {
	c.steps++
	if c.depth++; c.depth > maxDepth {
		c.steps = maxSteps + 1
	}
	return c.steps <= maxSteps
}

func (c *comparison) back() { c.depth-- }

func (c *comparison) fit(writer, reader *shape, path string) (found []misfit) {
	if c.steps > maxSteps {
		return nil
	}
	for _, v := range variants(writer) {
		misfits := c.accept(v, reader, path)
		if cause := v.unreadable(); cause != "" && failures(misfits) > 0 {
			return []misfit{{path: path, reason: notChecked, cause: cause}}
		}
		for _, m := range misfits {
			if m.path == path && m.reason == otherValue && v.kind == nullKind {
				m.reason = mayBeNull
			}
			found = append(found, m)
		}
	}
	// If the value itself is another, all that is wrong inside it would only be noise.
	if slices.ContainsFunc(found, func(m misfit) bool { return m.path == path && m.reason == otherValue }) {
		return []misfit{{path: path, reason: otherValue, sent: describe(writer), read: describe(reader)}}
	}
	return found
}

func failures(misfits []misfit) int {
	return len(where(misfits, func(m misfit) bool { return m.reason != noted }))
}

// accept holds one variant against all that r says.
func (c *comparison) accept(v variant, r *shape, path string) (found []misfit) {
	defer c.back()
	switch {
	case !c.step():
		return nil
	case r.unreadable != "":
		return []misfit{{path: path, reason: notChecked, cause: r.unreadable}}
	case r.excluded == allKinds:
		return []misfit{{path: path, reason: notTaken}}
	case r.excluded&v.kind != 0 || !takesValues(v, r) || !takesSize(v, r):
		return []misfit{{path: path, reason: otherValue}}
	}

	switch v.kind {
	case integerKind, fractionKind:
		if r.multipleOf != nil && !isMultiple(v, r.multipleOf) {
			return []misfit{{path: path, reason: otherValue}}
		}
	case stringKind:
		found = c.acceptString(v, r, path)
	case arrayKind:
		found = c.acceptArray(v, r, path)
	case objectKind:
		found = c.acceptObject(v, r, path)
	}
	for _, part := range r.allOf {
		found = append(found, c.accept(v, part, path)...)
	}
	if r.anyOf != nil {
		found = append(found, c.acceptAny(v, r, path)...)
	}
	if r.not != nil && !c.excludes(v, r.not) {
		found = append(found, misfit{path: path, reason: notChecked, cause: "what is sent may be what the reader's schema has under not"})
	}
	for _, place := range r.unsupported {
		found = append(found, misfit{path: path, reason: notChecked, cause: "the keyword at " + place + " is not compared"})
	}
	for _, place := range r.unknown {
		found = append(found, misfit{path: path, reason: noted, cause: "the keyword at " + place + " is not one of JSON Schema's"})
	}
	return found
}

func takesValues(v variant, r *shape) bool {
	switch {
	case r.values == nil:
		return true
	case v.value != nil:
		return r.lists(*v.value)
	case v.kind == booleanKind:
		return r.lists(true) && r.lists(false)
	}
	return v.kind == nullKind && r.lists(nil)
}

func takesSize(v variant, r *shape) bool {
	return !slices.ContainsFunc(r.limits, func(l limit) bool {
		least, most := v.size()
		return l.of&v.kind != 0 && (!l.allows(v.kind, least) || !l.allows(v.kind, most))
	})
}

func isMultiple(v variant, of *big.Rat) bool {
	divides := func(step *big.Rat) bool { return step != nil && new(big.Rat).Quo(step, of).IsInt() }
	if v.value != nil {
		value, _ := new(big.Rat).SetString(fmt.Sprint(*v.value))
		return divides(value)
	}
	return v.kind == integerKind && divides(big.NewRat(1, 1)) || v.has(func(p *shape) bool { return divides(p.multipleOf) })
}

func (c *comparison) acceptString(v variant, r *shape, path string) (found []misfit) {
	sameFormat := r.format == "" || v.has(func(p *shape) bool { return p.format == r.format })
	samePattern := r.pattern == "" || v.has(func(p *shape) bool { return p.pattern == r.pattern })
	if v.value != nil {
		value := (*v.value).(string)
		_, notADate := time.Parse(time.RFC3339, value)
		sameFormat = sameFormat || r.format == "date-time" && notADate == nil
		matches, _ := regexp.MatchString(r.pattern, value) // A pattern that Go cannot read matches nothing.
		samePattern = samePattern || matches
	}
	sameEncoding := r.encoding == "" || v.has(func(p *shape) bool { return p.encoding == r.encoding })
	content := v.inner(func(p *shape) *shape { return p.content })
	sameContent := r.content == nil || failures(c.fit(content, r.content, path)) == 0

	switch {
	case !samePattern || !sameEncoding || !sameContent || !sameFormat && r.format == "date-time":
		return []misfit{{path: path, reason: otherValue}}
	case !sameFormat: // JSON Schema does not hold a value to its format.
		return []misfit{{path: path, reason: noted, cause: "whether it has the format " + r.format}}
	}
	return nil
}

func (c *comparison) acceptArray(v variant, r *shape, path string) (found []misfit) {
	_, longest := v.size()
	if r.uniqueItems && longest > 1 && !v.has(func(p *shape) bool { return p.uniqueItems }) {
		return []misfit{{path: path, reason: otherValue}}
	}
	listed := len(r.firstItems)
	for _, p := range v.parts {
		listed = max(listed, len(p.firstItems))
	}
	for i := 0; i <= listed && float64(i) < longest; i++ { // The last round stands for all further items.
		index := ""
		if i < listed {
			index = strconv.Itoa(i)
		}
		if item := r.item(i); item != nil {
			found = append(found, c.fit(v.item(i), item, path+"["+index+"]")...)
		}
	}
	return found
}

func (c *comparison) acceptObject(v variant, r *shape, path string) (found []misfit) {
	sentNames := v.names()
	paired := map[string]bool{} // the writer's names that the reader has too

	for _, name := range r.names() {
		if c.skipEnvelope && c.envelope.hasPath(path+"."+name) {
			continue
		}
		sentName := c.spelling(name, sentNames)
		paired[sentName] = true
		found = append(found, c.acceptField(v, sentName, r, name, path+"."+name)...)
	}
	for _, name := range sentNames {
		if paired[name] || c.skipEnvelope && c.envelope.hasPath(path+"."+name) {
			continue
		}
		sent, _ := v.field(name)
		if read := r.field(name); read != nil {
			found = append(found, c.fit(sent, &shape{allOf: read}, path+"."+name)...)
		}
		if r.fieldNames != nil {
			found = append(found, c.fit(&shape{values: []any{name}}, r.fieldNames, path+".(key)")...)
		}
	}
	return append(found, c.acceptOtherFields(v, r, path)...)
}

// isExact reports whether an object has only the fields that its schema speaks of. One that is just a case of "any value" has not.
func (c *comparison) isExact(v variant) bool { return c.exactWriter && v.isTyped() }

// spelling returns the writer's name for a field of the reader's.
func (c *comparison) spelling(name string, sentNames []string) string {
	if _, exact := slices.BinarySearch(sentNames, name); c.goReader && !exact {
		for _, sent := range sentNames {
			if strings.EqualFold(sent, name) {
				return sent
			}
		}
	}
	return name
}

const undeclared = "it is read if it is there, and the writer's schema does not have it"

// acceptField compares a field that the reader names.
func (c *comparison) acceptField(v variant, sentName string, r *shape, name, path string) (found []misfit) {
	sent, declared := v.field(sentName)
	read := r.field(name)
	required := slices.Contains(r.required, name)
	isForbidden := slices.ContainsFunc(read, func(s *shape) bool { return s.excluded == allKinds })

	// Nearly every schema allows fields that it does not name, and means by that only that it may get some later.
	// To count those would fail each reader of an optional field. But an object that names no fields is a map of anything.
	isMap := !c.isExact(v) && !v.has(func(p *shape) bool { return p.fields != nil })
	isSent := declared && len(variants(sent)) > 0 || !declared && isMap
	switch {
	case !isSent && required:
		return []misfit{{path: path, reason: neverSent}}
	case !isSent && !declared && !c.isExact(v) && isForbidden: // As with additionalProperties: false.
		return []misfit{{path: path, reason: notTaken}}
	case !isSent && !declared && c.foreign && !isForbidden:
		return []misfit{{path: path, reason: noted, cause: undeclared}}
	case !isSent:
		return nil
	}

	c.fields[path] = true
	found = c.fit(sent, &shape{allOf: read}, path)
	isNull := func(m misfit) bool { return m.path == path && m.reason == mayBeNull }
	switch {
	case !required && c.goReader:
		return slices.DeleteFunc(found, isNull)
	case required && !v.requires(sentName) && (!c.omitsOnlyZeros || slices.ContainsFunc(found, isNull)):
		return append(slices.DeleteFunc(found, isNull), misfit{path: path, reason: mayBeLeftOut})
	}
	return found
}

// acceptOtherFields compares the fields that the writer may send without naming them, as a map does.
func (c *comparison) acceptOtherFields(v variant, r *shape, path string) (found []misfit) {
	others, declared := v.otherFields()
	if !declared && c.isExact(v) || len(variants(others)) == 0 {
		return nil
	}
	if r.otherFields != nil {
		found = c.fit(others, r.otherFields, path+".*")
	}
	for _, p := range r.patternFields {
		found = append(found, c.fit(others, p.shape, path+".*")...)
	}
	if r.fieldNames != nil {
		names := v.inner(func(p *shape) *shape { return p.fieldNames })
		names.excluded = allKinds &^ stringKind
		found = append(found, c.fit(names, r.fieldNames, path+".(key)")...)
	}
	return found
}

// acceptAny looks for one alternative that takes the whole variant. If there is none, it returns the misfits of the nearest.
func (c *comparison) acceptAny(v variant, r *shape, path string) []misfit {
	candidates := where(r.anyOf, func(alternative *shape) bool { return !c.excludes(v, alternative) })
	ruledOut := len(candidates) == 0
	if ruledOut {
		candidates = where(r.anyOf, func(alternative *shape) bool { return len(variantsOfKind(alternative, v.kind)) > 0 })
	}
	if len(candidates) == 0 {
		return []misfit{{path: path, reason: otherValue}}
	}
	var results [][]misfit
	for _, alternative := range candidates {
		results = append(results, c.accept(v, alternative, path))
	}
	nearest := slices.MinFunc(results, func(a, b []misfit) int { return cmp.Compare(failures(a), failures(b)) })
	if r.onlyOne && !ruledOut && len(candidates) > 1 && failures(nearest) == 0 {
		return []misfit{{path: path, reason: notChecked, cause: "what is sent may fit more than one alternative of the reader's oneOf"}}
	}
	return nearest
}

// excludes reports whether r surely takes none of the variant's values.
func (c *comparison) excludes(v variant, r *shape) bool {
	defer c.back()
	if !c.step() {
		return false
	}
	least, most := v.size()
	outside := func(l limit) bool { return l.of&v.kind != 0 && !l.allows(v.kind, least) && !l.allows(v.kind, most) }
	mayBeListed := func(value any) bool { return kindOf(value) == v.kind && (v.value == nil || r.lists(*v.value)) }
	mayTake := func(other *shape) bool { return !c.excludes(v, other) }
	switch {
	case r.excluded&v.kind != 0, slices.ContainsFunc(r.limits, outside),
		r.values != nil && !slices.ContainsFunc(r.values, mayBeListed),
		r.anyOf != nil && !slices.ContainsFunc(r.anyOf, mayTake),
		slices.ContainsFunc(r.allOf, func(part *shape) bool { return c.excludes(v, part) }):
		return true
	case v.kind != objectKind:
		return false
	}
	for _, name := range sortedSet(slices.Concat(r.required, v.names())) {
		sent, declared := v.field(name)
		if !declared && c.isExact(v) {
			return true // It is one that r requires.
		}
		read := r.field(name)
		mayFit := func(inner variant) bool { return !c.excludes(inner, &shape{allOf: read}) }
		if read != nil && (v.requires(name) || slices.Contains(r.required, name)) && !slices.ContainsFunc(variants(sent), mayFit) {
			return true
		}
	}
	return false
}
