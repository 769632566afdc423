package ab

import (
	"slices"

	"github.com/lexfs/lexfs/bench/internal/compare"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

// Agreement is what the comparison of bytes found.
type Agreement string

// The findings.
const (
	Identical Agreement = "identical"
	Unsteady  Agreement = "the job differs from itself"
	Changed   Agreement = "changed by lexfs"
)

// Result is everything that one comparison found.
type Result struct {
	cluster.Setting
	Command []string `json:"command"`
	Order   []string `json:"order"` // the sides as they were run

	Verdict stats.Verdict `json:"verdict"` // of lexfs, by total time
	Speedup float64       `json:"speedup"`
	Direct  Side          `json:"direct"`
	Lexfs   Side          `json:"lexfs"`

	Large    []LargeFile `json:"large_files"` // the largest first
	AllLarge FileTimes   `json:"all_large_files,omitzero"`

	Bytes    Agreement            `json:"bytes"`
	Written  int64                `json:"bytes_written"` // in the files that the first run made or changed
	Compared int64                `json:"bytes_compared"`
	Files    int                  `json:"files_compared"`
	Judged   int                  `json:"files_compared_by_command"` // not among those above
	Unsteady []compare.Difference `json:"differs_from_itself"`
	Changed  []compare.Difference `json:"changed_by_lexfs"`
	Ghosts   []compare.Difference `json:"ignored_ghosts"`
	Kept     string               `json:"kept,omitempty"`     // the directory with the runs that differ
	Fallback string               `json:"fallback,omitempty"` // why lexfs's side ran directly
	Notes    []string             `json:"notes"`
}

// Side holds the samples of the runs with lexfs, or of those without.
type Side struct {
	Job      stats.Series `json:"job_seconds"`
	Durable  stats.Series `json:"durable_seconds"`
	Total    stats.Series `json:"total_seconds"`
	CPU      stats.Series `json:"cpu_seconds"`
	CPUPerGB stats.Series `json:"cpu_seconds_per_gb,omitzero"`

	name        string
	differences []compare.Difference // from the first direct run, over all runs
}

func newResult(setting cluster.Setting, command []string) *Result {
	return &Result{Setting: setting, Command: command, Direct: Side{name: "direct"}, Lexfs: Side{name: "lexfs"}, Large: []LargeFile{}, Notes: []string{}}
}

func (s *Side) add(t timing, written int64) {
	s.Job.Add(t.job.Seconds())
	s.Durable.Add((t.job + t.sync).Seconds())
	s.Total.Add((t.job + t.sync + t.mounting).Seconds())
	s.CPU.Add(t.cpu.Seconds())
	if written >= 1e6 { // with less, the figure would be that of starting processes
		s.CPUPerGB.Add(t.cpu.Seconds() / (float64(written) / 1e9))
	}
}

func (r *Result) note(text string) {
	if !slices.Contains(r.Notes, text) {
		r.Notes = append(r.Notes, text)
	}
}

func (r *Result) judgeTimes() {
	r.Verdict, r.Speedup = stats.Compare(r.Lexfs.Total, r.Direct.Total), r.Direct.Total.Median/r.Lexfs.Total.Median
	if r.Fallback != "" {
		r.Verdict = stats.Noisy
	}
}

// place is a file's ghost sites, or the rest of it.
type place struct {
	path   string
	ghosts bool
}

// judgeBytes blames lexfs for a place only if the direct runs agree on it.
func (r *Result) judgeBytes(reference compare.Reference) {
	var ghosts []compare.Difference
	failing := func(side Side) []compare.Difference {
		return slices.DeleteFunc(merge(side.differences), func(d compare.Difference) bool {
			ignored := d.Ghosts && reference.IgnoreGhosts
			if ignored {
				ghosts = append(ghosts, d)
			}
			return ignored
		})
	}
	r.Unsteady, r.Changed, r.Bytes = failing(r.Direct), []compare.Difference{}, Identical
	unsteady, namesVary := map[place]bool{}, false
	for _, d := range r.Unsteady {
		unsteady[place{d.Path, d.Ghosts}], r.Bytes = true, Unsteady
		namesVary = namesVary || reference.Files[d.Path] == nil
	}
	for _, d := range failing(r.Lexfs) {
		if !unsteady[place{d.Path, d.Ghosts}] && (!namesVary || reference.Files[d.Path] != nil) {
			r.Changed, r.Bytes = append(r.Changed, d), Changed
		}
	}
	r.Ghosts = merge(ghosts)
}

// merge leaves one difference for each place, which covers those of all runs.
func merge(all []compare.Difference) []compare.Difference {
	merged, index := []compare.Difference{}, map[place]int{}
	for _, d := range all {
		at := place{d.Path, d.Ghosts}
		if i, seen := index[at]; seen {
			merged[i] = merged[i].Join(d)
		} else {
			index[at], merged = len(merged), append(merged, d)
		}
	}
	return merged
}
