package app

import (
	"errors"
	"fmt"
	"os"

	"example.com/millrace/app/contract"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/settings"
)

type contractCmd struct {
	Print contractPrintCmd `cmd:"" default:"withargs" help:"Print the topics and events as AsyncAPI 3. This is the default."`
	Check contractCheckCmd `cmd:"" help:"Fail on a break with an earlier document of this service, or with another service's."`
}

func (c *cli) contract() (contract.Service, error) {
	modules, err := settings.Build(c.config.Modules)
	if err != nil {
		return contract.Service{}, err
	}
	return process.Contract(c.Settings, modules)
}

type contractPrintCmd struct {
	OpenAPI bool `name:"openapi" help:"Print the routes instead, as OpenAPI 3.1."`
}

func (cmd contractPrintCmd) Run(c *cli) error {
	s, err := c.contract()
	if err != nil {
		return err
	}
	describe := s.AsyncAPI
	if cmd.OpenAPI {
		describe = s.OpenAPI
	}
	text, err := describe()
	if err == nil {
		_, err = os.Stdout.Write(text)
	}
	return err
}

type contractCheckCmd struct {
	Files []string `arg:"" name:"file" help:"What the contract command has printed, AsyncAPI 2 or 3 in JSON or YAML, or - for the standard input."`
}

func (cmd contractCheckCmd) Run(c *cli) error {
	s, err := c.contract()
	if err != nil {
		return err
	}
	documents := make([]contract.Document, len(cmd.Files))
	for i, path := range cmd.Files {
		if documents[i], err = readContract(path); err != nil {
			return err
		}
	}
	verdicts, err := s.Check(documents...)
	if err != nil {
		return err
	}
	for i, v := range verdicts {
		for _, text := range v.Breaks {
			say(os.Stdout, "FAIL  %s: %s", cmd.Files[i], text)
			err = errors.New("the contract is broken, or could not be checked")
		}
		if len(v.Breaks) == 0 {
			say(os.Stdout, "ok    %s: %s", cmd.Files[i], v.Compared)
		} else {
			say(os.Stdout, "note  %s: %s", cmd.Files[i], v.Compared)
		}
		for _, text := range v.Notes {
			say(os.Stdout, "note  %s: %s", cmd.Files[i], text)
		}
	}
	say(os.Stdout, "note  %s", contract.Limits)
	return err
}

func readContract(path string) (contract.Document, error) {
	if path != "-" {
		return contract.ReadFile(path)
	}
	d, err := contract.Read(os.Stdin)
	if err != nil {
		return d, fmt.Errorf("the standard input: %w", err)
	}
	return d, nil
}
