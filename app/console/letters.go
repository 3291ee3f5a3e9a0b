package console

import (
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"path"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
)

// place is the operator's filter and page in the list. Links and forms pass it on, so that an action leads back there.
type place struct{ operator.Filter }

func (c *Console) placeOf(r *http.Request) place {
	query := r.URL.Query()
	return place{operator.Filter{
		Consumer: c.svc.Meant(query.Get("consumer")),
		Cause:    query.Get("cause"),
		After:    number(query.Get("after")),
	}}
}

func (p place) query() url.Values {
	return url.Values{"consumer": {p.Consumer}, "cause": {p.Cause}, "after": {fmt.Sprint(p.After)}}
}

// Query is for templates.
func (p place) Query() template.URL { return template.URL(p.query().Encode()) }

type lettersPage struct {
	Place       place
	Consumers   []handlers.Consumer
	Groups      []operator.Cause
	Letters     []operator.Letter
	Count, Last int64 // of all that match
	Next        int64
}

func (c *Console) letters(r *http.Request) (p lettersPage, err error) {
	p = lettersPage{Place: c.placeOf(r), Consumers: c.svc.Consumers}
	all := operator.Filter{Consumer: p.Place.Consumer, Cause: p.Place.Cause, Limit: 12}
	if p.Count, p.Last, err = c.op.CountDeadLetters(r.Context(), all); err != nil {
		return p, err
	}
	if p.Groups, err = c.op.Causes(r.Context(), all); err != nil {
		return p, err
	}
	p.Place.Limit = pageSize + 1
	letters, err := c.op.DeadLetters(r.Context(), p.Place.Filter)
	p.Letters, p.Next = firstPage(letters, func(l operator.Letter) int64 { return l.ID })
	return p, err
}

type letterPage struct {
	operator.Letter
	Place   place
	Headers message.Metadata
	Body    string
	Size    int

	DecodedType, Decoded string
}

func (c *Console) letter(r *http.Request) (letterPage, error) {
	letter, msg, err := c.op.DeadLetter(r.Context(), number(r.PathValue("id")))
	if err != nil {
		return letterPage{}, err
	}
	p := letterPage{Letter: letter, Place: c.placeOf(r), Headers: msg.Metadata}
	p.Body = readable(msg.Payload)
	p.Size = len(msg.Payload)
	if e := c.op.Decode(r.Context(), letter, msg); e != nil {
		p.DecodedType = e.Type
		p.Decoded = readable(e.Data)
	}
	return p, nil
}

func (c *Console) discard(r *http.Request) (string, error) {
	a, err := c.op.Discard(r.Context(), number(r.PathValue("id")))
	return after(a, "/dead-letters", c.placeOf(r).query()), err
}

// replay leads back to the letter if that fails.
func (c *Console) replay(r *http.Request) (string, error) {
	id := number(r.PathValue("id"))
	a, err := c.op.Replay(r.Context(), id, r.PostFormValue("force") != "")
	if errors.Is(err, operator.ErrStillParked) {
		return after(a, fmt.Sprint("/dead-letters/", id), c.placeOf(r).query()), nil
	}
	return after(a, "/dead-letters", c.placeOf(r).query()), err
}

var errMoreThanConfirmed = errors.New("more dead letters match than were confirmed; go back and reload")

// onAll starts to replay or discard the letters whose number the operator has confirmed.
func (c *Console) onAll(r *http.Request) (string, error) {
	b := operator.Bulk{Filter: c.placeOf(r).Filter, Discard: path.Base(r.URL.Path) == "discard"}
	b.Force = r.PostFormValue("force") != ""
	b.Filter.After = 0
	b.Filter.UpTo = number(r.PostFormValue("last"))
	count, _, err := c.op.CountDeadLetters(r.Context(), b.Filter)
	switch {
	case err != nil:
		return "", c.svc.Explain(err)
	case count > number(r.PostFormValue("count")):
		return "", errMoreThanConfirmed
	case count == 0: // An earlier click has dealt with them all, and the log shows it.
		return "/actions", nil
	}

	action, err := c.op.StartBulk(r.Context(), b)
	return fmt.Sprint("/actions/", action), err
}
