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

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

type benchCmd struct {
	Orders int      `default:"50000" help:"The backlog for the fastest contenders; slower ones get a part of it."`
	Runs   int      `default:"1" help:"Run everything this often, and print medians."`
	Only   []string `default:"pipeline,drain,hot-key,latency,delay,sql" enum:"pipeline,drain,hot-key,latency,delay,delay-pipeline,delay-latency,sql,quorum,failing,scale" help:"The parts to run. Those named delay have the database 1 ms away, quorum is hot-key with that option of RabbitMQ's, failing has one bad message in a hundred, and scale has ten times the backlog with five million markers."`
	Skip   []string `placeholder:"NAME" enum:"stock,tuned,careful,watermill,plain,shared,writing,batch,sample" help:"Contenders to leave out: stock, tuned, careful, watermill, plain, shared, writing, batch or sample."`
}

// trial is one contender under one load.
type trial struct {
	Part      string    `json:"part"`
	Contender contender `json:"contender"`
	Orders    int       `json:"orders"`

	load string // what the part sends, and what it measures

	AddedMs    float64 `json:"addedMs,omitempty"` // to each round trip, by the proxy
	PerSecond  float64 `json:"perSecond,omitempty"`
	P50        float64 `json:"p50Ms,omitempty"`
	P99        float64 `json:"p99Ms,omitempty"`
	PeakMB     float64 `json:"peakMB,omitempty"`                // on Linux
	WorkerCPU  float64 `json:"workerCpuMicroseconds,omitempty"` // for each order, with the start-up; on Linux
	OutOfOrder int     `json:"outOfOrder,omitempty"`            // in all runs; only a baseline may have any
	Nodes      []usage `json:"nodes"`                           // for each order, in the last run; a coordinator comes first
	Ratios     string  `json:"ratios,omitempty"`
}

// parts lists each part's contenders, with the baselines first, and what the backlog is divided by for each.
var parts = []struct {
	name     string
	load     string
	entrants []entrant
}{
	{"pipeline", "pipeline", []entrant{{tunedStock, 10}, {carefulStock, 10}, {watermillClient, 50}, {sample, 2}}},
	{"drain", "drain", []entrant{
		{stock, 20}, {tunedStock, 4}, {carefulStock, 4},
		{watermillClient, 20}, {plainHandler, 4}, {sharedHandler, 2}, {writingHandler, 1}, {batchHandler, 1},
	}},
	{"hot-key", "hot-key", []entrant{{stock, 20}, {watermillClient, 20}, {plainHandler, 20}, {sharedHandler, 5}, {batchHandler, 2}}},
	{"quorum", "hot-key", []entrant{{sharedHandler, 5}, {batchHandler, 2}}},
	{"latency", "latency", []entrant{{plainHandler, 10}, {sharedHandler, 10}, {batchHandler, 10}}},
	{"delay-pipeline", "pipeline", []entrant{{tunedStock, 10}, {carefulStock, 10}, {sample, 2}}},
	{"delay", "drain", []entrant{
		{tunedStock, 8}, {carefulStock, 8}, {plainHandler, 8}, {sharedHandler, 3}, {writingHandler, 1}, {batchHandler, 1},
	}},
	{"delay-latency", "latency", []entrant{{plainHandler, 10}, {sharedHandler, 10}, {batchHandler, 10}}},
	{"sql", "drain", []entrant{{plainHandler, 5}, {sharedHandler, 2}, {batchHandler, 1}}},
	{"failing", "drain", []entrant{{plainHandler, 4}, {sharedHandler, 4}}},
	{"scale", "drain", []entrant{{batchHandler, 1}}},
}

type entrant struct {
	contender contender
	divisor   int
}

func (cmd benchCmd) trials(broker string) (trials []trial) {
	for _, part := range parts {
		orders := cmd.Orders
		if part.name == "scale" {
			orders *= 10
		}
		for _, e := range part.entrants {
			switch {
			case !slices.Contains(cmd.Only, part.name), slices.Contains(cmd.Skip, strings.Fields(string(e.contender))[0]):
			case broker == "sql" && (part.name == "sql" || e.contender.isStock() || e.contender == watermillClient):
			case broker != "rabbitmq" && part.name == "quorum":
			default:
				trials = append(trials, trial{Part: part.name, load: part.load, Contender: e.contender, Orders: orders / e.divisor})
			}
		}
	}
	return trials
}

func (cmd benchCmd) Run(ctx context.Context, parent *Command, settings process.Settings) error {
	if cmd.Orders < 1000 || cmd.Orders > 1e6 || cmd.Runs < 1 || cmd.Runs > 9 {
		return errors.New("--orders must be from 1000 to 1000000, and --runs from 1 to 9")
	}
	if strings.Contains(parent.Broker, "://") {
		return errors.New("the benchmark loads only servers that it starts: " +
			"use --broker kafka, apache-kafka, rabbitmq or sql")
	}
	if parent.Client != "" {
		return errors.New("the benchmark has a contender for each client, so leave out --client")
	}
	settings.DatabaseURL = ""
	var cluster *embedded.Citus
	if parent.Citus > 0 {
		var err error
		progress("Starting Citus with %d workers", parent.Citus)
		const defaultShards = 32
		if cluster, err = embedded.StartCitus(ctx, embedded.CitusOptions{Workers: parent.Citus, Shards: defaultShards}); err != nil {
			return err
		}
		defer cluster.Stop()
		settings.DatabaseURL = cluster.Coordinator.URL
	}
	on, err := startServers(ctx, settings, *parent)
	if err != nil {
		return err
	}
	defer on.stop()
	on.cluster = cluster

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
	figure := fmt.Sprintf("%.0f/s", t.PerSecond)
	if t.load == "latency" {
		figure = fmt.Sprintf("p50 %.1f ms, p99 %.1f ms", t.P50, t.P99)
	}
	if t.OutOfOrder > 0 {
		figure += fmt.Sprintf(", %d out of order", t.OutOfOrder)
	}
	if t.AddedMs > 0 {
		figure += fmt.Sprintf(", %.2f ms away", t.AddedMs)
	}
	if len(t.Nodes) > 1 {
		figure += ", " + sharesOf(t.Nodes)
	}
	return figure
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
		t.PerSecond = median(func(t trial) float64 { return t.PerSecond })
		t.PeakMB = median(func(t trial) float64 { return t.PeakMB })
		t.WorkerCPU = median(func(t trial) float64 { return t.WorkerCPU })
		t.AddedMs = median(func(t trial) float64 { return t.AddedMs })
		t.P50 = median(func(t trial) float64 { return t.P50 })
		t.P99 = median(func(t trial) float64 { return t.P99 })
		for _, sample := range samples[i] {
			t.OutOfOrder += sample.OutOfOrder
			t.Nodes = sample.Nodes
		}
		var ratios []string
		for _, base := range trials[:i] {
			if name := t.nameOfBaseline(base); name != "" {
				ratios = append(ratios, fmt.Sprintf("%.2fx %s", t.PerSecond/base.PerSecond, name))
			}
		}
		t.Ratios = strings.Join(ratios, ", ")
	}
}

// nameOfBaseline returns "" if t is not compared with base.
func (t trial) nameOfBaseline(base trial) string {
	switch {
	case t.Part == "scale" && base.Part == "drain" && base.Contender == t.Contender:
		return "drain"
	case t.Part != base.Part:
		return ""
	case base.Contender.isStock(), t.Part == "failing":
		return string(base.Contender)
	}
	return ""
}
