package contract

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// kinds is a set of the kinds of JSON value.
type kinds uint8

const (
	nullKind kinds = 1 << iota
	booleanKind
	integerKind
	fractionKind // a number that is not an integer
	stringKind
	arrayKind
	objectKind

	numberKinds = integerKind | fractionKind
	allKinds    = objectKind<<1 - 1
)

var kindsByName = map[string]kinds{
	"null": nullKind, "boolean": booleanKind, "integer": integerKind, "number": numberKinds,
	"string": stringKind, "array": arrayKind, "object": objectKind,
}

// shape is a JSON Schema that has been read, with its references resolved. Shapes may form cycles.
// The zero shape allows any value, and each field that is set allows less.
type shape struct {
	excluded kinds
	values   []any // enum or const; nil if there is neither
	limits   []limit

	multipleOf                *big.Rat
	format, pattern, encoding string
	content                   *shape // of the JSON inside a string
	readBy                    string

	firstItems  []*shape
	otherItems  *shape
	uniqueItems bool

	fields        map[string]*shape
	patternFields []patternField
	otherFields   *shape
	fieldNames    *shape
	required      []string

	allOf   []*shape // $ref is one of these, and so is each anyOf and oneOf
	anyOf   []*shape
	onlyOne bool // The anyOf is a oneOf.
	not     *shape

	unreadable  string   // why nothing is known of this schema
	unsupported []string // its keywords that allow less, in a way that is not compared
	unknown     []string // its keywords that JSON Schema does not have
}

type patternField struct {
	names *regexp.Regexp
	shape *shape
}

// limit bounds a number, or else the length of a string, an array or an object.
type limit struct {
	of        kinds
	at        float64
	upper     bool
	exclusive bool
}

var limitKeywords = map[string]limit{
	"minimum": {of: numberKinds}, "exclusiveMinimum": {of: numberKinds, exclusive: true},
	"maximum": {of: numberKinds, upper: true}, "exclusiveMaximum": {of: numberKinds, upper: true, exclusive: true},
	"minLength": {of: stringKind}, "maxLength": {of: stringKind, upper: true},
	"minItems": {of: arrayKind}, "maxItems": {of: arrayKind, upper: true},
	"minProperties": {of: objectKind}, "maxProperties": {of: objectKind, upper: true},
}

// numberFormats holds the range that each format stands for.
var numberFormats = map[string][2]float64{
	"int8": {math.MinInt8, math.MaxInt8}, "int16": {math.MinInt16, math.MaxInt16},
	"int32": {math.MinInt32, math.MaxInt32}, "int64": {math.MinInt64, math.MaxInt64},
	"uint8": {0, math.MaxUint8}, "uint16": {0, math.MaxUint16}, "uint32": {0, math.MaxUint32}, "uint64": {0, math.MaxUint64},
	"float": {-math.MaxFloat32, math.MaxFloat32},
}

var (
	annotations = strings.Fields(`$id id $schema $comment $anchor $defs definitions title description default examples example
		deprecated readOnly writeOnly externalDocs xml contentMediaType nullable`)
	unsupportedKeywords = strings.Fields(`if then else contains minContains maxContains
		dependencies dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties`)
)

// shapeReader reads the schemas of one document. A schema that it cannot read fails only the comparisons that come to it.
type shapeReader struct {
	byMillrace bool
	read       map[string]*shape // by place
}

func (r *shapeReader) shapeOf(n node) *shape {
	if known := r.read[n.String()]; known != nil {
		return known
	}
	s := &shape{}
	r.read[n.String()] = s
	if err := r.fill(s, n); err != nil {
		*s = shape{unreadable: err.Error()}
	}
	return s
}

func (r *shapeReader) shapesOf(n node) (shapes []*shape) {
	for _, item := range n.list() {
		shapes = append(shapes, r.shapeOf(item))
	}
	return shapes
}

// inFormat reads a schema whose schemaFormat is given, or is "".
func (r *shapeReader) inFormat(format string, n node) *shape {
	mediaType, _, _ := strings.Cut(strings.ToLower(format), ";")
	mediaType, _, _ = strings.Cut(strings.TrimSpace(mediaType), "+")
	if !slices.Contains([]string{"", "application/schema", "application/vnd.aai.asyncapi", "application/vnd.oai.openapi"}, mediaType) {
		return &shape{unreadable: fmt.Sprintf("the schema at %s is in the format %s, and only JSON Schema is compared", n, format)}
	}
	return r.shapeOf(n)
}

func (r *shapeReader) fill(s *shape, n node) error {
	switch {
	case n.value == true:
		return nil
	case n.value == false:
		s.excluded = allKinds
		return nil
	case !n.isObject() || n.get("asyncapi").exists():
		return fmt.Errorf("there is no schema at %s", n)
	case n.get("schemaFormat").exists() || n.get("schema").exists() && len(n.keys()) == 1:
		s.allOf = []*shape{r.inFormat(n.get("schemaFormat").text(), n.get("schema"))}
		return nil
	}
	if n.get("$id").exists() || n.scope == nil && (n.get("definitions").exists() || n.get("$defs").exists()) {
		n.scope = new(n)
	}
	if n.get("$ref").exists() {
		if _, err := n.resolve(); err != nil {
			return err
		}
		target, _ := n.follow() // It has just been followed.
		s.allOf = []*shape{r.shapeOf(target)}
	}
	for _, keyword := range n.keys() {
		if value := n.get(keyword); !r.addKeyword(s, keyword, value, n) {
			return fmt.Errorf("the value at %s is not one that %s takes", value, keyword)
		}
	}

	// Millrace prints no limit for an integer of 64 bits.
	if r.byMillrace && s.excluded&numberKinds == fractionKind && !n.get("maximum").exists() {
		if n.get("minimum").value == 0.0 {
			s.limits = append(s.limits, limit{of: numberKinds, at: math.MaxUint64, upper: true})
		} else {
			s.addFormat("int64")
		}
	}
	if n.get("nullable").value == true { // OpenAPI 3.0 has it, and its users write it elsewhere too.
		*s = shape{anyOf: []*shape{new(*s), {excluded: allKinds &^ nullKind}}}
	}
	return nil
}

// addKeyword reports whether the keyword's value is well formed. parent is the schema that has it.
func (r *shapeReader) addKeyword(s *shape, keyword string, n, parent node) (ok bool) {
	if l, isLimit := limitKeywords[keyword]; isLimit {
		if flag, isFlag := n.value.(bool); isFlag && l.exclusive { // Draft 4 has the number in minimum or maximum.
			l.exclusive = flag
			n = parent.get(strings.ToLower(strings.TrimPrefix(keyword, "exclusive")))
		}
		l.at, ok = n.value.(float64)
		s.limits = append(s.limits, l)
		return ok
	}

	switch keyword {
	case "$ref":
	case "$dynamicRef", "$recursiveRef":
		s.allOf = append(s.allOf, &shape{unreadable: fmt.Sprintf("the reference at %s is of a kind that is not followed", n)})
	case "type":
		return s.setKinds(n)
	case "enum":
		values, isList := n.value.([]any)
		s.allOf = append(s.allOf, &shape{values: values})
		return isList
	case "const":
		s.values = []any{n.value}
	case "multipleOf":
		s.multipleOf, ok = new(big.Rat).SetString(n.text())
		return ok && s.multipleOf.Sign() > 0
	case "format":
		s.addFormat(n.text())
	case "pattern":
		s.pattern = n.text()
	case "contentEncoding":
		s.encoding = n.text()
	case "contentSchema":
		s.content = r.shapeOf(n)
	case readByKeyword:
		s.readBy = n.text()
	case "prefixItems":
		s.firstItems = r.shapesOf(n)
		return n.isList()
	case "items":
		if n.isList() {
			s.firstItems, n = r.shapesOf(n), parent.get("additionalItems")
		}
		if n.exists() {
			s.otherItems = r.shapeOf(n)
		}
	case "additionalItems": // Without items it means nothing to a validator, but it does to Confluent's registry.
		if !parent.get("items").exists() && n.value != true {
			s.unsupported = append(s.unsupported, n.String())
		}
	case "uniqueItems":
		s.uniqueItems, ok = n.value.(bool)
		return ok
	case "properties":
		s.fields = map[string]*shape{}
		for _, name := range n.keys() {
			s.fields[name] = r.shapeOf(n.get(name))
		}
		return n.isObject()
	case "patternProperties":
		for _, pattern := range n.keys() {
			names, err := regexp.Compile(pattern)
			if err != nil {
				return false
			}
			s.patternFields = append(s.patternFields, patternField{names, r.shapeOf(n.get(pattern))})
		}
		return n.isObject()
	case "additionalProperties":
		s.otherFields = r.shapeOf(n)
	case "propertyNames":
		s.fieldNames = r.shapeOf(n)
	case "required":
		s.required = n.texts()
		return n.isList()
	case "allOf":
		s.allOf = append(s.allOf, r.shapesOf(n)...)
		return n.isList()
	case "anyOf", "oneOf":
		s.allOf = append(s.allOf, &shape{anyOf: r.shapesOf(n), onlyOne: keyword == "oneOf"})
		return len(n.list()) > 0
	case "not":
		s.not = r.shapeOf(n)
	default:
		if slices.Contains(unsupportedKeywords, keyword) {
			s.unsupported = append(s.unsupported, n.String())
		} else if !slices.Contains(annotations, keyword) && !strings.HasPrefix(keyword, "x-") {
			s.unknown = append(s.unknown, n.String())
		}
	}
	return true
}

func (s *shape) setKinds(n node) (ok bool) {
	names := []node{n}
	if n.isList() {
		names = n.list()
	}
	s.excluded = allKinds
	for _, name := range names {
		named, known := kindsByName[name.text()]
		if !name.exists() { // YAML reads a bare null as the value.
			named, known = nullKind, true
		}
		if !known {
			return false
		}
		s.excluded &^= named
	}
	return len(names) > 0
}

func (s *shape) addFormat(format string) {
	if bounds, isOfNumbers := numberFormats[format]; isOfNumbers {
		s.limits = append(s.limits, limit{of: numberKinds, at: bounds[0]}, limit{of: numberKinds, at: bounds[1], upper: true})
	}
	if format == "byte" {
		s.encoding = "base64"
	} else {
		s.format = format
	}
}

// field returns the shapes that a member of an object must fit.
func (s *shape) field(name string) (shapes []*shape) {
	if field := s.fields[name]; field != nil {
		shapes = append(shapes, field)
	}
	for _, p := range s.patternFields {
		if p.names.MatchString(name) {
			shapes = append(shapes, p.shape)
		}
	}
	if shapes == nil && s.otherFields != nil {
		return []*shape{s.otherFields}
	}
	return shapes
}

// item returns the shape of an array's item, or nil if it may be anything.
func (s *shape) item(i int) *shape {
	if i < len(s.firstItems) {
		return s.firstItems[i]
	}
	return s.otherItems
}

// inclusive returns the last value of one kind that the limit allows.
func (l limit) inclusive(kind kinds) float64 {
	at := l.at
	if l.exclusive && l.upper {
		at = math.Nextafter(at, math.Inf(-1))
	} else if l.exclusive {
		at = math.Nextafter(at, math.Inf(1))
	}
	switch {
	case kind == fractionKind:
		return at
	case l.upper:
		return math.Floor(at)
	}
	return math.Ceil(at)
}

func (l limit) allows(kind kinds, size float64) bool {
	if l.upper {
		return size <= l.inclusive(kind)
	}
	return size >= l.inclusive(kind)
}

func (l limit) String() string {
	words := map[[2]bool]string{{false, false}: "from ", {false, true}: "above ", {true, false}: "to ", {true, true}: "below "}
	return words[[2]bool{l.upper, l.exclusive}] + strconv.FormatFloat(l.at, 'f', -1, 64)
}
