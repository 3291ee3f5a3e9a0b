package admin

import (
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"path"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/store/deadletter"
)

// place is the operator's filter and page in the list. Links and forms pass it on, so that an action leads back there.
type place struct{ deadletter.Filter }

func (c console) placeOf(r *http.Request) place {
	query := r.URL.Query()
	return place{deadletter.Filter{
		Consumer: c.Meant(query.Get("consumer")),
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
	Groups      []deadletter.Group
	Letters     []deadletter.Letter
	Count, Last int64 // of all that match
	Next        int64
}

func (c console) letters(r *http.Request) (p lettersPage, err error) {
	p = lettersPage{Place: c.placeOf(r), Consumers: c.Consumers}
	all := deadletter.Filter{Consumer: p.Place.Consumer, Cause: p.Place.Cause, Limit: 12}
	if p.Count, p.Last, err = deadletter.Count(r.Context(), c.DB, all); err != nil {
		return p, err
	}
	if p.Groups, err = deadletter.Groups(r.Context(), c.DB, all); err != nil {
		return p, err
	}
	p.Place.Limit = pageSize + 1
	letters, err := deadletter.List(r.Context(), c.DB, p.Place.Filter)
	p.Letters, p.Next = firstPage(letters, func(l deadletter.Letter) int64 { return l.ID })
	return p, err
}

type letterPage struct {
	deadletter.Letter
	Place   place
	Headers message.Metadata
	Body    string
	Size    int

	DecodedType, Decoded string
}

func (c console) letter(r *http.Request) (letterPage, error) {
	id := number(r.PathValue("id"))
	letter, msg, err := deadletter.Get(r.Context(), c.DB, id)
	if err != nil {
		return letterPage{}, c.whyGone(r.Context(), &Action{letter: id}, err)
	}
	p := letterPage{Letter: letter, Place: c.placeOf(r), Headers: msg.Metadata}
	p.Body = readable(msg.Payload)
	p.Size = len(msg.Payload)
	if e := c.Decode(r.Context(), letter, msg); e != nil {
		p.DecodedType = e.Type
		p.Decoded = readable(e.Data)
	}
	return p, nil
}

// onOne replays or discards one letter. A replay that fails leads back to the letter.
func (c console) onOne(r *http.Request) (string, error) {
	a := Action{Action: path.Base(r.URL.Path), letter: number(r.PathValue("id"))}
	err := c.onLetter(r.Context(), &a, r.PostFormValue("force") != "")
	if errors.As(err, new(keptError)) {
		return after(a, fmt.Sprint("/dead-letters/", a.letter), c.placeOf(r).query()), nil
	}
	return after(a, "/dead-letters", c.placeOf(r).query()), err
}

var errMoreThanConfirmed = errors.New("more dead letters match than were confirmed; go back and reload")

// onAll starts to replay or discard the letters whose number the operator has confirmed.
func (c console) onAll(r *http.Request) (string, error) {
	b := Bulk{Filter: c.placeOf(r).Filter, Discard: path.Base(r.URL.Path) == "discard"}
	b.Force = r.PostFormValue("force") != ""
	b.Filter.After = 0
	b.Filter.UpTo = number(r.PostFormValue("last"))
	count, _, err := deadletter.Count(r.Context(), c.DB, b.Filter)
	switch {
	case err != nil:
		return "", c.explain(err)
	case count > number(r.PostFormValue("count")):
		return "", errMoreThanConfirmed
	case count == 0: // An earlier click has dealt with them all, and the log shows it.
		return "/actions", nil
	}

	a, err := c.beginBulk(r.Context(), b)
	if err == nil {
		go c.finishBulk(r.Context(), b, a) //nolint:errcheck // The log of actions gets its result.
	} else if !errors.As(err, new(runningError)) {
		return "", c.explain(err)
	}
	return fmt.Sprint("/actions/", a.ID), nil
}
