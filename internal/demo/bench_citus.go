package demo

import (
	"context"
	"fmt"
	"os"
	"strings"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
)

// usage is what one node of Citus has spent, or its share of what all have.
type usage struct {
	CPU     float64 `json:"cpu"` // on Linux
	Log     float64 `json:"log"`
	Storage float64 `json:"storage"`
}

func (u usage) String() string {
	return fmt.Sprintf("%.0f/%.0f/%.0f", 100*u.CPU, 100*u.Log, 100*u.Storage)
}

// usageOf returns the coordinator's usage, and then each worker's. It is empty without a cluster.
func usageOf(ctx context.Context, cluster *embedded.Citus) (all []usage, err error) {
	if cluster == nil {
		return nil, nil
	}
	for _, node := range append([]*embedded.Server{cluster.Coordinator}, cluster.Workers...) {
		db, err := postgres.Open(node.URL, postgres.Options{})
		if err != nil {
			return nil, err
		}
		u := usage{CPU: cpuTicks(node.PID())}
		err = db.QueryRowContext(ctx, `SELECT pg_current_wal_insert_lsn() - '0/0', pg_database_size(current_database())`).Scan(&u.Log, &u.Storage)
		db.Close()
		if err != nil {
			return nil, err
		}
		all = append(all, u)
	}
	return all, nil
}

// sharesOf returns each node's share of what was spent between two readings.
func sharesOf(before, after []usage) (shares []usage) {
	var total usage
	for i := range after {
		spent := usage{after[i].CPU - before[i].CPU, after[i].Log - before[i].Log, after[i].Storage - before[i].Storage}
		total = usage{total.CPU + spent.CPU, total.Log + spent.Log, total.Storage + spent.Storage}
		shares = append(shares, spent)
	}
	for i, spent := range shares {
		shares[i] = usage{spent.CPU / max(total.CPU, 1), spent.Log / max(total.Log, 1), spent.Storage / max(total.Storage, 1)}
	}
	return shares
}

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
