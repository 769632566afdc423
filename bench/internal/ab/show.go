package ab

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/bench/internal/compare"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/size"
)

const mostListed = 20

// Page presents the result.
func (r *Result) Page() page.Page {
	p := page.Page{
		Title: "lexfs ab", Verdict: r.verdict(), Failed: r.Bytes != Identical, Notes: r.Notes, Method: method,
		Facts: slices.Concat([]page.Fact{{Name: "Command", Value: quote(r.Command...)}}, r.Facts(), []page.Fact{
			{Name: "Written", Value: size.Format(r.Written) + " by each run"},
			{Name: "Samples", Value: fmt.Sprintf("%d of each side, shown as median (least-greatest)", len(r.Direct.Total.Samples))},
		}),
	}
	p.Sections = slices.Concat(listing("Files that lexfs changed", r.Changed), listing("Files that differ between direct runs", r.Unsteady))

	times := page.Section{Title: "Time", Table: [][]string{{"", "direct", "lexfs", "ratio"}}}
	for _, m := range []struct {
		title, unit   string
		direct, lexfs stats.Series
	}{
		{"Until the job ends", "seconds", r.Direct.Job, r.Lexfs.Job},
		{"Until its files are durable", "seconds", r.Direct.Durable, r.Lexfs.Durable},
		{"In all, with mounting", "seconds", r.Direct.Total, r.Lexfs.Total},
		{"Processor time", "CPU seconds per GB", r.Direct.CPUPerGB, r.Lexfs.CPUPerGB},
	} {
		if m.direct.Median == 0 {
			continue
		}
		times.Table = append(times.Table, []string{m.title + ", " + m.unit, m.direct.String(), m.lexfs.String(), fmt.Sprintf("%.2f", m.lexfs.Median/m.direct.Median)})
		times.Charts = append(times.Charts, page.Chart{Title: m.title, Unit: m.unit, Better: "lower", Entries: []page.Entry{
			{Name: "direct", Kind: page.Direct, Series: []stats.Series{m.direct}},
			{Name: "lexfs", Kind: page.Lexfs, Series: []stats.Series{m.lexfs}},
		}})
	}
	p.Sections = append(p.Sections, times)
	return p
}

func listing(title string, differences []compare.Difference) []page.Section {
	if len(differences) == 0 {
		return nil
	}
	table := [][]string{{"file", "difference from the first direct run"}}
	for _, d := range differences[:min(len(differences), mostListed)] {
		table = append(table, []string{quote(d.Path), d.Detail})
	}
	if more := len(differences) - mostListed; more > 0 {
		table = append(table, []string{"...", fmt.Sprintf("and %d more, which --json lists", more)})
	}
	return []page.Section{{Title: title, Table: table, Prose: true}}
}

func (r *Result) verdict() string {
	var lines []string
	switch r.Bytes {
	case Identical:
		lines = append(lines, fmt.Sprintf("The outputs are identical: %s in %s.", size.Format(r.Compared), page.Count(r.Files, "file")))
	case Changed:
		lines = append(lines, fmt.Sprintf("The outputs differ: lexfs changed %s on which the direct runs agree.", page.Count(len(r.Changed), "file")))
	}
	if len(r.Unsteady) > 0 {
		lines = append(lines, fmt.Sprintf("The job differs from itself, without lexfs, in %s. Leave out what differs by nature, as with --ignore %s",
			page.Count(len(r.Unsteady), "file"), quote(r.Unsteady[0].AsIgnore())))
	}
	if r.Kept != "" {
		lines = append(lines, "The runs that differ are kept in "+r.Kept)
	}
	times := fmt.Sprintf("%s s against %s s directly, %.2f times the speed", stats.Round(r.Lexfs.Total.Median), stats.Round(r.Direct.Total.Median), r.Speedup)
	switch {
	case r.Fallback != "":
		lines = append(lines, "No verdict on speed: lexfs could not mount, and its side ran directly ("+r.Fallback+").")
	case r.Verdict == stats.Noisy:
		lines = append(lines, fmt.Sprintf("Verdict: %s. lexfs took %s; more runs (--repeat) may settle it.", r.Verdict, times))
	default:
		lines = append(lines, fmt.Sprintf("Verdict: lexfs is %s: %s.", r.Verdict, times))
	}
	return strings.Join(lines, "\n")
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// quote writes words as a shell would read them.
func quote(words ...string) string {
	words = slices.Clone(words)
	for i, word := range words {
		if !plainWord.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

var method = []string{
	"Each run has a fresh directory with the same path. Pairs of runs alternate in order: direct, lexfs, lexfs, direct.",
	"Inputs are copied in before the clock starts, and dropped from every node's page cache unless --cache warm is given.",
	"After the job, every node syncs all its files, on both sides. The verdict is on the time in all, which includes starting and stopping the daemons.",
	"Every run is compared byte for byte with the first direct run. Block files are cut out of their global file by the rules.",
	stats.Rule,
}
