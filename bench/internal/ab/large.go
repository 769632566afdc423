package ab

import (
	"cmp"
	"slices"

	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/benchmark/watch"
	"github.com/lexfs/lexfs/internal/counters"
)

// large is the size from which daemons keep a file's figures.
const large = 1 << 20

// FileTimes is how long files were open for writing, in each run that saw them.
type FileTimes struct {
	Direct  stats.Series  `json:"direct_seconds,omitzero"`
	Lexfs   stats.Series  `json:"lexfs_seconds,omitzero"`
	Verdict stats.Verdict `json:"verdict"`
}

// LargeFile is a file that the job wrote, or the blocks of one checkpoint.
type LargeFile struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
	FileTimes
	// The mean sizes of writes are those of the last run through lexfs, or 0 if the daemons saw none.
	JobWrite     int64 `json:"job_write_bytes"`
	BackingWrite int64 `json:"backing_write_bytes"`
}

// fileOf is the name under which a file is reported.
func (c *comparison) fileOf(name string) string {
	if block, ok := c.Rules.Match(name); ok {
		return block.File
	}
	return name
}

// chooseLarge takes the sizes of what the first run wrote.
func (r *Result) chooseLarge(sizes map[string]int64) {
	for name, size := range sizes {
		if size >= large {
			r.Large = append(r.Large, LargeFile{Path: name, Bytes: size})
		}
	}
	slices.SortFunc(r.Large, func(a, b LargeFile) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Path, b.Path)) })
}

// timeFiles adds one run's samples.
func (c *comparison) timeFiles(side *Side, taken timing) {
	r := c.result
	if len(r.Large) == 0 {
		return
	}
	if slices.ContainsFunc(taken.logs, func(log watch.Log) bool { return log.Lost }) {
		r.note("Some runs have no times for their files: raise the kernel's limits in /proc/sys/fs/inotify.")
		return
	}
	seen := map[string]watch.File{}
	for name, f := range watch.Merge(taken.logs) {
		name = c.fileOf(name)
		seen[name] = seen[name].Join(f)
	}
	add := func(t *FileTimes, f watch.File) {
		series := &t.Direct
		if side == &r.Lexfs {
			series = &t.Lexfs
		}
		if open := f.Open(); open > 0 {
			series.Add(open.Seconds())
		}
		if t.Verdict = stats.Compare(t.Lexfs, t.Direct); r.Fallback != "" {
			t.Verdict = stats.Noisy
		}
	}
	var all watch.File
	for i := range r.Large {
		l := &r.Large[i]
		f := seen[l.Path]
		add(&l.FileTimes, f)
		all = all.Join(f)
		if f.Open() == 0 {
			r.note("Some large files have no time in some runs: they were written too quickly, or never closed in a directory that was watched.")
		}
		if taken.mounted {
			l.JobWrite, l.BackingWrite = c.meanWrites(append(f.Names, l.Path), taken.files)
		}
	}
	if add(&r.AllLarge, all); all.Partial {
		r.note("A file in a directory that the job made is timed only on the node that made the directory. Bring the directory in with --input to time all nodes.")
	}
}

// meanWrites uses what the daemons counted under each of a file's names.
func (c *comparison) meanWrites(names []string, counted map[string]counters.Counters) (byJob, toBacking int64) {
	for _, name := range names {
		names = append(names, c.fileOf(name))
	}
	var sum counters.Counters
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		sum.Add(counted[name])
	}
	return sum.BytesIn / max(sum.WritesIn, 1), sum.BytesOut / max(sum.WritesOut, 1)
}
