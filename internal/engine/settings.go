package engine

import (
	"fmt"
	"slices"

	"github.com/alecthomas/kong"
)

// settings is a module that cannot be built until its settings have been read.
type settings struct {
	values any // a pointer to the module's own struct
	build  func(values any) (Module, error)
}

// WithSettings returns a module that [Configure] will build from an S.
func WithSettings[S any](name string, build func(S) (Module, error)) Module {
	return Module{Name: name, settings: &settings{
		values: new(S),
		build:  func(values any) (Module, error) { return build(*values.(*S)) },
	}}
}

// Flags returns the options that add the modules' settings to a command line.
func Flags(modules []Module) (options []kong.Option) {
	for _, m := range modules {
		if m.settings != nil {
			options = append(options, kong.Embed(m.settings.values, `group:"Settings"`))
		}
	}
	return options
}

// Configure builds the modules that wait for settings. It takes the values that a command line
// has read for the same module in parsed. For any other it reads the environment and the defaults.
func Configure(modules []Module, parsed ...Module) ([]Module, error) {
	built := slices.Clone(modules)
	for i, m := range modules {
		if m.settings == nil {
			continue
		}
		values, err := valuesOf(m, parsed)
		if err == nil {
			built[i], err = m.settings.build(values)
		}
		if err != nil {
			return nil, fmt.Errorf("module %s: %w", m.Name, err)
		}
		if built[i].Name != "" && built[i].Name != m.Name {
			return nil, fmt.Errorf("module %s calls itself %s once it has its settings; give it one name", m.Name, built[i].Name)
		}
		built[i].Name = m.Name
	}
	return built, nil
}

func valuesOf(m Module, parsed []Module) (any, error) {
	for _, same := range parsed {
		if same.Name == m.Name && same.settings != nil {
			return same.settings.values, nil
		}
	}
	return m.settings.values, ReadEnvironment(m.settings.values)
}

// ReadEnvironment fills the struct at values from the variables and defaults that its tags name.
func ReadEnvironment(values any) error {
	parser, err := kong.New(values)
	if err == nil {
		_, err = parser.Parse(nil)
	}
	return err
}
