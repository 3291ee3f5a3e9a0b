package demo

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"time"

	"example.com/millrace/internal/process"
	"example.com/millrace/internal/web"
)

//go:embed page
var page embed.FS

type webCmd struct {
	Addr string `default:"127.0.0.1:8090" help:"Where the page listens; loopback only."`
}

func (cmd webCmd) Run(ctx context.Context, parent *Command, settings process.Settings) error {
	if host, _, err := net.SplitHostPort(cmd.Addr); err != nil || !web.IsLoopback(host) {
		return errors.New("--addr must be on loopback, like 127.0.0.1:8090: the page starts and kills processes")
	}
	listener, err := net.Listen("tcp", cmd.Addr)
	if err != nil {
		return fmt.Errorf("--addr: %w", err)
	}
	defer listener.Close()
	on, err := startServers(ctx, settings, *parent)
	if err != nil {
		return err
	}
	defer on.stop()

	b := &board{ctx: ctx, on: on, brokerName: brokerInWords(parent.Broker)}
	b.status.Store(&status{})
	defer b.close()
	if err := b.startOver(ctx, [2]mode{atLeastOnce, idempotent}); err != nil {
		return err
	}
	go b.keepMending()

	files, err := fs.Sub(page, "page")
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(files))
	mux.HandleFunc("GET /style.css", web.Stylesheet)
	mux.HandleFunc("GET /state", b.serveState)
	mux.HandleFunc("POST /actions/{name}", b.serveAction)
	server := &http.Server{Handler: web.Protect(web.LocalNamesOnly(mux)), ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	fmt.Printf("Open http://%s (Ctrl-C stops it).\n", listener.Addr())
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// serveAction answers once the action has ended. A mode that the request leaves out stays as it is.
func (b *board) serveAction(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("name")
	chosen := [2]mode{mode(r.FormValue("left")), mode(r.FormValue("right"))}
	unknown := func(m mode) bool { return m != "" && !slices.Contains(modes, m) }
	if actionNames[name] == "" || slices.ContainsFunc(chosen[:], unknown) {
		http.Error(w, "There is no such action or mode.", http.StatusBadRequest)
		return
	}
	if !b.acting.TryLock() {
		http.Error(w, "That press was not taken, because another action is still running.", http.StatusConflict)
		return
	}
	defer b.acting.Unlock()
	if err := b.act(name, chosen); err != nil {
		http.Error(w, b.status.Load().Text, http.StatusServiceUnavailable)
	}
}

func (b *board) serveState(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(b.state(r.Context())) // The page asks again.
}
