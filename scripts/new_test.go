package scripts_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

// tryDev starts dev, and runs what it suggests until that prints the pattern, and then once more.
func (f folder) tryDev(name, pattern string) {
	f.t.Helper()
	f.run("go build")
	dev := f.start("./" + name + " dev")
	f.await("cat "+dev.log, `Try these.*\n\n(.+\n)+\n`)
	printed := f.run("cat " + dev.log)
	assert.Contains(f.t, printed, `"service":"`+name+`"`)
	suggested := strings.Join(regexp.MustCompile(`(?m)^  .*`).FindAllString(printed, -1), "\n")
	suggested = strings.ReplaceAll(suggested, "go run .", "./"+name) // Each go run would link it again.
	f.await(suggested, pattern)
	assert.Regexp(f.t, pattern, f.run(suggested))
	f.await("curl "+dev.admin+"/metrics", `\nmillrace_messages_total`)
	assert.Empty(f.t, f.run("git status --porcelain"))
}

const oneNote = `(?s)applied +notes.add.*\[\{"id":"note_\w+","text":"hello"\}\]`

func TestABareServiceIsSmallRunsAndTakesItsReadmesHandler(t *testing.T) {
	f := newFolder(t)
	assert.Contains(t, f.run(`millrace/scripts/new.sh --bare example.com/Acme/order-desk/v2 "my service"`), "go run . dev")
	f = f.in("my service")
	assert.Less(t, strings.Count(f.run(`git ls-files '*.go' ':!third_party' | xargs cat`), "\n"), 250)
	f.run(`git ls-files third_party/millrace | while read -r file; do cmp "$file" "../${file#*/}"; done`)
	assert.NotRegexp(t, `internal/demo/|handlers/payments/|app/\w+_test.go`, f.run("git ls-files"))
	f.tryDev("order-desk", oneNote)

	steps := blocks(f.read("README.md"))
	require.Len(t, steps, 4)
	f.write("handlers/notes/tag.go", `package notes; import ("context"; "example.com/millrace/handlers")`+"\n"+steps[0])
	f.edit("handlers/notes/notes.go", "[]handlers.Consumer{",
		"[]handlers.Consumer{\n"+regexp.MustCompile("handlers.Plain[^`]*").FindString(f.read("README.md")))
	f.write("handlers/notes/migrations/002_tags.sql", steps[1])
	f.write("handlers/notes/tag_test.go",
		`package notes; import ("testing"; "github.com/stretchr/testify/assert"; "example.com/millrace/handlers/handlertest")`+"\n"+steps[2])
	assert.Contains(t, f.fail("go test ."), "asyncapi.json is out of date")
	assert.Contains(t, f.run("go run . contract > asyncapi.json && go fmt ./... && .ci/run -v"), "--- PASS: TestATagIsAddedOnce")

	f.run("gofmt -w -r 'NoteKept -> NoteSaved' handlers")
	assert.Contains(t, f.fail("go test ."), "topic notes, type NoteKept: it is no longer sent")
}

func TestAServiceTakesTheCoreFromAGitHost(t *testing.T) {
	f := newFolder(t)
	host := testenv.Name() + ".test" // Git finds it in a folder.
	f.run(`
		mkdir core
		(cd millrace && git ls-files -z --cached --others --exclude-standard | tar -cf - --null -T -) | tar -xf - -C core
		cd core && git init -q && git add -A && git commit -q -m Core && git tag v1.0.0
		git config --global "url.file://$PWD.insteadOf" https://` + host + `/millrace`)
	downloads := strings.TrimSpace(f.run("go env GOMODCACHE"))
	t.Cleanup(func() {
		assert.NoError(t, os.RemoveAll(filepath.Join(downloads, host)))
		assert.NoError(t, os.RemoveAll(filepath.Join(downloads, "cache", "download", host)))
	})
	f = f.with("GOPRIVATE="+host, "GOFLAGS=-modcacherw "+strings.TrimSpace(f.run("go env GOFLAGS")))

	assert.Contains(t, f.fail("millrace/scripts/new.sh --core "+host+"/millrace.git@v1.9.9 billing billing"), "could not get the core")
	f.run("millrace/scripts/new.sh --bare --core " + host + "/millrace.git@v1.0.0 billing billing")
	assert.Contains(t, f.fail("millrace/scripts/update.sh billing"), "change the version")
	f = f.in("billing")
	assert.NoDirExists(t, f.in("third_party").path)
	f.run(".ci/run")
	f.tryDev("billing", oneNote)
}

func TestAServiceOwnsTheSample(t *testing.T) {
	f := newFolder(t)
	f.run("millrace/scripts/new.sh example.com/acme/shop shop")
	f = f.in("shop")
	assert.Contains(t, f.run(".ci/run"), "ok  \texample.com/acme/shop/handlers/payments")
	f.tryDev("shop", `"balance":7500`)
	f.write("handlers/payments/unique_test.go", `package payments_test
		import ("testing"; "example.com/acme/shop/handlers/payments"; "example.com/millrace/handlers/handlertest")
		func TestTwice(t *testing.T) {
			handlertest.New(t, payments.Module("")).Int("INSERT INTO payments VALUES ('o', 'a', 1, 'charged'), ('o', 'b', 1, 'charged') RETURNING 1")
		}`)
	assert.Contains(t, f.fail("go test ./handlers/payments -run TestTwice"), "payments_order_id_key")
	assert.Contains(t, f.fail("RECEIPT_URL=nowhere ./shop migrate"), "RECEIPT_URL must be a URL")
}

func TestTwoServicesShareTheirEventsAndATest(t *testing.T) {
	f := newFolder(t)
	assert.Contains(t, f.run(`
		millrace/scripts/new.sh --bare example.com/acme/shop shop
		millrace/scripts/new.sh --bare example.com/acme/billing billing
		cp -R millrace/scripts/testdata/purchase/. .
		(cd events && go mod init example.com/acme/events)
		cd shop
		for other in events billing; do
			go mod edit -require example.com/acme/$other@v0.0.0 -replace example.com/acme/$other=../$other
		done
		go test -v ./handlers/cart`), "--- PASS: TestAPurchaseGoesThroughBothServices")
}

func TestNewRefusesBadArgumentsAndLeavesNothing(t *testing.T) {
	f := newFolder(t)
	for arguments, cause := range map[string]string{
		"": "usage", "billing": "usage", "--with tests billing refused": "usage", "billing --bare": "usage",
		"--core": "like github.com", "--core github.com/acme/millrace billing refused": "like github.com",
		"'' refused": "not a usable", "'two words' refused": "not a usable", "https://example.com/a refused": "not a usable",
		"example.com/a/ refused": "not a usable", "example.com/9lives refused": "not a usable", "fmt refused": "not a usable",
		"example.com/handlers refused": "is taken", "example.com/millrace refused": "the core's module path",
		"billing millrace": "not an empty folder",
	} {
		assert.Contains(t, f.fail("millrace/scripts/new.sh "+arguments), cause, arguments)
	}
	assert.Equal(t, "gitconfig\nmillrace\n", f.run("ls"))
}

func TestThisRepositoryIsTheSampleWithTheDemo(t *testing.T) {
	help := newFolder(t).in("millrace").run("go run . --help")
	for _, word := range []string{"demo chaos", "$RECEIPT_URL", "$CARRIER_URL"} {
		assert.Contains(t, help, word)
	}
}

func TestTheReadmesServiceIsWhole(t *testing.T) {
	f := newFolder(t)
	code := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(f.read("millrace/README.md"), -1)
	require.Len(t, code, 1)
	f.run("millrace/scripts/new.sh --bare example.com/acme/billing billing && mkdir billing/migrations")
	f = f.in("billing")
	f.write("main.go", `package main; import ("context"; "embed"; "example.com/millrace/app"; "example.com/millrace/handlers")`+"\n"+code[0][1])
	f.write("migrations/001_accounts.sql", "-- +goose Up\nCREATE TABLE accounts (customer text);")
	f.run("go build")
	url, db := testenv.Database(t)
	f = f.with("DATABASE_URL="+url, "BROKER_URL=sql://")
	f.start("./billing serve")
	f.await(`echo '{"eventId":"1","type":"Subscribed","customer":"c"}' | ./billing publish subscriptions && ./billing lookup 1`, "applied +accounts.open")
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM accounts`)
}
