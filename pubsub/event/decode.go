package event

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"unicode/utf8"

	"example.com/millrace/internal/jsonfield"
	"example.com/millrace/pubsub/internal/wire"
)

// Decode reads a JSON object into the struct at into, or a list into a slice. Names match in any case, and unknown ones are skipped.
// A number may be written in any way that fits its field exactly: 100.0, 1e2 and "100" are all the integer 100.
func Decode[T any](body []byte, into *T) error {
	body = wire.Trim(body)
	switch isList := reflect.TypeFor[T]().Kind() == reflect.Slice; {
	case len(body) == 0:
		return errors.New("the body is empty")
	case !utf8.Valid(body): // The decoder would replace the bad bytes, and so merge different values.
		return errors.New("the body is not UTF-8")
	case isList && body[0] != '[':
		return errors.New("the body is not a JSON list")
	case !isList && body[0] != '{':
		return errors.New("the body is not a JSON object")
	}
	untouched := *into
	err := json.Unmarshal(body, into)
	if err == nil {
		return nil
	}
	if !json.Valid(body) {
		return fmt.Errorf("the body is not valid JSON: %w", err)
	}

	*into = untouched
	err = json.Unmarshal(withPlainNumbers(body, reflect.TypeFor[T]()), into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%.200q must be of type %s, not %.40s", mismatch.Field, mismatch.Type.Kind(), mismatch.Value)
	} else if err != nil {
		return fmt.Errorf("a value does not fit its field: %w", err)
	}
	return nil
}

// withPlainNumbers returns a valid JSON text with each number written as package json wants it for its field.
// All else stays as it is, and so does a number that does not fit.
func withPlainNumbers(body []byte, t reflect.Type) []byte {
	r := rewriter{body: body, decoder: json.NewDecoder(bytes.NewReader(body))}
	r.decoder.UseNumber()
	r.value(jsonfield.Field{GoType: t})
	return append(r.out, body[r.copied:]...)
}

// rewriter goes through a text once, beside the type that it is for. The text is valid, so the decoder cannot fail.
type rewriter struct {
	decoder   *json.Decoder
	body, out []byte
	copied    int // The body up to here is in out.
}

func (r *rewriter) value(f jsonfield.Field) {
	t := filledByJSON(f.GoType)
	switch t.Kind() {
	case reflect.Struct, reflect.Map, reflect.Slice, reflect.Array:
		r.container(t)
		return
	}
	var raw json.RawMessage
	_ = r.decoder.Decode(&raw)
	if plain, ok := plainNumber(raw, t); ok {
		if f.Quoted {
			plain = strconv.Quote(plain)
		}
		end := int(r.decoder.InputOffset())
		r.out = append(append(r.out, r.body[r.copied:end-len(raw)]...), plain...)
		r.copied = end
	}
}

func (r *rewriter) container(t reflect.Type) {
	opening, _ := r.decoder.Token()
	if _, opens := opening.(json.Delim); !opens {
		return
	}
	for r.decoder.More() {
		var name string
		if opening == json.Delim('{') {
			token, _ := r.decoder.Token()
			name, _ = token.(string)
		}
		if t.Kind() == reflect.Struct {
			r.value(jsonfield.Named(t, name))
		} else {
			r.value(jsonfield.Field{GoType: t.Elem()})
		}
	}
	_, _ = r.decoder.Token()
}

// filledByJSON returns the type behind any pointers. For none, or one that reads itself, it returns the type any.
func filledByJSON(t reflect.Type) reflect.Type {
	for t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == nil || reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()) ||
		reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()) {
		return reflect.TypeFor[any]()
	}
	return t
}

func plainNumber(raw json.RawMessage, t reflect.Type) (plain string, ok bool) {
	zero := reflect.Zero(t)
	if !zero.CanInt() && !zero.CanUint() && !zero.CanFloat() {
		return "", false
	}
	text := string(raw)
	if raw[0] == '"' {
		text = wire.String(raw)
	}
	if zero.CanFloat() {
		return text, wire.FitsFloat(text, t.Bits())
	}
	return wire.Integer(text, len("18446744073709551615"))
}
