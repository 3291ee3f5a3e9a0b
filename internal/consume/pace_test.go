package consume

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/pace"
	"example.com/millrace/internal/failure"
)

func TestWhatAMessagesCallsTellThePacer(t *testing.T) {
	tooMany := failure.Refused{Err: errors.New("429")}
	refusedThenTaken := []pace.Answer{pace.Refused, pace.Relented}
	for name, c := range map[string]struct {
		first error
		told  []pace.Answer
	}{
		"a 429":                   {handlers.Outage(tooMany), refusedThenTaken},
		"a 429 with a short wait": {handlers.RetryAfter(time.Second, tooMany), refusedThenTaken},
		"a 429 with a long wait":  {handlers.RetryAfter(time.Hour, tooMany), nil},
		"a handler that polls":    {handlers.RetryAfter(time.Second, errors.New("pending")), []pace.Answer{pace.Refused}},
		"any other outage":        {handlers.Outage(errors.New("503")), nil},
	} {
		var told []pace.Answer
		d := &delivery{}
		for _, err := range []error{c.first, nil, nil} {
			d.tellPace(func(a pace.Answer) { told = append(told, a) }, err)
		}
		assert.Equal(t, c.told, told, name)
	}
}
