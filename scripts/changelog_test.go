package scripts_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

func TestAServiceMadeAt500f22bPassesItsTestsUnchanged(t *testing.T) {
	t.Parallel()
	for kind, option := range map[string]string{"bare": "--bare", "sample": ""} {
		t.Run(kind, func(t *testing.T) {
			f := newFolder(t)
			testenv.Unpack(t, "500f22b", f.in("released").path)
			f.run("released/scripts/new.sh " + option + " example.com/acme/shop shop && millrace/scripts/update.sh shop")
			f = f.in("shop")
			assert.Empty(t, f.run("git diff --name-only $(git rev-list --max-parents=0 HEAD) -- '*.go' '*.sql' '*.json' ':!third_party'"))
			assert.Contains(t, f.run("go test ./..."), "ok  \texample.com/acme/shop/handlers/")
		})
	}
}

func TestAServiceMadeAt8a5f431FollowsTheChangelog(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"bare", "sample"} {
		t.Run(kind, func(t *testing.T) {
			name := testenv.Name()
			f := makeOldService(newFolder(t), name, kind == "bare")
			f.run("go build -o ../old")
			followTheChangelog(f, name, kind == "bare")
			assert.Contains(t, f.run("../millrace/scripts/update.sh ."), "Replaced")
			assert.Empty(t, f.run("git status --porcelain && git ls-files app docs idempotency internal postgres pubsub scripts"))
			f.run("go build -o ../new")
			if kind == "sample" {
				f = f.with("TOPIC_PREFIX=" + name + "-")
			}
			for _, broker := range []string{"apache-kafka", "rabbitmq", "sql"} {
				t.Run(broker, func(t *testing.T) {
					t.Parallel()
					finishTheOldWork(folder{t, f.in("..").path, f.env}.with("BROKER_URL="+testenv.URL(t, broker)), name)
				})
			}
		})
	}
}

// makeOldService gives the service a module of its own, which has a setting.
func makeOldService(f folder, name string, bare bool) folder {
	testenv.Unpack(f.t, "8a5f431", f.in("released").path)
	module, option := "example.com/acme/"+name, ""
	if bare {
		option = "--bare"
	}
	f.run(fmt.Sprintf("released/scripts/new.sh %s %s service && cp -R millrace/scripts/testdata/invoices service/handlers/", option, module))
	f = f.in("service")
	f.edit("handlers/invoices/invoices.go", "MODULE", module)
	f.edit("handlers/invoices/invoices.go", "NAME", name)
	f.edit("app/modules.go", "import (", "import (\n\""+module+`/handlers/invoices"`)
	if bare {
		f.edit("app/modules.go", "struct{}", "struct {\n}")
		f.edit("app/modules.go", "func (moduleSettings)", "func (s moduleSettings)")
	}
	f.edit("app/modules.go", "struct {", "struct {\nCurrency string `env:\"CURRENCY\" default:\"EUR\"`")
	f.edit("app/modules.go", "return []handlers.Module{", "return []handlers.Module{\ninvoices.Module(s.Currency),")
	f.run("git add -A && git commit -q -m Invoices")
	return f
}

func followTheChangelog(f folder, name string, bare bool) {
	_, section, _ := strings.Cut(f.read("../millrace/CHANGELOG.md"), "## From a service made at 8a5f431\n")
	section, _, _ = strings.Cut(section, "\n## ")
	steps := blocks(section)
	require.Len(f.t, steps, 6)
	const takeTheSample, listTheModules = 3, 4

	assert.Contains(f.t, f.run("git show HEAD:app/app.go | grep 'config.Name ='"), `"`+name+`"`)
	program := strings.ReplaceAll(steps[listTheModules], "billing", name)
	if !bare {
		path := "\"example.com/acme/" + name + "/handlers/"
		program = strings.NewReplacer(
			path+`notes"`, path+`orders"; `+path+`payments"; `+path+`shipping"`,
			"notes.Module(),", "orders.Module(), payments.Configured(), shipping.Module(),").Replace(program)
	}
	steps[listTheModules] = "cat >main.go <<'END'\n" + program + "END\n"
	if bare {
		steps = slices.Delete(steps, takeTheSample, takeTheSample+1)
	}
	f.with("TMPDIR=" + f.in("..").path).run(strings.Join(steps, ""))
}

// finishTheOldWork runs the program old and then the program new, and neither has SERVICE_NAME set.
func finishTheOldWork(f folder, name string) {
	t := f.t
	url, db := testenv.Database(t)
	f = f.with("DATABASE_URL="+url, "CURRENCY=NOK")
	publish := func(program string, sales ...string) {
		var lines strings.Builder
		for _, sale := range sales {
			fmt.Fprintf(&lines, `{"eventId":%q,"type":"Sold","sale":%[1]q}`+"\n", sale)
		}
		f.with("LINES_OF_JSON=" + lines.String()).run(program + " publish " + name + `.sales --key-field sale <<<"$LINES_OF_JSON"`)
	}
	post := func(s server) string {
		return "curl -s " + s.api + `/sales -H 'Idempotency-Key: k' -d '{"sale":"unsent"}'`
	}
	const drained = `invoices.issue +0 .*\ninvoices.send +0 (?s:.*)outbox is empty`

	old := f.start("./old serve")
	f.await("curl -s -w '%{http_code}' "+old.api+"/readyz", "200$")
	testenv.Exec(t, db, `INSERT INTO obstacles VALUES ('waits', 'wait'), ('parked', 'park'), ('later', 'timer')`)
	publish("./old", "forgotten", "done", "waits", "parked", "later")
	testenv.AwaitValue(t, db, "2 sent, 1 waiting, 1 parked, 1 timer", `SELECT format('%s sent, %s waiting, %s parked, %s timer', count(*),
		(SELECT count(*) FROM waiting_messages), (SELECT count(*) FROM dead_letters), (SELECT count(*) FROM timers)) FROM sent`)
	f.await("./old status --json", `"invoices.issue"[^}]*"messages":0`)
	old.kill()
	publish("./old", "backlog")
	cutOff := f.with("BROKER_URL=kafka://" + embedded.FreeAddr()).start("./old serve")
	f.await(post(cutOff), "receipt_")
	answer := f.run(post(cutOff))
	cutOff.kill()
	require.Positive(t, testenv.Value[int](t, db, `SELECT count(*) FROM outbox`))
	// Without its marker, only the group's position keeps this sale from being applied again.
	require.Equal(t, 1, testenv.Value[int](t, db, `
		WITH pruned AS (DELETE FROM processed_messages WHERE message_id = 'forgotten' RETURNING 1) SELECT count(*) FROM pruned`))

	testenv.Exec(t, db, `DELETE FROM obstacles`)
	current := f.start("./new serve")
	f.await("curl -s -w '%{http_code}' "+current.api+"/readyz", "200$")
	f.run("./new dead-letters replay --consumer invoices.issue && ./new timers run later")
	testenv.AwaitValue(t, db, true, `SELECT count(*) >= 7 FROM sent`)
	publish("./new", "done", "waits", "parked", "later", "backlog")
	assert.Equal(t, answer, f.run(post(current)))
	f.await("./new status", drained)

	const all = "backlog done forgotten later parked unsent waits"
	assert.Equal(t, all, testenv.Value[string](t, db, `SELECT string_agg(sale, ' ' ORDER BY sale) FROM invoices WHERE currency = 'NOK'`))
	assert.Equal(t, all, testenv.Value[string](t, db, `SELECT string_agg(sale, ' ' ORDER BY sale) FROM sent`))
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_dead_letters`))
	f.await("curl -s "+current.admin+"/metrics", `\nmillrace_messages_total\{consumer="invoices.issue",outcome="duplicate"\} [1-9]`)
}
