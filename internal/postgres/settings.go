package postgres

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/lib/pq"
)

// settings are values for the server's parameters, by name.
type settings map[string]string

func serverTimeouts(timeout time.Duration) settings {
	return settings{
		"statement_timeout":                   milliseconds(timeout + serverGrace),
		"idle_in_transaction_session_timeout": milliseconds(timeout + serverGrace),
		// This is below the caller's timeout, so that a lock wait is never taken for a slow handler.
		"lock_timeout": milliseconds(min(timeout/2, maxLockWait)),
	}
}

func milliseconds(d time.Duration) string { return strconv.FormatInt(max(d.Milliseconds(), 1), 10) }

// statements returns SQL that makes the settings. set is SET or SET LOCAL.
// They are in the order of their names, so those of Citus come before the ones that it must pass on.
func (s settings) statements(set string) (statements []string) {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		value := s[name]
		literal := pq.QuoteLiteral(value)
		if name == "search_path" {
			literal = schemaList(value)
		}
		statements = append(statements, fmt.Sprintf("%s %s = %s;", set, pq.QuoteIdentifier(name), literal))
	}
	return statements
}

// script joins what [settings.statements] returns.
func script(statements []string) string { return strings.Join(statements, "") }

var schemaName = regexp.MustCompile(`"((?:[^"]|"")*)"|[^,\s]+`)

// schemaList quotes each name of a search path by itself, since SET takes one literal for one name.
func schemaList(path string) string {
	var names []string
	for _, match := range schemaName.FindAllStringSubmatch(path, -1) {
		name := strings.ToLower(match[0])
		if strings.HasPrefix(name, `"`) {
			name = strings.ReplaceAll(match[1], `""`, `"`)
		}
		names = append(names, pq.QuoteLiteral(name))
	}
	if names == nil {
		return "''"
	}
	return strings.Join(names, ", ")
}
