package match_test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"math/rand/v2"
	"net/url"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/erase/internal/match"
	"example.com/millrace/pubsub/event"
)

func verdict(t testing.TB, text, body string) match.Verdict {
	wanted, err := match.NewText(text)
	require.NoError(t, err)
	return wanted.InMessage(t.Context(), event.Format{}, message.NewMessage("", []byte(body))).Verdict
}

func zipped(s string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write([]byte(s)) // A buffer takes everything.
	w.Close()
	return b.String()
}

func TestHowABodyHoldsAText(t *testing.T) {
	const ann = "ann@example.com"
	for _, c := range []struct {
		text   string
		want   match.Verdict
		bodies []string
	}{
		{ann, match.Whole, []string{
			ann, `"ANN@Example.com"`, "Ann <ann@example.com>", "Write to ann@example.com.", "no mailbox 'ann@example.com'",
			"mailto:ann@example.com?subject=hi", "bob@example.com,ann@example.com", "{ann@example.com,2}", `"{\"to\":\"ann\\u0040example.com\"}"`,
			"/users/ann%40example.com/orders", "https://shop.test/?to=ann@example.com&n=1", "to=ann%2540example.com", "ann&#64;example.com",
			"&quot;ann@example.com&quot;", `["joann@example.com","ann@example.com"]`, zipped(ann), "caf\xe9 ann@example.com", `"a\u0000","ann\u0040example.com"`,
		}},
		{ann, match.Unsure, []string{
			"ann@example.com.au", "jo.ann@example.com", "o'ann@example.com", "jo+ann@example.com", "_ann@example.com", "jo/ann@example.com",
			"ann@example.com-mail.net", "o&#39;ann@example.com", "/users/jo%2Fann%40example.com", `"ann@example.com\u002eau"`, "ann@example.com&#46;au",
			"\x00\x1eann@example.com\x02", "a\x00n\x00n\x00@\x00e\x00x\x00a\x00m\x00p\x00l\x00e\x00.\x00c\x00o\x00m\x00", "\x02/users/ann%40example.com\x02",
		}},
		{ann, match.Longer, []string{`"joann@example.com"`, `"ann@example.community"`, `"zoéann@example.com"`, `"/users/joann%40example.com"`}},
		{ann, match.Unopened, []string{"\x28\xb5\x2f\xfd\x00\x58", zipped("anything")[:20]}},
		{ann, match.Absent, []string{"", `"bob@example.com"`, zipped("bob"), "100%"}},
		{"cus_1", match.Whole, []string{"customer=cus_1", "Paid:cus_1", "/customers/cus_1/cards"}},
		{"cus_1", match.Unsure, []string{"order-cus_1", "cus_1_2", "cus_1.5", "CUS_1"}},
		{"cus_1", match.Longer, []string{`"cus_12"`, `"focus_1"`}},
		{"José Ruiz", match.Whole, []string{`"JOSÉ RUIZ"`, "\"Jose\u0301 Ruiz\"", "name=Jos%C3%A9+Ruiz&n=1", "Jos\xe9 Ruiz", "Jos&eacute; Ruiz"}},
		{"José Ruiz", match.Unsure, []string{`"Juan José Ruiz"`}},
		{"山田太郎", match.Unsure, []string{`"山田太郎様"`}},
	} {
		for _, body := range c.bodies {
			assert.Equal(t, c.want, verdict(t, c.text, body), "%s in %q", c.text, body)
		}
	}
}

func TestUnderAnyEncodingsOnlyTheAddressItselfIsWhole(t *testing.T) {
	inJSON := func(s string) string {
		quoted, err := json.Marshal(map[string]string{"v": s})
		require.NoError(t, err)
		return string(quoted)
	}
	encodings := []func(string) string{
		inJSON,
		func(s string) string { return "https://shop.test/find?q=" + url.QueryEscape(s) + "&page=2" },
		func(s string) string { return "<p>" + html.EscapeString(s) + "</p>" },
		func(s string) string { return inJSON(base64.StdEncoding.EncodeToString([]byte(s))) },
		func(s string) string {
			return "eyJhbGciOiJub25lIn0." + base64.RawURLEncoding.EncodeToString([]byte(s)) + "."
		},
		func(s string) string { return inJSON(base64.StdEncoding.EncodeToString([]byte(zipped(s)))) },
		func(s string) string { return inJSON(hex.EncodeToString([]byte(s))) },
	}
	const joiners = "!#$%&'*+-/=?^_`{|}~.x9"
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		hers, before, after := "ann@example.com", "jo"+string(joiners[random.IntN(len(joiners))])+"ann@example.com", "ann@example.com.au"
		for range random.IntN(4) {
			encode := encodings[random.IntN(len(encodings))]
			hers, before, after = encode(hers), encode(before), encode(after)
		}
		require.Equal(t, match.Whole, verdict(t, "ann@example.com", hers), hers)
		require.NotEqual(t, match.Whole, verdict(t, "ann@example.com", before), before)
		require.Equal(t, match.Unsure, verdict(t, "ann@example.com", after), after)
	}
}

func BenchmarkSearchingAnEvent(b *testing.B) {
	text, err := match.NewText("ann@example.com")
	require.NoError(b, err)
	msg := message.NewMessage("evt_0f8fad5bd9cb469fa16570867728950e", []byte(`{"eventId":"evt_0f8fad5bd9cb469fa16570867728950e",
		"type":"OrderPlaced","occurredAt":"2025-01-02T03:04:05Z","orderId":"ord_k5rbnmpa3w2xq7ezyd4tuvh6gc","email":"bob@example.com"}`))
	for b.Loop() {
		text.InMessage(b.Context(), event.Format{}, msg)
	}
}
