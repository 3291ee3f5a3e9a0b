package app_test

import (
	"bytes"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t *testing.T, path string) string {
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

func TestEveryTestThatTheGuaranteesNameExists(t *testing.T) {
	t.Parallel()
	var source []byte
	require.NoError(t, fs.WalkDir(os.DirFS(".."), ".", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, "_test.go") {
			source = append(source, read(t, path)...)
		}
		return err
	}))
	names := regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(read(t, "docs/guarantees.md"), -1)
	require.NotEmpty(t, names)
	for _, name := range names {
		assert.True(t, bytes.Contains(source, []byte("func "+name[1]+"(")), name[1])
	}
}

func TestComposePassesTheSettingsOn(t *testing.T) {
	t.Parallel()
	assert.Contains(t, read(t, "docker-compose.yml"), "env_file: [{ path: .env,")
}

func TestAnAlertFiresWhenNoReplicaAnswers(t *testing.T) {
	t.Parallel()
	assert.Regexp(t, `expr: absent\(\w+_dependency_up\)`, read(t, "docs/alerts.yml"))
}
