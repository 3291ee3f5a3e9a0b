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

// patience is how long a broker may take over what it should answer at once.
const patience = 5 * time.Second

// timeouts are those that depend on whose Kafka it is.
type timeouts struct {
	request, produce time.Duration

	// A member that dies holds its partitions for a session, unless its successor has the same instance_id.
	session, heartbeat time.Duration
}

// timeoutsFor gives Azure Event Hubs the longer ones that its documentation asks for.
func timeoutsFor(u backend.URL) (t timeouts, err error) {
	t = timeouts{request: patience, produce: 2 * patience, session: 10 * time.Second, heartbeat: time.Second}
	inAzure := func(host string) bool { return strings.Contains(strings.ToLower(host), ".servicebus.") }
	if u.User == "$ConnectionString" || slices.ContainsFunc(u.Hosts, inAzure) {
		t = timeouts{request: time.Minute, produce: time.Minute, session: 30 * time.Second, heartbeat: 3 * time.Second}
	}
	t.session, err = time.ParseDuration(cmp.Or(u.Options.Get("session_timeout"), t.session.String()))
	if err != nil || t.session < time.Second || t.session > 5*time.Minute {
		return t, errors.New("the option session_timeout must be from 1s to 5m")
	}
	t.heartbeat = min(t.heartbeat, t.session/5)
	return t, nil
}

var optionNames = []string{"sasl", "partitions", "instance_id", "session_timeout", "client", "token_url", "scope", "extensions"}

// clientOptions returns what every connection to the cluster needs.
func clientOptions(u backend.URL, t timeouts) ([]kgo.Opt, error) {
	options := []kgo.Opt{
		kgo.ClientID("millrace"),
		kgo.DisableClientMetrics(),
		kgo.DialTimeout(patience),
		kgo.RequestTimeoutOverhead(t.request),
		kgo.RetryTimeout(2 * t.request),
		kgo.MetadataMinAge(100 * time.Millisecond), // This finds a partition's new leader soon.
		kgo.MetadataMaxAge(10 * time.Second),       // This finds added partitions.
	}
	secure, err := u.TLS(optionNames...)
	if err != nil {
		return nil, err
	}
	if secure != nil {
		options = append(options, kgo.DialTLSConfig(secure))
	}
	if u.User == "" && u.Options.Get("sasl") == "" {
		return options, nil
	}
	mechanism, err := saslMechanism(u, secure != nil)
	if err != nil {
		return nil, err
	}
	return append(options, kgo.SASL(mechanism)), nil
}
