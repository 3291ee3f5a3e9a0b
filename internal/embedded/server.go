// Package embedded starts throwaway servers for development and tests:
// PostgreSQL, a Kafka-protocol broker, and a locally installed Apache Kafka or
// RabbitMQ. They listen on loopback and end with this process. So does their
// data, unless they have a [Home].
package embedded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"example.com/millrace/internal/pause"
)

// ErrNotInstalled means that a server's programs were not found.
var ErrNotInstalled = errors.New("not installed")

// Server is a running server. Its methods are for one goroutine at a time.
type Server struct {
	URL string

	addr        string
	advertised  string   // where Kafka tells its clients to connect
	entrance    *os.File // see path
	bin         string   // the folder of PostgreSQL's programs
	options     []string // more arguments for PostgreSQL
	environment []string // Default: that of this process.
	dir         string
	kept        bool // The folder outlives the server.
	commands    func() []*exec.Cmd
	ready       func(context.Context) error
	janitor     *janitor
	running     []process
}

type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// Broker starts "kafka", "apache-kafka" or "rabbitmq". For "sql" there is nothing to start.
func Broker(ctx context.Context, name string) (*Server, error) { return Home("").Broker(ctx, name) }

// Broker is the function of that name, with this home.
func (h Home) Broker(ctx context.Context, name string) (*Server, error) {
	switch name {
	case "kafka":
		return h.kafka(ctx)
	case "apache-kafka":
		return h.apacheKafka(ctx)
	case "rabbitmq":
		return h.rabbitMQ(ctx, "")
	case "sql":
		return &Server{URL: "sql://"}, nil
	}
	return nil, errors.New("--broker must be kafka, apache-kafka, rabbitmq, sql, or a URL such as kafka://localhost:9092")
}

// start gives a server its folder and its port, lets prepare describe it, and runs it. signal is what crashes it.
func (h Home) start(ctx context.Context, name, signal string, prepare func(*Server) error) (*Server, error) {
	dir, err := h.folder(name)
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, kept: h != ""}
	toDelete := dir
	if s.kept {
		toDelete = ""
	}
	if s.janitor, err = newJanitor(toDelete, signal); err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	s.addr, err = s.keptAddr()
	if err == nil {
		err = prepare(s)
	}
	if err == nil {
		err = s.Restart(ctx)
	}
	if err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

// Restart crashes the server if it is running, and starts it on the same port and data.
func (s *Server) Restart(ctx context.Context) error {
	s.Crash()
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	for _, cmd := range s.commands() {
		cmd.Dir = cmp.Or(cmd.Dir, s.dir)
		cmd.Stdout, cmd.Stderr = log, log
		Detach(cmd)
		if err := cmd.Start(); err != nil {
			return err
		}
		p := process{cmd, make(chan struct{})}
		go func() {
			_ = cmd.Wait() // it ends by a signal, or the log says why
			close(p.exited)
		}()
		s.running = append(s.running, p)
		s.janitor.watch(s.running)
	}

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	main := s.running[len(s.running)-1]
	for s.ready(ctx) != nil {
		select {
		case <-main.exited:
			return fmt.Errorf("%s did not start: %s", main.cmd.Path, tail(log.Name()))
		default:
		}
		if !pause.For(ctx, 25*time.Millisecond) {
			return fmt.Errorf("wait for %s: %w: %s", main.cmd.Path, ctx.Err(), tail(log.Name()))
		}
	}
	return nil
}

func tail(file string) []byte {
	text, _ := os.ReadFile(file)
	return text[max(0, len(text)-2000):]
}

// PID returns the id of the running server's main process.
func (s *Server) PID() int { return s.running[len(s.running)-1].cmd.Process.Pid }

// HasEnded reports whether something other than this process has ended the server.
func (s *Server) HasEnded() bool {
	for _, p := range s.running {
		select {
		case <-p.exited:
			return true
		default:
		}
	}
	return false
}

// Crash ends the server without letting it save anything.
func (s *Server) Crash() {
	for _, p := range s.running {
		s.janitor.kill(p)
		<-p.exited
	}
	s.running = nil
	s.janitor.watch(nil)
}

// Stop ends the server. It deletes its data, unless the server has a [Home].
func (s *Server) Stop() {
	if s.dir == "" {
		return
	}
	if s.kept {
		s.shutDown()
	}
	s.Crash()
	if !s.kept {
		_ = os.RemoveAll(s.dir) // The janitor tries again.
	}
	s.janitor.finish()
}

// find returns the real path of a program, or "". It tries the patterns in order.
func find(patterns ...string) string {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern)
		if len(matches) > 0 && filepath.IsAbs(pattern) {
			pattern = matches[len(matches)-1] // the highest version
		}
		if path, err := exec.LookPath(pattern); err == nil {
			if path, err = filepath.EvalSymlinks(path); err == nil {
				return path
			}
		}
	}
	return ""
}
