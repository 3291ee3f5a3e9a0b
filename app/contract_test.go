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
	assert.Regexp(t, `^ok    asyncapi.json: an earlier document of millrace; messages compared: [1-9]\d*, and fields: [1-9]\d*\n`+
		`ok    openapi.json: an earlier document of millrace; requests and answers compared: [1-9].*\nnote  not checked: what Validate .*\n$`,
		s.followDocs("contracts.md", "Contracts", "Check a change, or another service"))

	document := s.run("", "contract")
	assert.Equal(t, document, s.with("TOPIC_PREFIX=staging-").run("", "contract"))
	earlier, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(document, `"reason"`, `"why"`))
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "saved by PowerShell.json")
	require.NoError(t, os.WriteFile(path, []byte(earlier), 0o600))
	assert.Contains(t, s.fail("", "contract", "check", path), "topic payments, type PaymentDeclined, field why: it is gone, or renamed")
	assert.Contains(t, s.with("SERVICE_NAME=other").run(document, "contract", "check", "-"), "types sent to millrace: 4, and read from it: 4")
	assert.Contains(t, s.fail("", "contract", "check", "missing.json"), "missing.json: no such file")
	assert.Contains(t, s.with("TOPIC_FORMATS=orders=avro").fail("", "contract"), `there is no format "avro"`)
}

func TestAnotherToolsContractIsComparedOrFails(t *testing.T) {
	t.Parallel()
	s := shell{t: t}
	folder := t.TempDir()
	save := func(name, text string) string {
		path := filepath.Join(folder, name)
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	const bank = `
asyncapi: 2.6.0
info: {title: bank}
channels:
  wallets:
    subscribe:
      message: {name: WalletCredited, payload: {$ref: credit.yaml}}
`
	const credit = "{type: object, required: [walletId, amount], properties: {walletId: {type: string}, amount: {type: integer}}}"
	path := save("bank.yaml", bank)
	assert.Contains(t, s.fail("", "contract", "check", path), "credit.yaml: no such file")
	save("credit.yaml", credit)
	assert.Contains(t, s.run("", "contract", "check", path), "ok    "+path+": types sent to bank: 0, and read from it: 1; fields compared: 2")
	save("credit.yaml", strings.Replace(credit, "integer", "number", 1))
	assert.Contains(t, s.fail("", "contract", "check", path), "field amount: bank sends number, and millrace reads integer")
	save("bank.yaml", strings.Replace(bank, "wallets", "accounts", 1))
	assert.Contains(t, s.fail("", "contract", "check", path), "millrace reads it, but bank sends it to the topic accounts")
	assert.Contains(t, s.fail("a: [", "contract", "check", "-"), "the standard input: it is neither JSON nor YAML: line 1")
}
