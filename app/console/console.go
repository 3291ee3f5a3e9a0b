// Package console serves an operator's pages: the overview, the search, dead letters, what waits, and the modules' own pages.
// Mount it under any path of your server, with or without [http.StripPrefix], and tell it that path:
//
//	pages, err := console.New(operator.New(svc), console.Config{Path: "/ops/", Token: os.Getenv("OPS_TOKEN")})
//	mux.Handle("/ops/", pages)
//
// A Token needs [Module] among the service's modules. Each page works without JavaScript, which only refreshes it.
package console

import (
	"embed"
	"errors"
	"html/template"
	"net/http"
	"slices"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/web"
)

//go:embed migrations
var migrations embed.FS

const moduleName = "millrace_console"

// Module brings the table of logouts, which a console with a Token needs. List it among the service's modules.
func Module() handlers.Module { return handlers.Module{Name: moduleName, Migrations: migrations} }

// Config says where the console is, and who may use it. It shows messages and can discard them, so Token or Guard is required.
type Config struct {
	// Path is where a browser finds the console, such as /ops/. Default: the root.
	Path string

	// Token opens the console, in its login form or as Authorization: Bearer TOKEN. Give every replica the same.
	Token string

	// Guard is your own authentication. It wraps all that the console serves. With Token too, a request must pass both.
	Guard func(http.Handler) http.Handler
}

// Console is the [http.Handler] of one service's pages.
type Console struct {
	op       *operator.Operator
	svc      operate.Service
	base     string // Path as it stands in an address, without the last slash
	hasLogin bool

	modulePages []handlers.Page
	templates   *template.Template
	mux         *http.ServeMux
	guarded     http.Handler
}

// New checks the configuration and the modules' pages. It connects to nothing.
func New(op *operator.Operator, config Config) (_ *Console, err error) {
	if config.Token == "" && config.Guard == nil {
		return nil, errors.New("the console would be open to anyone; give it a Token, or your own authentication as its Guard")
	}
	c := &Console{op: op, svc: operate.Of(op.Service()), hasLogin: config.Token != "", mux: http.NewServeMux()}
	if c.hasLogin && !slices.ContainsFunc(c.svc.Config.Modules, func(m handlers.Module) bool { return m.Name == moduleName }) {
		return nil, errors.New("the console's login needs its table of logouts; add console.Module() to the service's modules, and migrate")
	}
	if c.base, err = baseOf(config.Path); err != nil {
		return nil, err
	}
	if c.modulePages, err = pagesOf(c.svc.Config.Modules); err != nil {
		return nil, err
	}
	c.templates = parseTemplates(c.base)
	c.route()

	c.guarded = c.mux
	if c.hasLogin {
		c.guarded = c.requireLogin(config.Token, c.guarded)
	}
	c.guarded = web.Protect(c.withWholePath(c.guarded))
	if config.Guard != nil {
		c.guarded = config.Guard(c.guarded)
	}
	return c, nil
}

func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) { c.guarded.ServeHTTP(w, r) }

// Handle serves more behind the console's login, such as the process's metrics. The path is from the console's own, like /metrics.
func (c *Console) Handle(method, path string, handler http.Handler) {
	c.mux.Handle(method+" "+c.base+path, handler)
}

func (c *Console) route() {
	c.Handle("GET", "/{$}", http.HandlerFunc(c.home))
	c.Handle("GET", "/flow", http.HandlerFunc(c.flow))
	c.Handle("GET", "/dead-letters", page(c, "letters", c.letters))
	c.Handle("GET", "/dead-letters/{id}", page(c, "letter", c.letter))
	c.Handle("GET", "/waiting", page(c, "waiting", c.waiting))
	c.Handle("GET", "/waiting/key", page(c, "key", c.key))
	c.Handle("GET", "/actions", page(c, "actions", c.actions))
	c.Handle("GET", "/actions/{id}", page(c, "actions", c.actions))
	c.Handle("GET", "/style.css", http.HandlerFunc(web.Stylesheet))
	c.Handle("GET", "/console.js", http.HandlerFunc(script))

	c.Handle("POST", "/dead-letters/{id}/replay", c.button(c.replay))
	c.Handle("POST", "/dead-letters/{id}/discard", c.button(c.discard))
	c.Handle("POST", "/dead-letters/replay", c.button(c.onAll))
	c.Handle("POST", "/dead-letters/discard", c.button(c.onAll))
	c.Handle("POST", "/actions/{id}/stop", c.button(c.stop))
	c.Handle("POST", "/consumers/{name}/pause", c.onConsumer(c.op.Pause))
	c.Handle("POST", "/consumers/{name}/resume", c.onConsumer(c.op.Resume))
	c.Handle("POST", "/waiting/run", c.onKey(c.op.RunKey))
	c.Handle("POST", "/waiting/cancel", c.onKey(c.op.CancelKey))
	c.Handle("POST", "/timers/run", c.onTimer(c.op.RunTimer))
	c.Handle("POST", "/timers/cancel", c.onTimer(c.op.CancelTimer))

	for _, p := range c.modulePages {
		c.Handle("GET", "/pages/"+p.Path, c.modulePage(p))
		c.Handle("POST", "/pages/"+p.Path, c.modulePage(p))
	}
}

// redirect leads to one of the console's pages, such as /actions.
func (c *Console) redirect(w http.ResponseWriter, r *http.Request, page string) {
	http.Redirect(w, r, c.base+page, http.StatusSeeOther)
}
