package demo

import (
	"context"
	"fmt"
	"os"
	"strings"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/embedded"
)

// usage is what one database server has spent.
type usage struct {
	CPU     float64 `json:"cpuMicroseconds"` // on Linux
	Log     float64 `json:"logBytes"`
	Storage float64 `json:"storedBytes"`
}

// nodes returns the one database server, or the coordinator and then each worker.
func (s *servers) nodes() []*embedded.Server {
	if s.cluster == nil {
		return []*embedded.Server{s.database}
	}
	return append([]*embedded.Server{s.cluster.Coordinator}, s.cluster.Workers...)
}

// usageOf leaves the outbox out of the storage, since its rows are deleted and their room is used again.
func usageOf(ctx context.Context, nodes []*embedded.Server) (all []usage, err error) {
	for _, node := range nodes {
		db, err := pqdb.Open(node.URL, pqdb.Options{})
		if err != nil {
			return nil, err
		}
		u := usage{CPU: microsecondsPerTick * cpuTicks(node.PID())}
		err = db.QueryRowContext(ctx, `
			SELECT pg_current_wal_insert_lsn() - '0/0',
			       pg_database_size(current_database()) - coalesce(sum(pg_total_relation_size(oid)), 0)
			FROM pg_class WHERE relname = 'millrace_outbox'`).Scan(&u.Log, &u.Storage)
		db.Close()
		if err != nil {
			return nil, err
		}
		all = append(all, u)
	}
	return all, nil
}

// perOrder returns what each node spent on one of the orders between two readings.
func perOrder(before, after []usage, orders int) (spent []usage) {
	n := float64(orders)
	for i, now := range after {
		spent = append(spent, usage{(now.CPU - before[i].CPU) / n, (now.Log - before[i].Log) / n, (now.Storage - before[i].Storage) / n})
	}
	return spent
}

// sharesOf gives each node's share of the CPU, the log and the storage.
func sharesOf(nodes []usage) string {
	var total usage
	for _, u := range nodes {
		total = usage{total.CPU + u.CPU, total.Log + u.Log, total.Storage + u.Storage}
	}
	percent := func(part, whole float64) float64 { return 100 * part / max(whole, 1) }
	var shares []string
	for _, u := range nodes {
		shares = append(shares, fmt.Sprintf("%.0f/%.0f/%.0f",
			percent(u.CPU, total.CPU), percent(u.Log, total.Log), percent(u.Storage, total.Storage)))
	}
	return "CPU/log/storage in %: " + strings.Join(shares, " ")
}

const microsecondsPerTick = 10_000

// cpuTicks adds up the time of a process, and of its children whether they have ended or not.
func cpuTicks(pid int) (total float64) {
	children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	for _, id := range append(strings.Fields(string(children)), fmt.Sprint(pid)) {
		stat, _ := os.ReadFile("/proc/" + id + "/stat")
		const firstTime, times = 13, 4 // its own in user and kernel mode, and the same of its children
		if fields := strings.Fields(string(stat)); len(fields) >= firstTime+times {
			for _, field := range fields[firstTime:][:times] {
				var ticks float64
				_, _ = fmt.Sscan(field, &ticks)
				total += ticks
			}
		}
	}
	return total
}
