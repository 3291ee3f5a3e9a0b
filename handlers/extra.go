package handlers

import (
	"context"
	"database/sql"
	"html/template"
	"net/http"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Command is added to the command line of app.Run.
type Command struct {
	Name, Help string

	// Grammar points to a struct whose fields are the command's flags, with the tags of github.com/alecthomas/kong.
	// Its method Run() error does the work. That may take a context.Context, which ends at Ctrl-C or SIGTERM,
	// the service's *sql.DB, and the *service.Service itself, which is not running.
	Grammar any
}

// Page is a page of the console, which gives it its layout, its login and a link in its navigation.
type Page struct {
	// Path is the last part of the page's address, such as "refunds".
	Path string

	// Title is its heading, and the text of its link.
	Title string

	// Render returns the page's content, for a GET or for a form's POST.
	// Make it with package html/template, so that stored text stays text.
	Render func(r *http.Request, db *sql.DB) (template.HTML, error)
}

// Hooks let a module take part in the work of the whole service, and not only in that of its own consumers.
// Each is optional. Those of several modules run in the modules' order.
type Hooks struct {
	// Start runs before a replica takes its first message. consumers are those that the replica runs.
	// It must return promptly, and what it starts must not hold a connection while idle.
	// stop is called once the replica has drained.
	Start func(ctx context.Context, db *sql.DB, consumers []string) (stop func())

	// BeforeSubscribe runs each time that a consumer is about to subscribe to a broker, so also after an outage.
	// While it fails the consumer takes nothing from that broker, and shows the error as its problem.
	BeforeSubscribe func(ctx context.Context, s Subscription) error

	// AfterBegin runs first in each of the service's transactions, and BeforeCommit last in each that may write.
	// An error rolls the transaction back.
	AfterBegin, BeforeCommit func(ctx context.Context, tx SQL) error

	// AfterEmit runs in an owner's own transaction, which the two above never see, when Service.Emit has added an event to it.
	AfterEmit func(ctx context.Context, tx Execer) error

	// AwaitCommits is for a database in which one part of a transaction can be seen before the rest. It returns once
	// all that has committed can be read. It is asked before a duplicate is acked, and before an event is published.
	AwaitCommits func(ctx context.Context, db *sql.DB) error

	// Sharded reports whether the markers may be spread over several servers. See idempotency.Config. It must not block.
	Sharded func() bool

	// AroundRoutes wraps all of the service's routes, in front of API_TOKEN. It also sees the requests that match none, such as a CORS preflight.
	AroundRoutes func(http.Handler) http.Handler

	// Around wraps each step in which messages meet the owner's code. It calls run once, or else returns an error.
	Around func(ctx context.Context, step Step, run func() error) error
}

// Subscription is a consumer that is about to read from a broker.
type Subscription struct {
	Consumer Consumer
	DB       *sql.DB

	// AwaitAlone returns nil once no other program reads the consumer's ConsumerGroup or queue, and until then may wait or fail.
	// RabbitMQ does not tell who reads, so there it waits for the service's other replicas too.
	AwaitAlone func(context.Context) error
}

// Execer runs statements in a transaction, of whichever library.
type Execer interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

// Step is the decoding of some messages, or one try at handling them. If it fails for several, each is given a step of its own.
type Step struct {
	Consumer string
	Decoding bool
	Messages []*message.Message
}
