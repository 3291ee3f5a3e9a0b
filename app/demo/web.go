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
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"example.com/millrace/app/admin"
	"example.com/millrace/app/service"
)

//go:embed page
var page embed.FS

type webCmd struct {
	Addr string `default:"127.0.0.1:8090" help:"Where the page listens; loopback only."`
}

func (cmd webCmd) Run(ctx context.Context, parent *Command, settings service.Settings) error {
	if host, _, err := net.SplitHostPort(cmd.Addr); err != nil || !admin.IsLoopback(host) {
		return errors.New("--addr must be on loopback, like 127.0.0.1:8090: the page starts and kills processes")
	}
	listener, err := net.Listen("tcp", cmd.Addr)
	if err != nil {
		return fmt.Errorf("--addr: %w", err)
	}
	defer listener.Close()
	on, err := startServers(ctx, settings, parent.Broker)
	if err != nil {
		return err
	}
	defer on.stop()

	t := &theatre{ctx: ctx, on: on}
	defer func() {
		t.acting.Lock()
		t.closeLanes()
	}()
	if err := t.reset(ctx, [2]mode{atLeastOnce, idempotent}); err != nil {
		return err
	}
	files, err := fs.Sub(page, "page")
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(files))
	mux.HandleFunc("GET /style.css", admin.Stylesheet)
	mux.HandleFunc("GET /state", t.serveState)
	mux.HandleFunc("POST /actions/{name}", t.serveAction)
	server := &http.Server{Handler: admin.Protect("", mux), ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	fmt.Printf("Open http://%s (Ctrl-C stops it).\n", listener.Addr())
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// theatre is the page's two lanes. Each action is played on both.
type theatre struct {
	ctx    context.Context // an action outlives its request
	on     *servers
	acting sync.Mutex

	mu    sync.RWMutex // is held for writing while lanes are replaced
	lanes []*lane
}

func (t *theatre) closeLanes() {
	for _, l := range t.lanes {
		l.close()
	}
	t.lanes = nil
}

func (t *theatre) reset(ctx context.Context, chosen [2]mode) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeLanes()
	for _, m := range chosen {
		l, err := newLane(ctx, t.on, m)
		if err != nil {
			return err
		}
		t.lanes = append(t.lanes, l)
	}
	return nil
}

func (t *theatre) serveAction(w http.ResponseWriter, r *http.Request) {
	name, chosen := r.PathValue("name"), [2]mode{mode(r.FormValue("left")), mode(r.FormValue("right"))}
	if !slices.Contains(faults, fault(name)) && (name != "reset" || !slices.Contains(modes, chosen[0]) || !slices.Contains(modes, chosen[1])) {
		http.Error(w, "There is no such action or mode.", http.StatusBadRequest)
		return
	}
	if !t.acting.TryLock() {
		http.Error(w, "The last action is still running.", http.StatusConflict)
		return
	}
	defer t.acting.Unlock()
	ctx, cancel := context.WithTimeout(t.ctx, time.Minute)
	defer cancel()
	var both errgroup.Group
	if name == "reset" {
		both.Go(func() error { return t.reset(ctx, chosen) })
	} else {
		for _, l := range t.lanes {
			both.Go(func() error { return l.act(ctx, fault(name)) })
		}
	}
	if err := both.Wait(); err != nil {
		http.Error(w, "That failed; start over. "+err.Error(), http.StatusInternalServerError)
	}
}

func (t *theatre) serveState(w http.ResponseWriter, r *http.Request) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	state := struct {
		Broker string      `json:"broker"`
		Modes  []mode      `json:"modes"`
		Lanes  []laneState `json:"lanes"`
	}{Modes: modes, Lanes: make([]laneState, len(t.lanes))}
	for i, l := range t.lanes {
		var err error
		if state.Lanes[i], err = l.state(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		state.Broker = l.broker.String()
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(state) // the page asks again
}
