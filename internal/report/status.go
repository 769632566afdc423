package report

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/size"
)

// statusFiles keeps the status on one screen. The JSON has all the files.
const statusFiles = 10

// Status writes the state of a job. Rates are since the snapshots in before, or
// since the daemons started if there are none.
func Status(w io.Writer, now, before []Node) {
	job := Sum(now)
	fmt.Fprintf(w, "job %s: %d of %d nodes up, memory %s of %s\n\n",
		printable.Name(job.Job), len(job.Peers), job.Nodes, size.Format(job.MemoryUsed), size.Format(job.Memory))
	peerTable(w, job, before)
	fmt.Fprintf(w, "\nwrites: %s\nreads:  %s\ntime:   %s\n", writes(job.Total), reads(job.Total), stages(job.Total))

	if len(job.Files) > 0 {
		fmt.Fprintln(w)
	}
	// Large files come first, so that logs cannot crowd them out. Among each kind the newest does.
	slices.Reverse(job.Files)
	files := append(slices.DeleteFunc(slices.Clone(job.Files), File.small), slices.DeleteFunc(job.Files, func(f File) bool { return !f.small() })...)
	for _, f := range files[:min(len(files), statusFiles)] {
		if f.WritesIn+f.Reads == 0 {
			fmt.Fprintf(w, "%s: not yet read or written\n", printable.Name(f.Path))
		} else {
			fmt.Fprintln(w, f.line())
		}
	}
	if len(files) > statusFiles {
		fmt.Fprintf(w, "(%d more files are in --json)\n", len(files)-statusFiles)
	}
	for _, n := range job.Peers {
		for _, p := range n.Unfinished {
			fmt.Fprintf(w, "%s is not yet published: %s\n", printable.Name(p.File), printable.Name(p.Waiting))
		}
		for _, warning := range n.Warnings {
			fmt.Fprintf(w, "warning on node %d: %s\n", n.Node, printable.Name(warning))
		}
	}
	for _, f := range job.Failures {
		fmt.Fprintf(w, "FAILED %s on node %d: %s\n", printable.Name(f.Path), f.Node, printable.Name(f.Cause))
	}
}

func peerTable(w io.Writer, job Job, before []Node) {
	earlier := map[int]Node{}
	for _, n := range before {
		earlier[n.Node] = n
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tHOST\tADDRESS\tUP\tOPEN FILES\tMEMORY\tIN\tOUT\tREAD")
	for _, n := range job.Peers {
		then := earlier[n.Node]
		elapsed, a, b := n.Uptime-then.Uptime, then.Shuffle.Total, n.Shuffle.Total
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%d\t%s\t%s\t%s\t%s\n", n.Node, printable.Name(n.Host), printable.Name(n.Addr),
			n.Uptime.Round(time.Second), n.Shuffle.OpenFiles, size.Format(n.Shuffle.MemoryUsed),
			rate(b.BytesIn-a.BytesIn, elapsed), rate(b.BytesOut-a.BytesOut, elapsed), rate(b.BytesRead-a.BytesRead, elapsed))
	}
	_ = table.Flush() // a status that cannot be written has nowhere to say so
	for _, node := range job.Missing {
		fmt.Fprintf(w, "node %d does not answer: it is dead or cut off\n", node)
	}
}
