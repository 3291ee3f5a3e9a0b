package app_test

import (
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t testing.TB, path string) string {
	text, err := os.ReadFile("../" + path)
	require.NoError(t, err)
	return string(text)
}

func TestTheConfigurationPageListsEverySettingWithItsDefault(t *testing.T) {
	t.Parallel()
	help := shell{t, []string{"COLUMNS=1000", asImporter}}.run("", "dev", "--help")
	settings, documented := map[string]string{}, map[string]string{}
	for _, flag := range regexp.MustCompile(`--[a-z-]+(?:="?([^"\s]*))?.*\(\$(\w+)\)`).FindAllStringSubmatch(help, -1) {
		if settings[flag[2]] = flag[1]; regexp.MustCompile(`^[A-Z]+(,\.\.\.)?$`).MatchString(flag[1]) { // a placeholder
			settings[flag[2]] = ""
		}
	}
	for _, row := range regexp.MustCompile("(?m)^\\| `([A-Z_]+)` \\| (?:`(.*?)`)?").FindAllStringSubmatch(read(t, "docs/configuration.md"), -1) {
		documented[row[1]] = row[2]
	}
	require.Contains(t, settings, "BROKER_URL")
	delete(settings, "TEST_GREETING")
	assert.Subset(t, documented, settings) // The page may list the modules' settings too.
	for _, line := range regexp.MustCompile(`(?m)^#? ?([A-Z_]+)=`).FindAllStringSubmatch(read(t, ".env.example"), -1) {
		assert.Contains(t, documented, line[1])
	}
}

// allTests returns the source of every test.
func allTests(t *testing.T) string {
	var source strings.Builder
	require.NoError(t, fs.WalkDir(os.DirFS(".."), ".", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, "_test.go") {
			source.WriteString(read(t, path))
		}
		return err
	}))
	return source.String()
}

func TestTheCodeInTheDocsIsCodeThatATestRuns(t *testing.T) {
	t.Parallel()
	words := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	source := words(allTests(t))
	pages, err := fs.Glob(os.DirFS(".."), "docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	for _, page := range pages {
		if slices.Contains([]string{"docs/tutorial.md", "docs/services.md", "docs/extras.md", "docs/adopting.md"}, page) { // Each has a test of its own, as the README does.
			continue
		}
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, page), -1) {
			assert.True(t, strings.Contains(source, words(block[1])), "%s:\n%s", page, block[1])
		}
	}
}

func TestEveryTestThatTheGuaranteesNameExists(t *testing.T) {
	t.Parallel()
	source := allTests(t)
	names := regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(read(t, "docs/guarantees.md"), -1)
	require.NotEmpty(t, names)
	for _, name := range names {
		assert.True(t, strings.Contains(source, "func "+name[1]+"("), name[1])
	}
}

func TestComposePassesTheSettingsOn(t *testing.T) {
	t.Parallel()
	assert.Contains(t, read(t, "docker-compose.yml"), "env_file: [{ path: .env,")
}

// followDocs runs the shell blocks under some headings of a page, in an empty folder, and returns what they print.
func (s shell) followDocs(page string, headings ...string) string {
	s.t.Helper()
	var script string
	for _, heading := range headings {
		section := regexp.MustCompile(`(?ms)^#+ ` + regexp.QuoteMeta(heading) + `\n(.*?)(^#+ |\z)`).FindStringSubmatch(read(s.t, "docs/"+page))
		require.NotNil(s.t, section, heading)
		blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section[1], -1)
		require.NotEmpty(s.t, blocks, heading)
		for _, block := range blocks {
			script += block[1]
		}
	}
	program := s.command()
	cmd := exec.CommandContext(s.t.Context(), "bash", "-euc", `millrace() { "$0" "$@"; }`+"\n"+script, program.Path)
	cmd.Env, cmd.Dir = program.Env, s.t.TempDir()
	return string(mustRun(s.t, cmd))
}
