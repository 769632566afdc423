package watch

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

// Log is what one watcher saw. Its times count from the watcher's start, so nodes' clocks need not agree.
type Log struct {
	Events []Event
	Dirs   []string // those that it watched
	Lost   bool     // the kernel had no room for an event or for a directory
}

// Event is a close after writing, with the time since the open, or else a rename.
type Event struct {
	Span
	Name, RenamedTo string
}

// Span is a stretch of time.
type Span struct{ From, To time.Duration }

// File is what all watchers saw of a file.
type File struct {
	Spans   []Span
	Names   []string // those under which it was written
	Partial bool     // another node made its directory, so some watchers did not know of it
}

// Merge joins the logs of watchers that started together, by the names that files had in the end.
func Merge(logs []Log) map[string]File {
	var all []Event
	watchers := map[string]int{}
	for _, log := range logs {
		all = append(all, log.Events...)
		for _, dir := range slices.Compact(slices.Sorted(slices.Values(log.Dirs))) {
			watchers[dir]++
		}
	}
	slices.SortStableFunc(all, func(a, b Event) int { return cmp.Compare(a.To, b.To) })
	files := map[string]File{}
	move := func(from, to string) {
		if f, ok := files[from]; ok {
			delete(files, from)
			files[to] = files[to].Join(f)
		}
	}
	for _, e := range all {
		switch {
		case e.RenamedTo == "":
			files[e.Name] = files[e.Name].Join(File{[]Span{e.Span}, []string{e.Name}, watchers[path.Dir(e.Name)] < len(logs)})
		case watchers[e.Name] == 0:
			move(e.Name, e.RenamedTo)
		default:
			for _, name := range slices.Collect(maps.Keys(files)) {
				if rest, ok := strings.CutPrefix(name, e.Name+"/"); ok {
					move(name, path.Join(e.RenamedTo, rest))
				}
			}
		}
	}
	return files
}

// Join adds g to f, whose slices it may reuse.
func (f File) Join(g File) File {
	return File{append(f.Spans, g.Spans...), append(f.Names, g.Names...), f.Partial || g.Partial}
}

// Open is the time in which any process had the file open to write.
func (f File) Open() (total time.Duration) {
	var end time.Duration
	for _, s := range slices.SortedFunc(slices.Values(f.Spans), func(a, b Span) int { return cmp.Compare(a.From, b.From) }) {
		total += max(s.To-max(s.From, end), 0)
		end = max(end, s.To)
	}
	return total
}
