package app_test

import (
	"cmp"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryLinkInTheDocsLeadsToAFileAndItsHeading(t *testing.T) {
	t.Parallel()
	pages, err := fs.Glob(os.DirFS(".."), "docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	for _, page := range append(pages, "README.md", "CHANGELOG.md") {
		prose := regexp.MustCompile("(?s)```.*?```|`[^`]*`").ReplaceAllString(read(t, page), "") // A generic call looks like a link.
		for _, link := range regexp.MustCompile(`\]\(([^):"#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(prose, -1) {
			file := path.Join(path.Dir(page), cmp.Or(link[1], path.Base(page)))
			if _, err := os.Stat("../" + file); assert.NoError(t, err, page) && link[2] != "" {
				assert.Contains(t, anchors(read(t, file)), link[2], "%s links to %s", page, file)
			}
		}
	}
}

func anchors(page string) (names []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		name := strings.ReplaceAll(strings.ToLower(heading[1]), " ", "-")
		names = append(names, regexp.MustCompile(`[^a-z0-9_-]`).ReplaceAllString(name, ""))
	}
	return names
}
