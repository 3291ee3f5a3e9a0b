package app_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func TestTheStepsForAContractNeedNoServer(t *testing.T) {
	t.Parallel()
	s := shell{t, []string{"TOPIC_FORMATS=orders=confluent"}}
	assert.Equal(t, "ok    asyncapi.json: an earlier document of millrace\nok    openapi.json: an earlier document of millrace\n",
		s.followDocs("contracts.md", "Contracts", "Check a change, or another service"))

	document := s.run("", "contract")
	assert.Equal(t, document, s.with("TOPIC_PREFIX=staging-").run("", "contract"))
	earlier, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(document, `"reason"`, `"why"`))
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "saved by PowerShell.json")
	require.NoError(t, os.WriteFile(path, []byte(earlier), 0o600))
	assert.Contains(t, s.fail("", "contract", "check", path), "topic payments, type PaymentDeclined, field why: it is gone, or renamed")
	assert.Contains(t, s.with("SERVICE_NAME=other").run(document, "contract", "check", "-"), "types sent to millrace: 3, and read from it: 3")
	assert.Contains(t, s.fail("", "contract", "check", "missing.json"), "missing.json: no such file")
	assert.Contains(t, s.with("TOPIC_FORMATS=orders=avro").fail("", "contract"), `there is no format "avro"`)
}
