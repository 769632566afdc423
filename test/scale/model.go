package main

import (
	"context"
	"fmt"
	"slices"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

// costs is all that the model takes from measurement.
type costs struct {
	perByte, perMessage float64 // CPU seconds, of ranks and daemons
	// What each further node adds: to the messages of the busiest daemon beyond the mean, and to the
	// greatest peak RSS.
	homeMessages, rss float64
	baseRSS           float64
}

// costs writes the same bytes in few messages and in many, which separates the cost of each.
func (o options) costs(ctx context.Context, writes []write) (c costs, err error) {
	shape := o.shape(8, 8, 8, 16, 32)
	var seconds, messages [2]stats.Series
	for round := range o.repeat {
		log.Info().Msgf("the cost of a byte and of a message, round %d of %d", round+1, o.repeat)
		for i, method := range []ranks.Method{ranks.Blocks, ranks.Strided} {
			w, err := o.write(ctx, 4, shape, method, nil)
			if err != nil {
				return c, err
			}
			seconds[i].Add(w.span.CPU.Seconds() + floats.Sum(w.cpu())/1e9)
			messages[i].Add(floats.Sum(w.messages()))
		}
	}
	c.perMessage = max(0, (seconds[1].Median-seconds[0].Median)/max(1, messages[1].Median-messages[0].Median))
	c.perByte = max(0, seconds[0].Median-c.perMessage*messages[0].Median) / float64(shape.Bytes())

	var nodes, home, rss []float64
	for _, w := range writes {
		nodes = append(nodes, float64(len(w.after)))
		home = append(home, slices.Max(w.messages())-stat.Mean(w.messages(), nil))
		rss = append(rss, slices.Max(each(w.after, peakRSS)))
	}
	if c.baseRSS = rss[0]; slices.Min(nodes) < slices.Max(nodes) {
		_, c.homeMessages = stat.LinearRegression(nodes, home, nil, false)
		c.baseRSS, c.rss = stat.LinearRegression(nodes, rss, nil, false)
	}
	c.homeMessages, c.rss = max(0, c.homeMessages), max(0, c.rss)
	return c, nil
}

// machine is all that the model assumes. Rates are in MB/s.
type machine struct{ cores, link, storage, filesystem float64 }

// The modelled job is the case that lexfs was built for: 151 MB for each rank, in runs of 4,608 bytes.
const (
	ranksPerNode = 8
	extent       = 4 << 20
	largestWrite = 1 << 20 // that FUSE hands over
)

var modelBlock = []int64{8, 8, 32, 128}

// fragments counts the pieces that a rank's block is cut into, written as one stream and run by run.
func fragments(s lattice.Shape) (stream, runs float64) {
	packed, last := int64(0), [2]int64{-1}
	for off, n := range s.Runs(0) {
		if at := [2]int64{packed / largestWrite, off / extent}; at != last {
			stream, last = stream+1, at
		}
		packed, runs = packed+n, runs+1
	}
	return stream, runs
}

// predict gives a job's MB/s and its limit. Processors, network and storage work at once, so the
// slowest sets the pace, and the home's messages add to it one after another.
func (m machine) predict(c costs, nodes int, bytes, calls float64) (rate float64, limit string) {
	limits := []string{"processors", "network", "node's storage", "filesystem"}
	times := []float64{
		(bytes*c.perByte + 2*calls*c.perMessage) / m.cores, // a call is a request and a reply
		bytes / 1e6 / m.link,
		bytes / 1e6 / m.storage,
		bytes / 1e6 / m.filesystem * float64(nodes),
	}
	slowest := floats.MaxIdx(times)
	home := c.homeMessages * float64(nodes*ranksPerNode) * 2 * c.perMessage
	if limit = limits[slowest]; home > times[slowest] {
		limit = "home"
	}
	return float64(nodes) * bytes / 1e6 / (times[slowest] + home), limit
}

func (m machine) model(c costs) page.Page {
	table := [][]string{{"nodes", "blocks or interposer MB/s", "limit", "strided posix MB/s", "limit", "peak RSS MiB"}}
	for nodes := 128; nodes <= 2048; nodes *= 2 {
		grid := lattice.StandardGrid(nodes * ranksPerNode)
		shape := lattice.Shape{Global: lattice.Tile(modelBlock, grid), Grid: grid, Element: element}
		stream, runs := fragments(shape)
		row := []string{fmt.Sprint(nodes)}
		for _, calls := range []float64{stream, runs} {
			rate, limit := m.predict(c, nodes, float64(shape.BlockBytes(0)*ranksPerNode), calls*ranksPerNode)
			row = append(row, stats.Round(rate), limit)
		}
		table = append(table, append(row, stats.Round((c.baseRSS+c.rss*float64(nodes))/mebibyte)))
	}
	return page.Page{
		Sections: []page.Section{
			{Title: "Measured costs", Table: [][]string{
				{"CPU seconds per GB", stats.Round(c.perByte * 1e9)},
				{"CPU microseconds per message, with its trip through FUSE", stats.Round(c.perMessage * 1e6)},
				{"messages at the busiest daemon, per further rank", stats.Round(c.homeMessages)},
				{"KiB of peak RSS per further node", stats.Round(c.rss / 1024)},
			}},
			{Title: "A MODEL, not a measurement: real nodes with 8 ranks of 151 MB each", Table: table},
		},
		Verdict: fmt.Sprintf("The model assumes %g cores, a link of %g MB/s and storage of %g MB/s for each node, and %.0f MB/s for the filesystem.\n"+
			"It leaves out network latency and congestion, and locks in the filesystem. RSS is a straight line through the measured jobs, at their --memory.",
			m.cores, m.link, m.storage, m.filesystem),
	}
}
