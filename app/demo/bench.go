package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"example.com/millrace/app/service"
)

type benchCmd struct {
	Orders int      `default:"50000" help:"The backlog for the fastest contenders; slower ones get a part of it."`
	Runs   int      `default:"1" help:"Run everything this often, and print medians."`
	Only   []string `default:"drain,hot-key,latency,delay,sql" enum:"drain,hot-key,latency,delay,sql,scale" help:"The parts to run. scale, which is not among the defaults, is ten times the backlog with five million markers."`
	Skip   []string `placeholder:"NAME" enum:"stock,tuned,plain,batch" help:"Contenders to leave out: stock, tuned, plain or batch."`
}

// trial is one contender under one load.
type trial struct {
	Part      string    `json:"part"`
	Contender contender `json:"contender"`
	Orders    int       `json:"orders"`

	PerSecond float64 `json:"perSecond,omitempty"`
	P50       float64 `json:"p50Ms,omitempty"`
	P99       float64 `json:"p99Ms,omitempty"`
	PeakMB    float64 `json:"peakMB,omitempty"` // on Linux
	Ratios    string  `json:"ratios,omitempty"`
}

func (cmd benchCmd) trials(broker string) []trial {
	n := cmd.Orders
	all := []trial{
		{Part: "drain", Contender: stock, Orders: n / 10}, {Part: "drain", Contender: tunedStock, Orders: n / 2},
		{Part: "drain", Contender: plainHandler, Orders: n / 2}, {Part: "drain", Contender: batchHandler, Orders: n},
		{Part: "hot-key", Contender: stock, Orders: n / 20}, {Part: "hot-key", Contender: plainHandler, Orders: n / 20},
		{Part: "hot-key", Contender: batchHandler, Orders: n / 20},
		{Part: "latency", Contender: plainHandler, Orders: n / 10}, {Part: "latency", Contender: batchHandler, Orders: n / 10},
		{Part: "delay", Contender: stock, Orders: n / 100}, {Part: "delay", Contender: tunedStock, Orders: n / 10},
		{Part: "delay", Contender: plainHandler, Orders: n / 10}, {Part: "delay", Contender: batchHandler, Orders: n},
		{Part: "sql", Contender: plainHandler, Orders: n / 5}, {Part: "sql", Contender: batchHandler, Orders: n},
		{Part: "scale", Contender: batchHandler, Orders: n * 10},
	}
	return slices.DeleteFunc(all, func(t trial) bool {
		return !slices.Contains(cmd.Only, t.Part) || slices.Contains(cmd.Skip, strings.Fields(string(t.Contender))[0]) ||
			broker == "sql" && (t.Part == "sql" || t.Contender == stock || t.Contender == tunedStock)
	})
}

func (cmd benchCmd) Run(ctx context.Context, parent *Command, settings service.Settings) error {
	if cmd.Orders < 1000 || cmd.Orders > 1e6 || cmd.Runs < 1 || cmd.Runs > 9 {
		return errors.New("--orders must be from 1000 to 1000000, and --runs from 1 to 9")
	}
	if strings.Contains(parent.Broker, "://") {
		return errors.New("the benchmark loads only servers that it starts: use --broker kafka, apache-kafka, rabbitmq or sql")
	}
	settings.DatabaseURL = ""
	on, err := startServers(ctx, settings, parent.Broker)
	if err != nil {
		return err
	}
	defer on.stop()

	trials := cmd.trials(parent.Broker)
	samples := make([][]trial, len(trials))
	for round := range cmd.Runs {
		for i, t := range trials {
			if err := t.measure(ctx, *on); err != nil {
				return fmt.Errorf("%s, %s: %w", t.Part, t.Contender, err)
			}
			progress("Run %d, %s, %s: %s", round+1, t.Part, t.Contender, t.figure())
			samples[i] = append(samples[i], t)
		}
	}
	summarize(trials, samples)
	if parent.JSON {
		return json.NewEncoder(os.Stdout).Encode(map[string][]trial{"trials": trials})
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nPART\tCONTENDER\tORDERS\tRESULT\tPEAK MEMORY\tRATIOS")
	for _, t := range trials {
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%.0f MB\t%s\n", t.Part, t.Contender, t.Orders, t.figure(), t.PeakMB, t.Ratios)
	}
	return table.Flush()
}

func (t trial) figure() string {
	if t.Part == "latency" {
		return fmt.Sprintf("p50 %.1f ms, p99 %.1f ms", t.P50, t.P99)
	}
	return fmt.Sprintf("%.0f/s", t.PerSecond)
}

// summarize gives each trial its medians, and its ratios to the baselines before it.
func summarize(trials []trial, samples [][]trial) {
	for i := range trials {
		median := func(of func(trial) float64) float64 {
			var values []float64
			for _, sample := range samples[i] {
				values = append(values, of(sample))
			}
			slices.Sort(values)
			return values[len(values)/2]
		}
		t := &trials[i]
		t.PerSecond, t.PeakMB = median(func(t trial) float64 { return t.PerSecond }), median(func(t trial) float64 { return t.PeakMB })
		t.P50, t.P99 = median(func(t trial) float64 { return t.P50 }), median(func(t trial) float64 { return t.P99 })
		var ratios []string
		for _, base := range trials[:i] {
			if base.Part == t.Part && (base.Contender == stock || base.Contender == tunedStock) {
				ratios = append(ratios, fmt.Sprintf("%.2fx %s", t.PerSecond/base.PerSecond, base.Contender))
			} else if t.Part == "scale" && base.Part == "drain" && base.Contender == t.Contender {
				ratios = append(ratios, fmt.Sprintf("%.2fx drain", t.PerSecond/base.PerSecond))
			}
		}
		t.Ratios = strings.Join(ratios, ", ")
	}
}
