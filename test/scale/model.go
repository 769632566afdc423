package main

import (
	"fmt"
	"time"

	"gonum.org/v1/gonum/floats"

	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

// machine is all that the model assumes. perGB is in CPU seconds, and rates are in MB/s.
type machine struct{ cores, perGB, link, storage, filesystem float64 }

// The modelled job is the case that lexfs was built for: a block of 8x8x32x128 sites for each rank.
const (
	ranksPerNode = 8
	blockBytes   = 8 * 8 * 32 * 128 * element
)

// moving gives the seconds in which each node's bytes are stored, and what limits that. Processors, network and
// storage work at once, so the slowest sets the pace.
func (m machine) moving(nodes int, bytes float64) (seconds float64, limit string) {
	times := []float64{bytes / 1e9 * m.perGB / m.cores, bytes / 1e6 / m.link, bytes / 1e6 / m.storage, bytes / 1e6 / m.filesystem * float64(nodes)}
	slowest := floats.MaxIdx(times)
	return times[slowest], []string{"processors", "network", "node's storage", "filesystem"}[slowest]
}

// model takes the homes' calls for each node, and the CPU time of one. No byte moves while a home is at work.
func (m machine) model(calls float64, each time.Duration) page.Page {
	const bytes = ranksPerNode * blockBytes
	table := [][]string{{"nodes", "bytes s", "limit", "homes s", "homes' share", "GB/s", "share on one core"}}
	for _, nodes := range []int{128, 1024, 9000} {
		moving, limit := m.moving(nodes, bytes)
		alone := calls * float64(nodes) * each.Seconds()
		homes := alone / m.cores
		share := func(homes float64) string { return stats.Round(100*homes/(homes+moving)) + "%" }
		table = append(table, []string{fmt.Sprint(nodes), stats.Round(moving), limit, stats.Round(homes), share(homes),
			stats.Round(float64(nodes) * bytes / 1e9 / (homes + moving)), share(alone)})
	}
	return page.Page{
		Sections: []page.Section{{Title: "A MODEL, not a measurement: real nodes with 8 ranks of 151 MB each", Table: table}},
		Verdict: fmt.Sprintf("The model takes %s calls for each node and %v of CPU for each call from this run.\n"+
			"It assumes for each node %g cores, %g CPU seconds for each GB, a link of %g MB/s and storage of %g MB/s, and %.0f MB/s for the filesystem.\n"+
			"It leaves out making connections, network latency and congestion, and locks in the filesystem.",
			stats.Round(calls), each.Round(time.Microsecond), m.cores, m.perGB, m.link, m.storage, m.filesystem),
	}
}
