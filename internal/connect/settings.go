package connect

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/lib/pq"
)

// settings are values for the server's parameters, by name.
type settings map[string]string

// script returns SQL that makes the settings. set is SET or SET LOCAL.
func (s settings) script(set string) string {
	var script strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s)) {
		literal := pq.QuoteLiteral(s[name])
		if name == "search_path" {
			literal = schemaList(s[name])
		}
		fmt.Fprintf(&script, "%s %s = %s;", set, pq.QuoteIdentifier(name), literal)
	}
	return script.String()
}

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
