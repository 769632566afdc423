package report

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/size"
)

const (
	largeFile  = 1 << 20   // less traffic than this gets no line
	smallWrite = 64 << 10  // below this, the trip through FUSE costs more than the bytes
	largeWrite = 512 << 10 // from here, a backing filesystem does well enough alone
	manyWrites = 256       // fewer small writes than this are not worth a word
)

// Summary writes the end of a run: a line for each large file, where its time
// went, and what would make the next run faster.
func Summary(w io.Writer, nodes []Node) {
	job := Sum(nodes)
	if len(job.Missing) > 0 {
		fmt.Fprintf(w, "lexfs: the last figures of %s are missing, so the counts here are too low\n", NodeList(job.Missing))
	}
	files := slices.DeleteFunc(job.Files, File.small)
	for _, f := range files {
		fmt.Fprintf(w, "lexfs: %s\nlexfs:   time in calls: %s\n", f.line(), stages(f.Counters))
	}
	for _, r := range remedies {
		helped := slices.DeleteFunc(slices.Clone(files), func(f File) bool { return !r.helps(f) })
		if len(helped) == 0 {
			continue
		}
		others := ""
		if len(helped) > 1 {
			others = fmt.Sprintf(" and %d more", len(helped)-1)
		}
		fmt.Fprintf(w, "lexfs: advice for %s%s: %s\n", printable.Name(helped[0].Path), others, r.advice(helped[0]))
	}
}

func (f File) small() bool { return max(f.BytesIn, f.BytesRead) < largeFile }

func (f *File) line() string {
	var parts []string
	if f.WritesIn > 0 {
		parts = append(parts, fmt.Sprintf("wrote %s: %s", size.Format(f.BytesIn), writes(f.Counters)))
	}
	if f.Reads > 0 {
		parts = append(parts, fmt.Sprintf("read %s: %s", size.Format(f.BytesRead), reads(f.Counters)))
	}
	return fmt.Sprintf("%s: %s; %s over %s", printable.Name(f.Path), strings.Join(parts, "; "),
		rate(f.BytesIn+f.BytesRead, f.span()), seconds(f.span()))
}

var remedies = []struct {
	helps  func(File) bool
	advice func(File) string
}{
	{
		helps: func(f File) bool {
			return f.WritesIn >= manyWrites && f.BytesIn/f.WritesIn < smallWrite && f.ViewBytes < f.BytesIn/2
		},
		advice: func(f File) string {
			return fmt.Sprintf("each write of %s pays for a trip through FUSE. If the program uses MPI-IO, HDF5 or PnetCDF, add --mpi; "+
				"if each rank can write its block to a file of its own, name those in a rule (see lexfs plan)", size.Format(f.BytesIn/f.WritesIn))
		},
	},
	{
		// Waiting for memory behind a slow backing is only back-pressure. Flushing early is waste.
		helps: func(f File) bool { return f.PartialFlushes > f.WritesOut/10 },
		advice: func(f File) string {
			return fmt.Sprintf("%d of %d flushes came early for want of memory, and %s was stored for %s written. Raise --memory, or add --spill",
				f.PartialFlushes, f.WritesOut, size.Format(f.BytesOut), size.Format(f.BytesIn))
		},
	},
	{
		// With several nodes only: on one, the writes of many ranks look the same.
		helps: func(f File) bool {
			return f.Writers == 1 && f.BytesSent > 0 && f.ViewBytes == 0 && f.BytesIn/f.WritesIn >= largeWrite
		},
		advice: func(File) string {
			return "one node wrote it in pieces that were large already, so the exchange may be wasted. " +
				"Try it under passthrough in the rules"
		},
	},
}
