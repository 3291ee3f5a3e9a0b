package operate

import (
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/handlers"
)

// Consumer finds a consumer by its present name or its first.
func (s Service) Consumer(name string) (c handlers.Consumer, registered bool) {
	i := slices.IndexFunc(s.Consumers, func(c handlers.Consumer) bool { return c.Name == name || c.PresentName == name })
	if i < 0 {
		return c, false
	}
	return s.Consumers[i], true
}

// NoConsumer is the error for a name that no consumer has.
func NoConsumer(name string) error {
	return fmt.Errorf("there is no consumer %q; status lists them", name)
}

// FirstName returns the name under which a consumer's rows are stored. Any other text is returned as it is.
func (s Service) FirstName(name string) string {
	if c, registered := s.Consumer(name); registered {
		return c.Name
	}
	return name
}

// Meant is [Service.FirstName] for a filter, in which letter case and surrounding spaces do not count.
func (s Service) Meant(typed string) string {
	typed = strings.TrimSpace(typed)
	if c, registered := s.Consumer(typed); registered {
		return c.Name
	}
	for _, c := range s.Consumers {
		if strings.EqualFold(c.PresentName, typed) {
			return c.Name
		}
	}
	return typed
}

// PresentName is the reverse of [Service.FirstName].
func (s Service) PresentName(name string) string {
	for i := range s.Consumers {
		if s.Consumers[i].Name == name {
			return s.Consumers[i].PresentName
		}
	}
	return name
}
