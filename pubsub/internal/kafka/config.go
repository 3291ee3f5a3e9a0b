package kafka

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

// AnswerTimeout is how long a broker may take over what it should answer at once.
const AnswerTimeout = 5 * time.Second

const clientID = "millrace"

// Timeouts are those that depend on whose Kafka it is.
type Timeouts struct {
	Request, Produce time.Duration

	// A member that dies holds its partitions for a session, unless its successor has the same instance_id.
	Session, Heartbeat time.Duration
}

// timeoutsFor gives Azure Event Hubs the longer ones that its documentation asks for.
func timeoutsFor(u backend.URL) (t Timeouts, err error) {
	t = Timeouts{Request: AnswerTimeout, Produce: 2 * AnswerTimeout, Session: 10 * time.Second, Heartbeat: time.Second}
	inAzure := func(host string) bool { return strings.Contains(strings.ToLower(host), ".servicebus.") }
	if u.User == "$ConnectionString" || slices.ContainsFunc(u.Hosts, inAzure) {
		t = Timeouts{Request: time.Minute, Produce: time.Minute, Session: 30 * time.Second, Heartbeat: 3 * time.Second}
	}
	t.Session, err = time.ParseDuration(cmp.Or(u.Options.Get("session_timeout"), t.Session.String()))
	if err != nil || t.Session < time.Second || t.Session > 5*time.Minute {
		return t, errors.New("the option session_timeout must be from 1s to 5m")
	}
	t.Heartbeat = min(t.Heartbeat, t.Session/5)
	return t, nil
}

// OptionNames are the URL's options, besides those for TLS.
var OptionNames = []string{"sasl", "partitions", "instance_id", "session_timeout", "client", "token_url", "scope", "extensions"}

// clientOptions returns what every connection to the cluster needs.
func clientOptions(u backend.URL, t Timeouts) ([]kgo.Opt, error) {
	options := []kgo.Opt{
		kgo.ClientID(clientID),
		kgo.DisableClientMetrics(),
		kgo.DialTimeout(AnswerTimeout),
		kgo.RequestTimeoutOverhead(t.Request),
		kgo.RetryTimeout(2 * t.Request),
		kgo.MetadataMinAge(100 * time.Millisecond), // This finds a partition's new leader soon.
		kgo.MetadataMaxAge(10 * time.Second),       // This finds added partitions.
	}
	secure, err := u.TLS(OptionNames...)
	if err != nil {
		return nil, err
	}
	if secure != nil {
		options = append(options, kgo.DialTLSConfig(secure))
	}
	if u.User == "" && u.Options.Get("sasl") == "" {
		return options, nil
	}
	mechanism, err := SASLMechanism(u, secure != nil)
	if err != nil {
		return nil, err
	}
	return append(options, kgo.SASL(mechanism)), nil
}
