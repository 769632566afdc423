// Package report turns the daemons' counters into what people and monitors
// read: the lines at the end of a run, lexfs status, and Prometheus metrics.
package report

import (
	"cmp"
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/wire"
)

// Node is a snapshot of one daemon.
type Node struct {
	Job         string             `json:"job"`
	Host        string             `json:"host"`
	Addr        string             `json:"addr"`
	Node        int                `json:"node"`
	Nodes       int                `json:"nodes"`
	Dead        []int              `json:"dead"` // peers that this node has given up on
	Uptime      time.Duration      `json:"uptime_ns"`
	Shuffle     counters.Stats     `json:"shuffle"`
	Wire        wire.Stats         `json:"wire"`
	Views       int64              `json:"views"`      // installed by the interposer
	DoorBytes   int64              `json:"door_bytes"` // written or read through the side door
	Attempts    int64              `json:"attempts"`   // to use a file, whether or not they were refused
	PeakRSS     int64              `json:"peak_rss"`
	CPU         time.Duration      `json:"cpu_ns"`
	Goroutines  int                `json:"goroutines"`
	Descriptors int                `json:"descriptors"`
	Failures    []counters.Failure `json:"failures"`
	Warnings    []string           `json:"warnings"`
	Unfinished  []home.Progress    `json:"unfinished"` // checkpoints that have their home here
}

// Job is the sum of its nodes, and the object that lexfs status --json prints.
type Job struct {
	Job        string             `json:"job"`
	Nodes      int                `json:"nodes"`
	Missing    []int              `json:"missing"` // nodes that gave no snapshot
	Memory     int64              `json:"memory"`
	MemoryUsed int64              `json:"memory_used"`
	OpenFiles  int                `json:"open_files"` // a file counts once for each node that has it open
	Total      counters.Counters  `json:"total"`
	Files      []File             `json:"files"` // oldest first
	Failures   []counters.Failure `json:"failures"`
	Peers      []Node             `json:"peers"`
}

// File is the whole job's work on one file.
type File struct {
	counters.FileStats
	Writers int `json:"writers"` // nodes
}

// Sum adds up the nodes' snapshots.
func Sum(nodes []Node) Job {
	job := Job{Missing: []int{}, Files: sumFiles(nodes), Failures: []counters.Failure{}, Peers: slices.Clone(nodes)}
	slices.SortFunc(job.Peers, func(a, b Node) int { return cmp.Compare(a.Node, b.Node) })
	answered, failed := map[int]bool{}, map[[2]string]bool{}
	for _, n := range job.Peers {
		answered[n.Node] = true
		job.Job, job.Nodes = n.Job, n.Nodes
		job.Memory += n.Shuffle.Memory
		job.MemoryUsed += n.Shuffle.MemoryUsed
		job.OpenFiles += n.Shuffle.OpenFiles
		job.Total.Add(n.Shuffle.Total)
		for _, f := range n.Failures {
			if key := [2]string{f.Path, f.Cause}; !failed[key] {
				failed[key] = true
				job.Failures = append(job.Failures, f)
			}
		}
	}
	for node := range job.Nodes {
		if !answered[node] {
			job.Missing = append(job.Missing, node)
		}
	}
	return job
}

func sumFiles(nodes []Node) []File {
	files, index := []File{}, map[uint64]int{}
	for _, n := range nodes {
		for _, share := range n.Shuffle.Files {
			i, ok := index[share.ID]
			if !ok {
				i = len(files)
				index[share.ID] = i
				files = append(files, File{FileStats: counters.FileStats{ID: share.ID, Path: share.Path}})
			}
			files[i].add(share)
		}
	}
	slices.SortStableFunc(files, func(a, b File) int { return a.First.Compare(b.First) })
	return joinReadings(files)
}

// joinReadings gives one entry to a file that ranks read one after another,
// although each opening has an id of its own. Each writing keeps its entry.
func joinReadings(files []File) []File {
	joined, reading := files[:0], map[string]int{}
	for _, f := range files {
		i, ok := reading[f.Path]
		switch {
		case f.WritesIn > 0:
			delete(reading, f.Path)
		case ok:
			joined[i].add(f.FileStats)
			continue
		default:
			reading[f.Path] = len(joined)
		}
		joined = append(joined, f)
	}
	return joined
}

func (f *File) add(share counters.FileStats) {
	f.Add(share.Counters)
	f.Size = max(f.Size, share.Size)
	if share.WritesIn > 0 {
		f.Writers++
	}
	// A node that only stores extents may know the file by a hidden name.
	if share.WritesIn+share.Reads > 0 || f.Path == "" {
		f.Path = share.Path
	}
	if f.First.IsZero() || !share.First.IsZero() && share.First.Before(f.First) {
		f.First = share.First
	}
	if share.Last.After(f.Last) {
		f.Last = share.Last
	}
}

// span is the time from the first work on the file to the last.
func (f *File) span() time.Duration {
	if f.First.IsZero() {
		return 0
	}
	return f.Last.Sub(f.First)
}
