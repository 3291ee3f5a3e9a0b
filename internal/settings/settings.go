// Package settings reads flags and the environment, for the commands and for the modules that have settings.
package settings

import (
	"cmp"
	"fmt"
	"os"
	"reflect"
	"slices"

	"github.com/alecthomas/kong"

	"example.com/millrace/handlers"
)

// Read fills commands, a pointer to a struct with kong's tags, and the modules' settings.
// A flag goes over the environment, and that over a default.
func Read(commands any, modules []handlers.Module, args []string, options ...kong.Option) (*kong.Context, error) {
	for _, m := range modules {
		if values, _ := m.Settings(); values != nil {
			options = append(options, kong.Embed(values, `group:"Settings"`))
		}
	}
	parser, err := kong.New(commands, options...)
	if err != nil {
		return nil, err
	}
	if err := checkEnvironment(parser.Model.Flags); err != nil {
		return nil, err
	}
	command, err := parser.Parse(args)
	if err != nil {
		return nil, fmt.Errorf("%w (see --help)", err)
	}
	return command, nil
}

// checkEnvironment names a variable that cannot be read, and shows a right value.
// An empty one counts as unset, since that is how compose files pass "not given".
func checkEnvironment(flags []*kong.Flag) error {
	for _, flag := range flags {
		for _, name := range flag.Envs {
			value := os.Getenv(name)
			if value == "" {
				os.Unsetenv(name)
				continue
			}
			input := kong.ScanFromTokens(kong.Token{Type: kong.FlagValueToken, Value: value})
			if flag.Parse(input, reflect.New(flag.Target.Type()).Elem()) != nil {
				return fmt.Errorf("%s=%q is not valid; write it like %s=%s", name, value, name, cmp.Or(flag.Default, "true"))
			}
		}
	}
	return nil
}

// Build returns the modules, each as the settings that [Read] has filled make it.
func Build(modules []handlers.Module) (built []handlers.Module, err error) {
	built = slices.Clone(modules)
	for i, m := range modules {
		_, build := m.Settings()
		if build == nil {
			continue
		}
		if built[i], err = build(); err != nil {
			return nil, fmt.Errorf("module %s: %w", m.Name, err)
		}
		if built[i].Name != "" && built[i].Name != m.Name {
			return nil, fmt.Errorf("module %s calls itself %s once it has its settings; give it one name", m.Name, built[i].Name)
		}
		if len(built[i].Commands) > 0 {
			return nil, fmt.Errorf("module %s gets its Commands only once the command line is read; set them on what WithSettings returns", m.Name)
		}
		built[i].Name = m.Name
	}
	return built, nil
}

// FromEnvironment reads and builds the modules where there is no command line, as in a test.
func FromEnvironment(modules []handlers.Module) ([]handlers.Module, error) {
	if _, err := Read(&struct{}{}, modules, nil); err != nil {
		return nil, err
	}
	return Build(modules)
}
