package pubsub_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/kafka"
)

// issuer gives the client app a token that lasts for a few seconds. It is not signed, which the test's Kafka allows.
func issuer(t *testing.T, issued *atomic.Int64) *httptest.Server {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if client, secret, _ := r.BasicAuth(); client != "app" || secret != "hunter2" {
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprintf(w, `{"error":"invalid_client","error_description":"%s is wrong"}`, secret)
			return
		}
		issued.Add(1)
		encode := base64.RawURLEncoding.EncodeToString
		claims := fmt.Appendf(nil, `{"sub":"app","scope":%q,"exp":%d}`, r.FormValue("scope"), time.Now().Add(time.Hour).Unix())
		fmt.Fprintf(w, `{"access_token":"%s.%s.","token_type":"bearer","expires_in":5}`, encode([]byte(`{"alg":"none"}`)), encode(claims))
	}))
	t.Cleanup(server.Close)
	return server
}

func TestKafkaWithOAuthOrAMechanismOfTheOwners(t *testing.T) {
	const module = ".sasl.jaas.config=org.apache.kafka.common.security."
	addr := startKafka(t, clientsSpeak("SASL_PLAINTEXT"), "sasl.enabled.mechanisms=PLAIN,OAUTHBEARER",
		"listener.name.client.plain"+module+`plain.PlainLoginModule required user_app="from the vault";`,
		"listener.name.client.oauthbearer"+module+"oauthbearer.OAuthBearerLoginModule required "+
			`unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";`)

	var issued atomic.Int64
	rest := "@" + addr + "?sasl=oauthbearer&extensions=cluster=a,pool=b&token_url=" + issuer(t, &issued).URL
	testenv.Await(t, func() error { return roundTrip(t, "kafka://app:hunter2"+rest+"&scope=kafka", "t") })
	assert.Greater(t, issued.Load(), int64(1), "a token that is about to expire is not renewed")
	require.NoError(t, roundTrip(t, "kafka://app:hunter2"+rest+"&scope=kafka&client=watermill", "watermill"))
	require.Error(t, roundTrip(t, "kafka://app:hunter2"+rest+"&scope=other", "t"))
	err := roundTrip(t, "kafka://app:hunter3"+rest, "t")
	require.ErrorIs(t, err, backend.ErrRefused)
	require.ErrorContains(t, err, "token_url answered 401 invalid_client")
	assert.NotContains(t, err.Error(), "hunter3")
	_, err = pubsub.Open(pubsub.Config{URL: "kafka://app:hunter2@" + addr + "?sasl=oauthbearer&token_url=http://login.test"})
	require.ErrorContains(t, err, "like https://")

	readVault := func(context.Context) (string, error) { return "from the vault", nil }
	kafka.RegisterSASL("vault", plain.Plain(func(ctx context.Context) (plain.Auth, error) {
		password, err := readVault(ctx)
		return plain.Auth{User: "app", Pass: password}, err
	}))
	require.NoError(t, roundTrip(t, "kafka://"+addr+"?sasl=vault", "own"))
}
