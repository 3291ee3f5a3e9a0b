package scripts_test

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

func TestAnExtraInAnotherModuleAddsATableACommandAndAPage(t *testing.T) {
	f := newFolder(t)
	files := regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(f.read("millrace/docs/extras.md"), -1)
	require.Len(t, files, 2)
	f.run(`
		millrace/scripts/new.sh --bare example.com/acme/billing billing
		mkdir -p handover/migrations
		(cd handover && go mod init example.org/handover)`)
	f.write("handover/migrations/001_handover.sql", files[0][1])
	f.write("handover/handover.go", files[1][1])

	url, _ := testenv.Database(t)
	f = f.in("billing").with("DATABASE_URL="+url, "BROKER_URL=sql://")
	f.write("main.go", `package main
		import ("example.com/millrace/app"; "example.com/millrace/handlers"; "example.org/handover")
		func main() { app.Run(app.Config{Name: "billing", Modules: []handlers.Module{handover.Module()}}) }`)
	f.run("go mod edit -require example.org/handover@v0.0.0 -replace example.org/handover=../handover && go build")
	assert.Empty(t, f.run("git status --porcelain third_party"), "the core is not edited")
	assert.Contains(t, f.run("./billing --help"), "Leave a note for the next person.")
	assert.Contains(t, f.fail("DATABASE_URL= ./billing handover hello"), "DATABASE_URL is not set")
	assert.Contains(t, f.fail("./billing handover hello"), "run migrate")

	server := f.start("./billing serve")
	f.await("curl "+server.api+"/readyz", "ok")
	f.run(`./billing handover "<b>Refunds</b> are paused"`)
	assert.Regexp(t, `<a href="[^"]*handover"[^>]*>Handover</a>`, f.run("curl "+server.admin))
	assert.Contains(t, f.run("curl -L "+server.admin+"/pages/handover"), "<p>&lt;b&gt;Refunds&lt;/b&gt; are paused</p>")
}
