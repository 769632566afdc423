package benchmark

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
)

// Way is one route from the ranks' blocks to the file and back.
type Way struct {
	Name, About string
	Kind        page.Kind
	Method      ranks.Method
	Library     Library
	Flags       []string // for the daemons, after the user's
	Apart       bool     // simulated nodes share no memory, as real ones do not
}

// Library is what the ranks need of MPI.
type Library int

// The libraries.
const (
	NoMPI Library = iota
	PlainMPI
	ROMIO
	OMPIO
	Interposed
	RunByRun
)

// alias is kept for scripts from the time when there were two modes of consistency.
const alias = "session"

// Usual reports whether a way runs when none is asked for.
func (w Way) Usual(simulated bool) bool { return w.Name != alias && (simulated || !w.Apart) }

// Ways are in the order of the results.
var Ways = []Way{
	{"raw", "The control: each rank moves one contiguous piece, which no application has", page.Control, ranks.Raw, NoMPI, nil, false},
	{"strided", "Directly, one pwrite or pread for each run", page.Direct, ranks.Strided, NoMPI, nil, false},
	{"romio", "Directly, collective MPI-IO with ROMIO", page.Direct, ranks.MPIIO, ROMIO, nil, false},
	{"ompio", "Directly, collective MPI-IO with Open MPI's OMPIO", page.Direct, ranks.MPIIO, OMPIO, nil, false},
	{"two-phase", "Directly, after an all-to-all written into the application", page.Direct, ranks.TwoPhase, PlainMPI, nil, false},
	{"romio-tcp", "As romio, as if the nodes were apart: TCP, and an aggregator on each", page.Direct, ranks.PerNode, ROMIO, nil, true},
	{"ompio-tcp", "As ompio, in the same way", page.Direct, ranks.MPIIO, OMPIO, nil, true},
	{"two-phase-tcp", "As two-phase, over TCP", page.Direct, ranks.TwoPhase, PlainMPI, nil, true},
	{"posix", "Through lexfs, one pwrite or pread for each run", page.Lexfs, ranks.Strided, NoMPI, nil, false},
	{alias, "Another name for posix, run only if --ways asks for it", page.Lexfs, ranks.Strided, NoMPI, nil, false},
	{"blocks", "Through lexfs, a block file for each rank and a rule", page.Lexfs, ranks.Blocks, NoMPI, nil, false},
	{"background", "Block files with --drain background", page.Lexfs, ranks.Blocks, NoMPI, []string{"--drain=background"}, false},
	{"interposer", "Through lexfs, collective MPI-IO with the interposer", page.Lexfs, ranks.MPIIO, Interposed, nil, false},
	{"run-by-run", "Through lexfs, MPI-IO with no interposer and no collective buffering", page.Lexfs, ranks.MPIIO, RunByRun, nil, false},
}

// WayNames names every way.
func WayNames() (names []string) {
	for _, w := range Ways {
		names = append(names, w.Name)
	}
	return names
}

// DescribeWays has a line for each way.
func DescribeWays() string {
	var text strings.Builder
	for _, w := range Ways {
		fmt.Fprintf(&text, "    %-14s %s\n", w.Name, w.About)
	}
	return text.String()
}

// WayNamed takes one of WayNames.
func WayNamed(name string) Way { return Ways[slices.Index(WayNames(), name)] }

// The passes of a sample. Each writes a fresh file or starts from cold, so none depends on another.
const (
	PassWrite = "write"
	PassHeld  = "held"
	PassRead  = "read"
)

// Passes names what can be measured: a durable write, a write with no fsync, and reads.
func Passes() []string { return []string{PassWrite, PassHeld, PassRead} }
