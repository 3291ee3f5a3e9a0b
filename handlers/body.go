package handlers

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"unicode/utf8"

	"example.com/millrace/internal/job"
	"example.com/millrace/internal/jsonfield"
	"example.com/millrace/pubsub/event"
)

// NoBody as a route's input leaves the request's body unread. As its output it answers 204.
type NoBody struct{}

// Validate implements Event.
func (NoBody) Validate() error { return nil }

// RawBody as a route's input is the request's body as it was sent, of whatever type.
type RawBody []byte

// Validate implements Event.
func (RawBody) Validate() error { return nil }

// Reply is a route's output with a status or headers of its own. With a status of 400 or more, the route's writes
// are rolled back. A []byte is sent as it is if Header has a Content-Type, and so is a string if that is not JSON's.
type Reply[Body any] struct {
	Status int // Default: what Body alone would get.
	Header http.Header
	Body   Body
}

func (Reply[Body]) bodyType() reflect.Type { return bodyType[Body]() }

func (r Reply[Body]) answer(status int) (a job.Answer, err error) {
	contentType := r.Header.Get("Content-Type")
	isJSON := contentType == "" || strings.Contains(contentType, "json")
	if raw, ok := any(r.Body).([]byte); ok && contentType != "" {
		a = job.Answer{Status: status, Body: raw}
	} else if text, ok := any(r.Body).(string); ok && !isJSON {
		a = job.Answer{Status: status, Body: []byte(text)}
	} else {
		a, err = answer(status, r.Body)
	}
	a.Status = cmp.Or(r.Status, a.Status)
	a.Header = r.Header
	return a, err
}

func answer[Out any](status int, out Out) (job.Answer, error) {
	switch out := any(out).(type) {
	case interface {
		answer(status int) (job.Answer, error)
	}:
		return out.answer(status)
	case NoBody:
		return job.Answer{Status: http.StatusNoContent}, nil
	}
	body, err := json.Marshal(out)
	return job.Answer{Status: status, Body: append(body, '\n')}, err
}

func readBody[In Event](r *http.Request) (in In, err error) {
	if _, unread := any(in).(NoBody); unread {
		return in, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, 1<<20))
	if err != nil {
		return in, err
	}
	return decodeBody[In](r, body)
}

func decodeBody[In Event](r *http.Request, body []byte) (in In, err error) {
	if raw, ok := any(RawBody(body)).(In); ok {
		return raw, nil
	}
	// curl calls any body a form, unless it is told otherwise. A real one has no brace or bracket that is not escaped at its start.
	isForm := strings.HasPrefix(strings.ToLower(r.Header.Get("Content-Type")), "application/x-www-form-urlencoded")
	if first := bytes.IndexAny(body, "={["); isForm && first >= 0 && body[first] == '=' && reflect.TypeFor[In]().Kind() == reflect.Struct {
		if body, err = formAsJSON(string(body), reflect.TypeFor[In]()); err != nil {
			return in, fmt.Errorf("the body is not a valid form: %w", err)
		}
	}
	if err := event.Decode(body, &in); err != nil {
		return in, err
	}
	return in, in.Validate()
}

// formAsJSON writes each of a form's values as its field of the struct needs it. Numbers may stay in their quotes.
func formAsJSON(text string, t reflect.Type) ([]byte, error) {
	form, err := url.ParseQuery(text)
	if err != nil {
		return nil, err
	}
	fields := map[string]any{}
	for name, values := range form {
		switch field := jsonfield.Named(t, name).GoType; {
		case field == nil:
		case !utf8.ValidString(strings.Join(values, " ")):
			return nil, fmt.Errorf("%.200q is not UTF-8", name)
		case field.Kind() == reflect.Slice:
			fields[name] = values
		case len(values) > 1:
			return nil, fmt.Errorf("%.200q is given more than once", name)
		case field.Kind() == reflect.Bool && (values[0] == "true" || values[0] == "false"):
			fields[name] = values[0] == "true"
		default:
			fields[name] = values[0]
		}
	}
	return json.Marshal(fields)
}

// readable returns the fields of a body that In holds, or the whole body if it cannot tell them.
func readable[In Event](r *http.Request, body []byte) []byte {
	in, err := decodeBody[In](r, body)
	if err != nil {
		return body
	}
	fields, err := json.Marshal(in)
	if err != nil || string(fields) == "{}" {
		return body
	}
	return fields
}
