package match

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"io"
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/text/encoding/charmap"

	"example.com/millrace/internal/contain"
	"example.com/millrace/pubsub/event"
)

// InMessage looks in a message's id, headers and body. The format is its topic's, and opens a body that is no text.
func (t Text) InMessage(ctx context.Context, format event.Format, msg *message.Message) Match {
	found := t.In([]byte(msg.UUID))
	for name, value := range msg.Metadata {
		found = found.Or(t.In([]byte(name))).Or(t.In([]byte(value)))
	}
	return found.Or(t.inBody(ctx, format, msg))
}

func (t Text) inBody(ctx context.Context, format event.Format, msg *message.Message) Match {
	body := gunzip(msg.Payload)
	found := t.In(body)
	if decoded := decode(ctx, format, msg); decoded != nil && !bytes.Equal(decoded, body) {
		inFields := t.In(decoded)
		if isBinary(body) && inFields.Verdict != Absent { // The fields show where each value ends.
			return inFields
		}
		return found.Or(inFields)
	}
	if isBinary(body) {
		return found.Or(Match{Verdict: Unopened})
	}
	if found.Verdict == Longer && !json.Valid(body) { // Protobuf can be all letters, its tags and lengths too.
		return Match{Verdict: Unsure}
	}
	return found
}

// decode returns the JSON that a named format makes of a message, or nil. The format may be the owner's code.
func decode(ctx context.Context, format event.Format, msg *message.Message) []byte {
	if format.Read == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	decoded, _ := contain.Call(ctx, func() (event.Decoded, error) { return format.Decode(ctx, msg, event.Everything) })
	if !json.Valid(decoded.Data) { // An error that leaves the data, such as a missing id, does not matter here.
		return nil
	}
	return decoded.Data
}

// gunzip returns data as it is, unless it is gzip that can be read to its end.
func gunzip(data []byte) []byte {
	if !bytes.HasPrefix(data, []byte{0x1f, 0x8b}) {
		return data
	}
	stream, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return data
	}
	plain, err := io.ReadAll(io.LimitReader(stream, event.MaxDecoded+1))
	if err != nil || len(plain) > event.MaxDecoded {
		return data
	}
	return plain
}

// maxLayers is how often a text may have been encoded over.
const maxLayers = 3

// In looks for the text as it is, and under JSON's, HTML's and URLs' escapes, base64, hexadecimal and Latin-1.
func (t Text) In(data []byte) Match { return t.under(data, maxLayers) }

func (t Text) under(data []byte, layers int) Match {
	if len(data) < utf8.RuneCount(t.exact) {
		return Match{}
	}
	found := t.inPlain(data)
	for range layers {
		for _, unescape := range []func([]byte) []byte{unescapeJSON, unescapeHTML, t.unescapeURLs} {
			if plainer := unescape(data); found.Verdict != Whole && !bytes.Equal(plainer, data) {
				data = plainer
				found = found.Or(t.inPlain(data))
			}
		}
	}
	if !utf8.Valid(data) {
		latin, _ := charmap.ISO8859_1.NewDecoder().Bytes(data) // Every byte is a character there.
		found = found.Or(t.inPlain(latin))
	}
	if found.Verdict == Whole || layers == 0 {
		return found
	}
	for run := range bytes.FieldsFuncSeq(data, func(r rune) bool { return !isBase64(r) }) {
		if len(run) > len(t.exact) {
			found = found.Or(t.inRun(run, layers-1))
		}
	}
	return found
}

func isBase64(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '+' || r == '/' || r == '-' || r == '_'
}

var urlAlphabet = strings.NewReplacer("-", "+", "_", "/")

// inRun reads a run of characters as hexadecimal and as base64. The base64 may begin after a prefix of any length.
func (t Text) inRun(run []byte, layers int) (found Match) {
	if plain, err := hex.AppendDecode(nil, run); err == nil {
		found = t.inDecoded(plain, layers)
	}
	standard := urlAlphabet.Replace(string(run))
	for skip := range 4 {
		plain, _ := base64.RawStdEncoding.DecodeString(standard[skip:]) // It returns all that comes before a stray last character.
		found = found.Or(t.inDecoded(plain, layers))
	}
	return found
}

// inDecoded first sees whether there is room for the text, since nearly every run is an id that decodes to noise.
func (t Text) inDecoded(plain []byte, layers int) Match {
	plain = gunzip(plain)
	if longestText(plain) < len(t.exact) {
		return Match{}
	}
	found := t.under(plain, layers)
	if found.Verdict == Longer && !json.Valid(plain) { // The longer word may be what a prefix decodes to.
		found.Verdict = Unsure
	}
	return found
}

// longestText returns how many bytes in a row are UTF-8 without control characters.
func longestText(data []byte) (longest int) {
	start := 0
	for i, r := range string(data) {
		if r == utf8.RuneError || isControl(r) {
			longest = max(longest, i-start)
			start = i + 1
		}
	}
	return max(longest, len(data)-start)
}

// jsonEscapes matches a run of JSON's escapes. Go and PostgreSQL quote with the same ones.
var jsonEscapes = regexp.MustCompile(`(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+`)

func unescapeJSON(data []byte) []byte {
	if !bytes.ContainsRune(data, '\\') {
		return data
	}
	return jsonEscapes.ReplaceAllFunc(data, func(run []byte) []byte {
		var plain string
		_ = json.Unmarshal([]byte(`"`+string(run)+`"`), &plain) // The pattern matches only what is valid.
		return []byte(strings.Map(withoutControls, plain))
	})
}

// withoutControls keeps one escaped control character from making a whole document binary.
func withoutControls(r rune) rune {
	if isControl(r) {
		return unicode.ReplacementChar
	}
	return r
}

// Without its semicolon, a URL's &copy=1 would be read as an entity.
var entity = regexp.MustCompile(`&#?\w+;`)

func unescapeHTML(data []byte) []byte {
	if !bytes.ContainsRune(data, '&') {
		return data
	}
	return entity.ReplaceAllFunc(data, func(name []byte) []byte { return []byte(html.UnescapeString(string(name))) })
}

var (
	token          = regexp.MustCompile(`[^\s"<>]+`)
	percentEscapes = regexp.MustCompile(`%[0-9a-fA-F]{2}`)
)

// unescapeURLs takes apart each path, URL or form, and undoes its percent-encoding.
// Its slashes and equals signs become line breaks first: there they end a value, which an encoded one does not.
func (t Text) unescapeURLs(data []byte) []byte {
	if !bytes.ContainsAny(data, "%/+") {
		return data
	}
	return token.ReplaceAllFunc(data, func(s []byte) []byte {
		if bytes.ContainsRune(t.exact, ' ') && !bytes.ContainsRune(t.exact, '+') {
			s = bytes.ReplaceAll(s, []byte("+"), []byte(" "))
		}
		if s[0] != '/' && !bytes.Contains(s, []byte("://")) && !percentEscapes.Match(s) {
			return s
		}
		s = bytes.Map(func(r rune) rune {
			if (r == '/' || r == '=') && !bytes.ContainsRune(t.exact, r) {
				return '\n'
			}
			return r
		}, s)
		return percentEscapes.ReplaceAllFunc(s, func(escape []byte) []byte {
			plain, _ := hex.AppendDecode(nil, escape[1:]) // The pattern matches only what is valid.
			return plain
		})
	})
}
