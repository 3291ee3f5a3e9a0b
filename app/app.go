// Package app is the command line of a service. Its main.go lists its modules in a [Config], and calls [Run].
package app

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/alecthomas/kong"

	"example.com/millrace/app/citus"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/settings"
)

// version is set by the linker in a release; else the module's version is shown.
var version string

// Config describes a service.
type Config struct {
	// Name is the program's name, and the default of SERVICE_NAME. Default: millrace.
	Name string

	// Modules are what the service runs.
	Modules []handlers.Module

	// Middleware wraps every consumer, as [handlers.Options] describes for one.
	Middleware []message.HandlerMiddleware

	// Commands are added to the command line.
	Commands []Command

	// Try holds the shell commands that dev suggests. It writes the API's address in place of $API.
	Try []string
}

// Command is a command of the service's own.
type Command = handlers.Command

type cli struct {
	Settings process.Settings `embed:"" group:"Settings"`
	Version  kong.VersionFlag `help:"Print the version."`

	Local       localCommands  `embed:""`
	Serve       serveCmd       `cmd:"" help:"Migrate, then run the service."`
	Migrate     migrateCmd     `cmd:"" help:"Bring the tables up to date."`
	Check       checkCmd       `cmd:"" help:"Try the database and broker settings, and say what is wrong."`
	Contract    contractCmd    `cmd:"" help:"Print what the service receives and sends, or check that against other documents."`
	Publish     publishCmd     `cmd:"" help:"Send events from JSON."`
	Status      statusCmd      `cmd:"" help:"Show each consumer's rate and backlog, and the outbox."`
	Lookup      lookupCmd      `cmd:"" help:"Show what became of an event or a key."`
	DeadLetters deadLettersCmd `cmd:"" help:"Work with parked messages."`
	Waiting     waitingCmd     `cmd:"" help:"Work with the keys whose messages wait."`
	Timers      timersCmd      `cmd:"" help:"Work with the timers that have not fired."`
	Actions     actionsCmd     `cmd:"" help:"List what operators have done, the latest first."`
	Pause       pauseCmd       `cmd:"" help:"Stop a consumer on every replica."`
	Resume      resumeCmd      `cmd:"" help:"Let a paused consumer go on."`
	Reprocess   reprocessCmd   `cmd:"" help:"Read a consumer's topic again from a time, and apply what has no marker."`
	Rebuild     rebuildCmd     `cmd:"" help:"Empty a consumer's read model, and apply its whole topic again."`
	Erase       eraseCmd       `cmd:"" help:"Find a text wherever messages and answers rest, and remove what can go."`
	Retire      retireCmd      `cmd:"" help:"Remove the queue, the offsets and the pause of a consumer that is gone from the code."`
	Forget      forgetCmd      `cmd:"" help:"End the versions of a consumer that no replica runs. With none running, the next build may change it freely."`

	config Config
	made   *process.Process
}

// Run runs the command line, and exits if it fails.
func Run(config Config) {
	config.Name = cmp.Or(config.Name, "millrace")
	if os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetGCPercent(200) // The live heap is small, so the collector would otherwise run all the time.
	}
	if err := run(config, os.Args[1:]); err != nil {
		if handlers.SQLState(err) == "42P01" { // undefined_table
			err = fmt.Errorf("%w; if this database is new, run migrate", err)
		}
		fmt.Fprintln(os.Stderr, config.Name+":", printable.Text(strings.ReplaceAll(err.Error(), "\n", "; ")))
		os.Exit(1)
	}
}

func run(config Config, args []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	if info, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, info.Main.Version)
	}
	options := []kong.Option{
		kong.Name(config.Name),
		kong.Description("A service whose message handlers take effect once, however often a message is delivered."),
		kong.Vars{"version": config.Name + " " + version, "serviceName": config.Name},
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
	}
	commands := slices.Concat(citus.Module().Commands, config.Commands)
	for _, m := range config.Modules {
		commands = append(commands, m.Commands...)
	}
	for _, own := range commands {
		options = append(options, kong.DynamicCommand(own.Name, own.Help, "", own.Grammar))
	}
	if len(args) == 0 {
		args = []string{"--help"}
	}
	c := cli{config: config}
	defer c.close()
	options = append(options, kong.BindToProvider(c.core), kong.BindToProvider(c.database))
	command, err := settings.Read(&c, config.Modules, args, options...)
	if err != nil {
		return err
	}
	slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: c.Settings.LogLevel})))
	err = command.Run(&c, c.Settings)
	if ctx.Err() != nil && err != nil {
		return errors.New("interrupted")
	}
	return err
}

// with runs do on the service that the settings describe.
func (c *cli) with(do func(*process.Process) error) error {
	s, err := c.process()
	if err != nil {
		return err
	}
	defer c.close()
	return do(s)
}

// process makes the service when a command first asks for it, since many need none.
func (c *cli) process() (*process.Process, error) {
	if c.made != nil {
		return c.made, nil
	}
	modules, err := settings.Build(c.config.Modules)
	if err != nil {
		return nil, err
	}
	c.made, err = process.New(c.Settings, modules, slog.Default(), c.config.Middleware...)
	return c.made, err
}

func (c *cli) close() {
	if c.made != nil {
		c.made.Close()
		c.made = nil
	}
}

// core and database are what a [Command] may ask for.

func (c *cli) core() (*service.Service, error) {
	s, err := c.process()
	if err != nil {
		return nil, err
	}
	return s.Service, nil
}

func (c *cli) database(s *service.Service) (*sql.DB, error) {
	if c.Settings.DatabaseURL == "" {
		return nil, service.ErrNoDatabase
	}
	return s.Parts().Config.DB, nil
}
