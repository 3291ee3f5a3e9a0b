package pubsub_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

func TestATokenThatKafkaRefusesIsRenewed(t *testing.T) {
	addr := startKafka(t, clientsSpeak("SASL_PLAINTEXT"), "sasl.enabled.mechanisms=OAUTHBEARER",
		"listener.name.client.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security."+
			`oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";`)

	for name, lifetime := range map[string]string{"it has no expires_in": "", "it ends early": `,"expires_in":3600`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var issued atomic.Int64
			issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				expiry := time.Now().Add(time.Hour)
				if issued.Add(1) == 1 {
					expiry = time.Now().Add(-time.Hour)
				}
				encode := base64.RawURLEncoding.EncodeToString
				token := encode([]byte(`{"alg":"none"}`)) + "." + encode(fmt.Appendf(nil, `{"sub":"app","exp":%d}`, expiry.Unix())) + "."
				w.Header().Set("Content-Type", "application/json")
				fmt.Fprintf(w, `{"access_token":%q,"token_type":"bearer"%s}`, token, lifetime)
			}))
			defer issuer.Close()

			c := connect(t, "kafka://app:hunter2@"+addr+"?sasl=oauthbearer&token_url="+issuer.URL)
			testenv.Await(t, func() error { return c.Declare(t.Context(), "t", "") })
			require.NoError(t, c.Publish("t", keyed("1", "key")))
			require.EqualValues(t, 2, issued.Load(), "a token that works is used again")
		})
	}
}
