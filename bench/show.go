package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/size"
)

// step picks one of an outcome's measures.
type step func(*wayResult) samples

func written(o *wayResult) samples  { return o.Write }
func held(o *wayResult) samples     { return o.Held }
func coldRead(o *wayResult) samples { return o.ColdRead }
func warmRead(o *wayResult) samples { return o.WarmRead }

// column is one figure of every way, in a table and as a plot.
type column struct {
	head, title, unit string
	step              step
}

const (
	rate    = "MB/s"
	seconds = "seconds"
	cpu     = "CPU seconds per GB"
)

var (
	writeColumns = []column{
		{"durable MB/s", "Write, until durable", rate, written},
		{"held up, s", "Time held up, without fsync", seconds, held},
		{"CPU s/GB", "Processor time of a durable write", cpu, written},
	}
	readColumns = []column{
		{"cold MB/s", "Cold read", rate, coldRead},
		{"warm MB/s", "Warm read", rate, warmRead},
		{"CPU s/GB", "Processor time of a cold read", cpu, coldRead},
	}
)

func (c column) series(o *wayResult) stats.Series {
	m := c.step(o)
	return map[string]stats.Series{rate: m.Rate, seconds: m.Seconds, cpu: m.CPU}[c.unit]
}

// chart is a plot of the column on one scale, or across several.
func (c column) chart(scales ...*scaleResult) page.Chart {
	chart := page.Chart{Title: c.title, Unit: c.unit, Better: "lower"}
	if c.unit == rate {
		chart.Better = "higher"
	}
	for i, o := range scales[0].Ways {
		entry, measured := page.Entry{Name: o.Name, Kind: benchmark.WayNamed(o.Name).Kind}, false
		for _, s := range scales {
			entry.Series = append(entry.Series, c.series(s.Ways[i]))
			measured = measured || c.step(s.Ways[i]).taken()
		}
		if measured {
			chart.Entries = append(chart.Entries, entry)
		}
	}
	for _, s := range scales {
		if len(scales) > 1 {
			chart.Nodes = append(chart.Nodes, s.Nodes)
		}
	}
	return chart
}

// Page presents the result.
func (r *results) Page() page.Page {
	last := r.Scales[len(r.Scales)-1]
	run := int64(0)
	for _, run = range last.Runs(0) {
		break
	}
	p := page.Page{
		Title: "lexfs bench", Verdict: r.verdict(), Failed: r.Failed(), Notes: slices.Concat(r.Notes, r.skips()), Method: method,
		Facts: append(r.Facts(),
			page.Fact{Name: "Array", Value: fmt.Sprintf("%s sites of %d bytes, %s", lattice.Dots(last.Global), last.Element, size.Format(last.Bytes))},
			page.Fact{Name: "Grid", Value: fmt.Sprintf("%s: %s, with up to %s each in runs of %d bytes",
				lattice.Dots(last.Grid), page.Count(last.Ranks, "rank"), size.Format(last.BlockBytes(0)), run)},
			page.Fact{Name: "Samples", Value: fmt.Sprintf("%d of each way, shown as median (least-greatest)", r.Repeat)}),
	}
	if r.BackingRate > 0 {
		p.Facts = append(p.Facts, page.Fact{Name: "Simulated link", Value: fmt.Sprintf(
			"each node moves at most %s MB/s to and from the backing, with no cache before it", stats.Round(float64(r.BackingRate)/1e6))})
	}
	if len(r.Scales) > 1 {
		scan := page.Section{Title: "The same block per rank on more nodes"}
		for _, c := range slices.Concat(writeColumns[:2], readColumns[:2]) {
			if chart := c.chart(r.Scales...); len(chart.Entries) > 0 {
				scan.Charts = append(scan.Charts, chart)
			}
		}
		p.Sections = append(p.Sections, scan)
	}
	for _, s := range r.Scales {
		where := " on " + page.Count(s.Nodes, "node")
		for _, section := range []page.Section{s.section("Writing"+where, writeColumns), s.section("Reading"+where, readColumns)} {
			if s != last {
				section.Charts = nil
			}
			if len(section.Table) > 1 {
				p.Sections = append(p.Sections, section)
			}
		}
	}
	for _, o := range last.Ways {
		if w := benchmark.WayNamed(o.Name); o.Skipped == "" {
			p.Terms = append(p.Terms, page.Fact{Name: w.Name, Value: w.About})
		}
	}
	return p
}

func (s *scaleResult) section(title string, columns []column) page.Section {
	section := page.Section{Title: title, Table: [][]string{{"way"}}}
	first := columns[0]
	columns = slices.DeleteFunc(slices.Clone(columns), func(c column) bool { return len(c.chart(s).Entries) == 0 })
	for _, c := range columns {
		section.Charts, section.Table[0] = append(section.Charts, c.chart(s)), append(section.Table[0], c.head)
	}
	raw := s.best(first.step, func(w benchmark.Way) bool { return w.Kind == page.Control })
	if raw != nil {
		section.Table[0] = slices.Insert(section.Table[0], 2, "of raw")
	}
	for _, o := range s.Ways {
		if !o.Verified || len(columns) == 0 {
			continue
		}
		row := []string{o.Name}
		for _, c := range columns {
			row = append(row, c.series(o).String())
		}
		if raw != nil {
			row = slices.Insert(row, 2, fmt.Sprintf("%.2f", first.series(o).Median/first.series(raw).Median))
		}
		section.Table = append(section.Table, row)
	}
	return section
}

// best is the fastest of the ways that match, or nil.
func (s *scaleResult) best(at step, match func(benchmark.Way) bool) (best *wayResult) {
	for _, o := range s.Ways {
		if match(benchmark.WayNamed(o.Name)) && at(o).taken() && (best == nil || at(o).Seconds.Median < at(best).Seconds.Median) {
			best = o
		}
	}
	return best
}

func (r *results) verdict() string {
	if r.Failed() {
		return strings.Join(r.failures(), "\n")
	}
	s, lines := r.Scales[len(r.Scales)-1], []string{"Every byte was right."}
	for _, c := range []struct {
		title string
		step  step
	}{{"Durable write", written}, {"Write without fsync", held}, {"Cold read", coldRead}} {
		ours := s.best(c.step, func(w benchmark.Way) bool { return w.Kind == page.Lexfs })
		for _, apart := range []bool{false, true} {
			theirs := s.best(c.step, func(w benchmark.Way) bool { return w.Kind == page.Direct && (w.Apart || !apart) })
			if ours == nil || theirs == nil {
				break
			}
			rival, a, b := "the best without it", c.step(ours).Seconds, c.step(theirs).Seconds
			if apart {
				rival = "the best MPI way with the nodes apart"
			}
			lines = append(lines, fmt.Sprintf("%s: lexfs at best (%s) has %.2f times the speed of %s (%s): %s.",
				c.title, ours.Name, b.Median/a.Median, rival, theirs.Name, stats.Compare(a, b)))
			if benchmark.WayNamed(theirs.Name).Apart {
				break
			}
		}
	}
	if r.BackingRate > 0 {
		lines = append(lines, "These figures are simulated: --backing-rate sets their limit.")
	}
	return strings.Join(lines, "\n")
}

func (r *results) failures() (lines []string) {
	for _, s := range r.Scales {
		for _, o := range s.Ways {
			if o.Error != "" {
				lines = append(lines, fmt.Sprintf("%s failed on %s: %s", o.Name, page.Count(s.Nodes, "node"), o.Error))
			}
		}
	}
	return lines
}

// skips has a line for each reason.
func (r *results) skips() (lines []string) {
	var reasons []string
	names := map[string][]string{}
	for _, o := range r.Scales[len(r.Scales)-1].Ways {
		if o.Skipped != "" && names[o.Skipped] == nil {
			reasons = append(reasons, o.Skipped)
		}
		names[o.Skipped] = append(names[o.Skipped], o.Name)
	}
	for _, reason := range reasons {
		lines = append(lines, fmt.Sprintf("Skipped %s: %s", strings.Join(names[reason], ", "), reason))
	}
	return lines
}

var method = []string{
	"A round takes one sample of each way, and every other round runs backwards. Each write has a fresh directory and fresh daemons.",
	"A time runs from the first rank's open to the last rank's close. A durable write includes fsync and, through lexfs, a sync of the whole job. Starting and stopping daemons is not timed.",
	"Before a cold read every node drops the file from its page cache and the daemons are restarted. The file servers' caches are out of reach. The warm read follows at once.",
	"Every file is read back without lexfs and compared with what belongs there, and so is every buffer that was read.",
	"Processor time is that of the ranks and the daemons, without the backing filesystem's own processes. MB and GB are decimal.",
	stats.Rule,
}
