package ab

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/bench/internal/compare"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/size"
)

const (
	mostListed  = 20
	mostPlotted = 6
	mostAdvised = 40 // flags
)

// Page presents the result.
func (r *Result) Page() page.Page {
	p := page.Page{
		Title: "lexfs ab", Verdict: r.verdict(), Failed: r.Bytes != Identical, Notes: r.Notes, Method: method,
		Facts: slices.Concat([]page.Fact{{Name: "Command", Value: quote(r.Command...)}}, r.Facts(), []page.Fact{
			{Name: "Written", Value: size.Format(r.Written) + " by each run"},
			{Name: "Samples", Value: fmt.Sprintf("%d of each side, shown as median (least-greatest)", len(r.Direct.Total.Samples))},
		}),
	}
	p.Sections = slices.Concat(listing("Files that lexfs changed", r.Changed), listing("Files that differ between direct runs", r.Unsteady),
		listing("Ghost sites that differ and are ignored", r.Ghosts))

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
		times.Charts = append(times.Charts, chart(m.title, m.unit, m.direct, m.lexfs))
	}
	if p.Sections = append(p.Sections, times); len(r.Large) > 0 {
		p.Sections = append(p.Sections, r.largeFiles())
	}
	return p
}

func chart(title, unit string, direct, lexfs stats.Series) page.Chart {
	return page.Chart{Title: title, Unit: unit, Better: "lower", Entries: []page.Entry{
		{Name: "direct", Kind: page.Direct, Series: []stats.Series{direct}},
		{Name: "lexfs", Kind: page.Lexfs, Series: []stats.Series{lexfs}},
	}}
}

func (t FileTimes) both() bool { return t.Direct.Median > 0 && t.Lexfs.Median > 0 }

func (r *Result) largeFiles() page.Section {
	s := page.Section{Title: "Large files: seconds open for writing, and the mean size of a write",
		Table: [][]string{{"file", "size", "direct", "lexfs", "ratio", "job's writes", "lexfs's writes"}}}
	bytes := func(n int64) string {
		if n == 0 {
			return "-"
		}
		return size.Format(n)
	}
	row := func(name string, l LargeFile) {
		ratio := "-"
		if l.both() {
			if ratio = fmt.Sprintf("%.2f", l.Lexfs.Median/l.Direct.Median); len(s.Charts) < mostPlotted {
				s.Charts = append(s.Charts, chart(name, "seconds", l.Direct, l.Lexfs))
			}
		}
		s.Table = append(s.Table, []string{name, bytes(l.Bytes), l.Direct.String(), l.Lexfs.String(), ratio, bytes(l.JobWrite), bytes(l.BackingWrite)})
	}
	if all := (LargeFile{FileTimes: r.AllLarge}); len(r.Large) > 1 {
		for _, l := range r.Large {
			all.Bytes += l.Bytes
		}
		row(fmt.Sprintf("All %d together", len(r.Large)), all)
	}
	for _, l := range r.Large[:min(len(r.Large), mostListed)] {
		row(quote(l.Path), l)
	}
	if more := len(r.Large) - mostListed; more > 0 {
		s.Table = append(s.Table, []string{fmt.Sprintf("and %d more in --json", more)})
	}
	return s
}

func listing(title string, differences []compare.Difference) []page.Section {
	if len(differences) == 0 {
		return nil
	}
	table := [][]string{{"file", "difference from the first direct run"}}
	for _, d := range differences[:min(len(differences), mostListed)] {
		table = append(table, []string{quote(d.Path), printable.Line(d.Detail)})
	}
	if more := len(differences) - mostListed; more > 0 {
		table = append(table, []string{"...", fmt.Sprintf("and %d more, which --json lists", more)})
	}
	return []page.Section{{Title: title, Table: table, Prose: true}}
}

func (r *Result) verdict() string {
	var lines []string
	if r.Bytes == Identical {
		lines = append(lines, r.sameness())
	}
	if ghosts, others := sortOut(r.Changed); r.Bytes == Changed {
		if len(others) > 0 {
			lines = append(lines, fmt.Sprintf("The outputs differ: lexfs changed %s on which the direct runs agree.", page.Count(len(others), "file")))
		}
		if ghosts > 0 {
			lines = append(lines, fmt.Sprintf("The outputs differ: in %s a restart would read other ghost sites than the job wrote. "+
				`If those at the array's edges hold values of their own, the rule needs edge = "keep". `+
				"If the code fills them all after a restart, give --ignore-ghosts.", page.Count(ghosts, "file")))
		}
	}
	ghosts, others := sortOut(r.Unsteady)
	if len(others) > 0 {
		lines = append(lines, fmt.Sprintf("The job differs from itself, without lexfs, in %s. Leave out what differs by nature, as with %s",
			page.Count(len(others), "file"), ignoreFlags(others)))
	}
	if ghosts > 0 {
		lines = append(lines, fmt.Sprintf("The job differs from itself, without lexfs, in the ghost sites of %s. "+
			"If the code fills them all after a restart, give --ignore-ghosts.", page.Count(ghosts, "file")))
	}
	if r.Kept != "" {
		lines = append(lines, "The runs that differ are kept in "+r.Kept)
	}
	if t := r.AllLarge; t.both() && r.Fallback == "" {
		lines = append(lines, fmt.Sprintf("Writing the large files took %s s through lexfs against %s s directly: %s.",
			stats.Round(t.Lexfs.Median), stats.Round(t.Direct.Median), t.Verdict))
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

// sameness says how much was found to be the same, and claims no more.
func (r *Result) sameness() string {
	text := fmt.Sprintf("The outputs are identical: %s in %s.", size.Format(r.Compared), page.Count(r.Files, "file"))
	if r.Judged > 0 {
		if r.Files == 0 {
			text = ""
		}
		text += fmt.Sprintf(" --compare finds no difference in %s.", page.Count(r.Judged, "file"))
	}
	if len(r.Ghosts) > 0 {
		text += fmt.Sprintf(" That leaves out ghost sites, which differ in %s.", page.Count(len(r.Ghosts), "file"))
	}
	return strings.TrimSpace(text)
}

// sortOut counts the differences in ghost sites, and returns the others.
func sortOut(all []compare.Difference) (ghosts int, others []compare.Difference) {
	others = slices.DeleteFunc(slices.Clone(all), func(d compare.Difference) bool { return d.Ghosts })
	return len(all) - len(others), others
}

// ignoreFlags leaves out the differences of as many files as fit in a message.
func ignoreFlags(differences []compare.Difference) string {
	var flags []string
	for _, d := range differences {
		texts := d.AsIgnores()
		if len(flags)+len(texts) > mostAdvised {
			break
		}
		for _, text := range texts {
			flags = append(flags, "--ignore "+quote(text))
		}
	}
	return strings.Join(flags, " ")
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
	return printable.Line(strings.Join(words, " "))
}

var method = []string{
	"Each run has a fresh directory with the same path. Pairs of runs alternate in order: direct, lexfs, lexfs, direct.",
	"Inputs are copied in before the clock starts, and dropped from every node's page cache unless --cache warm is given.",
	"After the job, every node syncs all its files, on both sides. The verdict is on the time in all, which includes starting and stopping the daemons.",
	"Every run is compared byte for byte with the first direct run. Block files are cut out of their global file by the rules, with their ghost sites.",
	"A large file has 1 MiB or more, and a checkpoint's blocks count as one. Its time runs from each open to the last close after writing, on any node, so it has neither the solver's time between dumps nor the final sync. The sizes of writes are counted by the daemons.",
	stats.Rule,
}
