package kafka

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"example.com/millrace/pubsub/backend"
)

// Bearer is a mechanism that logs in with a token.
type Bearer interface {
	sasl.Mechanism
	Token() (string, error)
	Extensions() map[string]string
}

// NewBearer is nil unless package kafka/oauth is linked.
var NewBearer func(backend.URL) (Bearer, error)

var ownMechanisms sync.Map // of sasl.Mechanism, by name

// RegisterSASL adds a value for the option sasl.
func RegisterSASL(name string, mechanism sasl.Mechanism) {
	ownMechanisms.Store(strings.ToLower(name), mechanism)
}

// SASLMechanism returns the way to log in that the URL names.
func SASLMechanism(u backend.URL, secure bool) (sasl.Mechanism, error) {
	name := strings.ToLower(u.Options.Get("sasl"))
	if own, ok := ownMechanisms.Load(name); ok {
		if u.Options.Get("client") != "" {
			return nil, errors.New("a SASL mechanism of your own works only without the option client")
		}
		return own.(sasl.Mechanism), nil
	}
	if secure { // Without TLS, sending the password as it is must be asked for.
		name = cmp.Or(name, "plain")
	}
	switch {
	case !slices.Contains([]string{"plain", "scram-sha-256", "scram-sha-512", "oauthbearer"}, name):
		return nil, errors.New("the option sasl must be plain, scram-sha-256, scram-sha-512, oauthbearer, or a name given to kafka.RegisterSASL")
	case u.User == "" || u.Password == "":
		return nil, errors.New("SASL needs user:password@ before the host")
	case name == "plain":
		return plain.Auth{User: u.User, Pass: u.Password}.AsMechanism(), nil
	case name == "scram-sha-256":
		return scram.Auth{User: u.User, Pass: u.Password}.AsSha256Mechanism(), nil
	case name == "scram-sha-512":
		return scram.Auth{User: u.User, Pass: u.Password}.AsSha512Mechanism(), nil
	case NewBearer == nil:
		return nil, backend.NotLinked("sasl=oauthbearer", "kafka/oauth")
	}
	return NewBearer(u)
}
