package operator_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/console"
	"example.com/millrace/app/erase"
	"example.com/millrace/app/history"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/kafka"
)

type Joined struct {
	Email string `json:"email"`
}

func (Joined) Validate() error { return nil }

// members is a service on Kafka that links no other broker, and no extra that it is not given.
type members struct {
	*service.Service
	t       *testing.T
	db      *sql.DB
	failing atomic.Bool
}

func newMembers(t *testing.T, config service.Config) *members {
	m := &members{t: t}
	_, m.db = testenv.Database(t)
	testenv.Exec(t, m.db, `CREATE TABLE members (email text)`)
	join := handlers.Plain("members.list", "members", func(ctx context.Context, tx *handlers.Tx, e Joined) error {
		if m.failing.Load() {
			return handlers.Permanent(errors.New("the provider said 503"))
		}
		_, err := tx.ExecContext(ctx, `INSERT INTO members VALUES ($1)`, e.Email)
		return err
	}).With(handlers.Options{Reset: func(ctx context.Context, tx *handlers.Tx) error {
		_, err := tx.ExecContext(ctx, `DELETE FROM members`)
		return err
	}})
	config.Name, config.DB, config.Log = testenv.Name(), m.db, slog.New(slog.DiscardHandler)
	config.BrokerURL, config.TopicPrefix = testenv.URL(t, "kafka"), config.Name+"."
	config.Modules = append(config.Modules, handlers.Module{Name: "members", Consumers: []handlers.Consumer{join}})
	var err error
	m.Service, err = service.New(config)
	require.NoError(t, err)
	require.NoError(t, m.Migrate(t.Context()))
	ended := make(chan error)
	go func() { ended <- m.Run(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, testenv.Receive(t, ended)) })
	testenv.Receive(t, m.Started())
	return m
}

func (m *members) join(emails ...string) {
	tx, err := m.db.Begin()
	require.NoError(m.t, err)
	for i, email := range emails {
		require.NoError(m.t, m.Emit(m.t.Context(), tx, "members", fmt.Sprint(i), Joined{email}))
	}
	require.NoError(m.t, tx.Commit())
}

func (m *members) await(emails string) {
	m.t.Helper()
	testenv.AwaitValue(m.t, m.db, emails, `SELECT coalesce(string_agg(email, ' ' ORDER BY email), '') FROM members`)
}

func TestAnOwnerClearsDeadLettersFromGo(t *testing.T) {
	t.Parallel()
	m := newMembers(t, service.Config{})
	ctx, svc := t.Context(), m.Service
	m.failing.Store(true)
	m.join("ada@example.com")
	testenv.AwaitValue(t, m.db, 1, `SELECT count(*) FROM millrace_dead_letters`)

	op := operator.New(svc)
	letters, err := op.DeadLetters(ctx, operator.Filter{Cause: "said 503"})

	require.NoError(t, err)
	require.Len(t, letters, 1)
	_, err = op.Replay(ctx, letters[0].ID, false)
	require.ErrorIs(t, err, operator.ErrStillParked)
	m.failing.Store(false)
	replay, err := op.Replay(ctx, letters[0].ID, false)
	require.NoError(t, err)
	assert.Equal(t, "applied", replay.Result)
	m.await("ada@example.com")
	_, err = op.Discard(ctx, letters[0].ID)
	require.ErrorIs(t, err, operator.ErrNoLetter)

	found, err := op.Lookup(ctx, "nothing has this id")
	require.NoError(t, err)
	assert.Empty(t, found.Story())
	_, err = erase.New(op).Search(ctx, erase.Request{Text: "ada@example.com"})
	require.ErrorContains(t, err, "add erase.Module()")

	action, err := history.New(op).Rebuild(ctx, history.Rebuild{Consumer: "members.list"})

	require.NoError(t, err)
	assert.Equal(t, "1 applied", action.Result)
	action, err = history.New(op).Reprocess(ctx, history.Reprocess{Consumer: "members.list"})
	require.NoError(t, err)
	assert.Equal(t, "0 applied, 1 applied already", action.Result)
}

func TestAReplayIsCountedInAServiceThatIsNotRunning(t *testing.T) {
	t.Parallel()
	m := newMembers(t, service.Config{})
	m.failing.Store(true)
	m.join("ada@example.com")
	testenv.AwaitValue(t, m.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	m.failing.Store(false)
	config := m.Parts().Config
	config.Metrics = nil
	command, err := service.New(config)
	require.NoError(t, err)
	defer command.Close()

	op := operator.New(command)
	_, err = op.Replay(t.Context(), 1, false)
	require.NoError(t, err)
	status, err := op.Status(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, status.Consumers[0].Applied)
}

func TestAnOwnerErasesATextFromGo(t *testing.T) {
	t.Parallel()
	m := newMembers(t, service.Config{Modules: []handlers.Module{erase.Module()}})
	ctx, op := t.Context(), operator.New(m.Service)
	m.join("ada@example.com", "bob@example.com")
	m.await("ada@example.com bob@example.com")

	eraser := erase.New(op)
	found, err := eraser.Search(ctx, erase.Request{Text: "ada@example.com"})
	if err == nil {
		err = eraser.Erase(ctx, found)
	}

	require.NoError(t, err)
	assert.False(t, found.Has(erase.NotSearched))
	_, err = history.New(op).Rebuild(ctx, history.Rebuild{Consumer: "members.list", WithoutErased: true})
	require.NoError(t, err)
	m.await("bob@example.com")
}

func TestTwoServicesShareARegistryForTheirGauges(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewPedanticRegistry()
	want := map[string]float64{}
	for letters := range 2 {
		m := newMembers(t, service.Config{Metrics: registry})
		operator.New(m.Service)
		operator.New(m.Service)
		testenv.Exec(t, m.db, `INSERT INTO millrace_dead_letters (consumer, reason) SELECT 'members.list', '' WHERE $1 > 0`, letters)
		want[m.Parts().Config.Name] = float64(letters)
	}
	families, err := registry.Gather()
	require.NoError(t, err)
	got := map[string]float64{}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if family.GetName() == "millrace_dead_letters" {
				got[series.GetLabel()[1].GetValue()] = series.GetGauge().GetValue()
			}
		}
	}
	assert.Equal(t, want, got)
}

func TestTheActivityKeepsAnHourOfCountsAndTheLatestNotes(t *testing.T) {
	t.Parallel()
	m := newMembers(t, service.Config{})
	testenv.Exec(t, m.db, `
		UPDATE millrace_consumer_activity SET at = now() - interval '2 days' WHERE id = 0;
		INSERT INTO millrace_consumer_activity (at, consumer, outcome, count, names)
		SELECT now() - interval '1 day', 'members.list', 'retried', n % 2, ARRAY['e' || n] FROM generate_series(1, 40010) n;
		INSERT INTO millrace_consumer_activity (at, consumer, outcome, count, types)
		SELECT now() - n * interval '1 second', 'members.list', 'ignored', 2, ARRAY['T' || n + 10, 'T11'] FROM generate_series(1, 30) n;
		INSERT INTO millrace_timers (name, due_at, topic, headers, payload) VALUES ('reminder', now(), 'other', '', '')`)
	testenv.AwaitValue(t, m.db, 20_001, `SELECT count(*) FROM millrace_consumer_activity WHERE count = 0 AND id > 0`)
	assert.Equal(t, 30, testenv.Value[int](t, m.db, `SELECT count(*) FROM millrace_consumer_activity WHERE count > 0`))

	op := operator.New(m.Service)
	for name, notes := range map[string]int{"e10": 0, "e12": 1, "reminder": 1} {
		found, err := op.Lookup(t.Context(), name)
		require.NoError(t, err)
		assert.Len(t, found.Notes, notes, name)
	}
	status, err := op.Status(t.Context())
	require.NoError(t, err)
	types := status.Consumers[0].IgnoredTypes
	require.Len(t, types, 20)
	assert.Equal(t, []any{int64(60), "T11", "T30"}, []any{status.Consumers[0].Ignored, types[0], types[19]})
	assert.Nil(t, status.CountsSince)
}

func TestAnOwnerCanNameEveryTypeOfTheExtras(t *testing.T) {
	seen := map[reflect.Type]bool{reflect.TypeFor[*service.Service](): true}
	var check func(typ reflect.Type, where string)
	check = func(typ reflect.Type, where string) {
		if seen[typ] || typ.PkgPath() != "" && !strings.HasPrefix(typ.PkgPath(), "example.com/millrace") {
			return
		}
		seen[typ] = true
		assert.NotContains(t, typ.PkgPath(), "/internal/", "%s has the type %s", where, typ)
		for method := range typ.Methods() {
			check(method.Type, typ.String()+"."+method.Name)
		}
		switch typ.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			check(typ.Elem(), where)
		case reflect.Func:
			for _, part := range slices.AppendSeq(slices.Collect(typ.Ins()), typ.Outs()) {
				check(part, where)
			}
		case reflect.Struct:
			for _, field := range reflect.VisibleFields(typ) {
				if field.IsExported() {
					check(field.Type, typ.String()+"."+field.Name)
				}
			}
		}
	}
	check(reflect.TypeOf(history.New), "history.New")
	check(reflect.TypeOf(erase.New), "erase.New")
	check(reflect.TypeOf(console.New), "console.New")
	assert.Contains(t, seen, reflect.TypeFor[operator.Backlog]())
}

func TestEachExtraIsLinkedOnlyIfItIsNamed(t *testing.T) {
	t.Parallel()
	extras := []string{"console", "erase", "history"}
	for _, named := range append(extras, "operator") {
		linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../"+named).Output()
		require.NoError(t, err)
		for _, extra := range extras {
			assert.Equal(t, extra == named, strings.Contains(string(linked), "millrace/app/"+extra+"\n"), "whether %s links %s", named, extra)
		}
	}
}
