package postgres

import (
	"errors"
	"iter"
	"regexp"
	"strings"
)

var errEndsTransaction = errors.New("a statement may not end the transaction that it runs in; use a SAVEPOINT to undo a part")

// CheckStatement refuses a text in which any statement would end the transaction.
// That would commit half of a handler's work with the marker, or the rest of it without.
func CheckStatement(text string) error {
	for c := range Commands(text) {
		if c.EndsTransaction() {
			return errEndsTransaction
		}
	}
	return nil
}

// Command is the first three tokens of a statement.
type Command [3]string

// Is reports whether the statement begins with this keyword.
func (c Command) Is(keyword string) bool { return c.has(0, keyword) }

// Chains reports whether a statement that ends a transaction begins the next.
func (c Command) Chains() bool { return c.has(1, "AND") && c.has(2, "CHAIN") }

func (c Command) has(i int, keyword string) bool { return strings.EqualFold(c[i], keyword) }

// EndsTransaction reports whether the statement commits, rolls back or prepares its transaction.
func (c Command) EndsTransaction() bool {
	switch {
	case c.Is("ROLLBACK"):
		return !c.has(1, "TO") && !c.has(2, "TO")
	case c.Is("PREPARE"): // A prepared statement may be named "transaction".
		return c.has(1, "TRANSACTION") && !c.has(2, "AS") && !c.has(2, "(")
	}
	return c.Is("COMMIT") || c.Is("END") || c.Is("ABORT")
}

// Commands divides a text into statements as PostgreSQL does, with standard_conforming_strings at its default.
func Commands(text string) iter.Seq[Command] {
	return func(yield func(Command) bool) {
		var c Command
		var tokens int
		var inBody bool // of a function, between BEGIN ATOMIC and END
		several := strings.Contains(text, ";")
		for previous := ""; several || tokens < len(c); {
			var token string
			if token, text = nextToken(text); token == "" {
				break
			}
			opensBody := c.Is("CREATE") && strings.EqualFold(previous, "BEGIN") && strings.EqualFold(token, "ATOMIC")
			switch {
			case token == ";" || opensBody:
				if !yield(c) {
					return
				}
				c, tokens = Command{}, 0
				inBody = inBody || opensBody
			case inBody && tokens == 0 && strings.EqualFold(token, "END"):
				inBody = false
			case tokens < len(c):
				c[tokens] = token
				tokens++
			}
			previous = token
		}
		yield(c)
	}
}

// nextToken skips spaces and comments. The token is empty at the end of the text.
func nextToken(text string) (token, rest string) {
	for {
		text = strings.TrimLeft(text, " \t\n\r\f\v")
		switch {
		case text == "":
			return "", ""
		case strings.HasPrefix(text, "--"):
			text = strings.TrimLeftFunc(text, func(r rune) bool { return r != '\n' && r != '\r' })
		case strings.HasPrefix(text, "/*"):
			text = afterComment(text)
		default:
			n := tokenLength(text)
			return text[:n], text[n:]
		}
	}
}

// afterComment skips a comment, which may have others inside it.
func afterComment(text string) string {
	for depth := 0; len(text) >= 2; {
		switch text[:2] {
		case "/*":
			depth++
			text = text[2:]
		case "*/":
			if depth--; depth == 0 {
				return text[2:]
			}
			text = text[2:]
		default:
			text = text[1:]
		}
	}
	return ""
}

var (
	// escapedString is E'...', in which a backslash escapes. It goes on in a string on the next line.
	escapedString = regexp.MustCompile(`(?s)^[eE]'(?:[^'\\]|\\.|''|'(?:[ \t\f\v]|--[^\n\r]*)*[\n\r](?:\s|--[^\n\r]*[\n\r])*')*'`)
	dollarQuote   = regexp.MustCompile(`^\$(?:[A-Za-z_[:^ascii:]][\w[:^ascii:]]*)?\$`)
)

func tokenLength(text string) int {
	quote := ""
	switch {
	case text[0] == '\'', text[0] == '"': // A doubled quote reads as two tokens, which does no harm.
		quote = text[:1]
	case text[0] == '$':
		quote = dollarQuote.FindString(text)
	case strings.HasPrefix(text, "E'"), strings.HasPrefix(text, "e'"):
		return max(len(escapedString.FindString(text)), 1)
	case isLetter(text[0]):
		n := 1
		for n < len(text) && (isLetter(text[n]) || text[n] == '$' || '0' <= text[n] && text[n] <= '9') {
			n++
		}
		return n
	}
	if quote == "" {
		return 1
	}
	_, rest, _ := strings.Cut(text[len(quote):], quote)
	return len(text) - len(rest)
}

func isLetter(b byte) bool {
	return 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || b == '_' || b >= 0x80
}
