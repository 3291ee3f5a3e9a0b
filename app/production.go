//go:build production

package app

import "github.com/alecthomas/kong"

type localCommands struct{}

func ownCommands() []kong.Option { return nil }
