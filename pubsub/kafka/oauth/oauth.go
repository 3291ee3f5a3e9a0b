// Package oauth lets a Kafka URL log in with sasl=oauthbearer. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/kafka/oauth"
package oauth

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/kafka"
	_ "example.com/millrace/pubsub/kafka" // It makes kafka:// known.
)

func init() { kafka.NewBearer = newBearer }

// undatedLifetime is how long a token is taken to last if its issuer does not say. Package oauth2 renews any 10 s early.
const undatedLifetime = 30 * time.Second

// bearer logs in with a token, which it gets for the URL's user and password.
// It gets another before that one expires, and when the broker has refused it.
type bearer struct {
	client     clientcredentials.Config
	extensions map[string]string

	mu      sync.Mutex
	current *oauth2.Token // nil if there is none
}

func newBearer(u backend.URL) (kafka.Bearer, error) {
	issuer, err := url.Parse(u.Options.Get("token_url"))
	isLocal := err == nil && (issuer.Hostname() == "localhost" || net.ParseIP(issuer.Hostname()).IsLoopback())
	if err != nil || issuer.Scheme != "https" && (issuer.Scheme != "http" || !isLocal) {
		return nil, errors.New("sasl=oauthbearer needs the option token_url, like https://login.example.com/oauth2/token")
	}
	b := &bearer{extensions: map[string]string{}}
	for pair := range strings.FieldsFuncSeq(u.Options.Get("extensions"), func(r rune) bool { return r == ',' }) {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, errors.New("the option extensions must be like logicalCluster=lkc-1,identityPoolId=pool-1")
		}
		b.extensions[name] = value
	}
	b.client = clientcredentials.Config{
		ClientID: u.User, ClientSecret: u.Password, TokenURL: issuer.String(), Scopes: strings.Fields(u.Options.Get("scope")),
	}
	return b, nil
}

func (*bearer) Name() string { return "OAUTHBEARER" }

func (b *bearer) Authenticate(ctx context.Context, host string) (sasl.Session, []byte, error) {
	token, err := b.Token()
	if err != nil {
		return nil, nil, err
	}
	session, first, err := oauth.Auth{Token: token, Extensions: b.extensions}.AsMechanism().Authenticate(ctx, host)
	return bearerSession{session, b}, first, err
}

// bearerSession is one login.
type bearerSession struct {
	sasl.Session
	bearer *bearer
}

// Challenge gets the broker's answer to the token. That is empty unless it is a refusal (RFC 7628).
func (s bearerSession) Challenge(answer []byte) (done bool, reply []byte, err error) {
	if len(answer) > 0 {
		s.bearer.mu.Lock()
		s.bearer.current = nil
		s.bearer.mu.Unlock()
	}
	return s.Session.Challenge(answer)
}

func (b *bearer) Extensions() map[string]string { return b.extensions }

// Token leaves the issuer's answer out of its error, since that may repeat the secret.
func (b *bearer) Token() (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current.Valid() {
		return b.current.AccessToken, nil
	}
	token, err := b.client.Token(context.WithValue(context.Background(), oauth2.HTTPClient, &http.Client{Timeout: kafka.AnswerTimeout}))
	if answer, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		err = fmt.Errorf("token_url answered %d %.40s", answer.Response.StatusCode, answer.ErrorCode)
		if status := answer.Response.StatusCode; status < 500 && status != http.StatusTooManyRequests {
			err = fmt.Errorf("%w: %w; check it, and the user, the password and scope", backend.ErrRefused, err)
		}
		return "", err
	}
	if err != nil { // It is not wrapped, or it would be taken for the broker's.
		return "", errors.New("cannot get a token from token_url: " + err.Error())
	}
	if token.Expiry.IsZero() {
		token.Expiry = time.Now().Add(undatedLifetime)
	}
	b.current = token
	return token.AccessToken, nil
}
