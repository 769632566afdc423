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

// Ways are in the order of the results.
var Ways = []Way{
	{"raw", "The control: each rank moves one contiguous piece, which no application has", page.Control, ranks.Raw, NoMPI, nil},
	{"strided", "Directly, one pwrite or pread for each run", page.Direct, ranks.Strided, NoMPI, nil},
	{"romio", "Directly, collective MPI-IO with ROMIO", page.Direct, ranks.MPIIO, ROMIO, nil},
	{"ompio", "Directly, collective MPI-IO with Open MPI's OMPIO", page.Direct, ranks.MPIIO, OMPIO, nil},
	{"two-phase", "Directly, after an all-to-all written into the application", page.Direct, ranks.TwoPhase, PlainMPI, nil},
	{"posix", "Through lexfs, one pwrite or pread for each run", page.Lexfs, ranks.Strided, NoMPI, []string{"--consistency=posix"}},
	{"session", "The same with --consistency session", page.Lexfs, ranks.Strided, NoMPI, []string{"--consistency=session"}},
	{"blocks", "Through lexfs, a block file for each rank and a rule", page.Lexfs, ranks.Blocks, NoMPI, nil},
	{"background", "Block files with --drain background", page.Lexfs, ranks.Blocks, NoMPI, []string{"--drain=background"}},
	{"interposer", "Through lexfs, collective MPI-IO with the interposer", page.Lexfs, ranks.MPIIO, Interposed, nil},
	{"run-by-run", "Through lexfs, MPI-IO with no interposer and no collective buffering", page.Lexfs, ranks.MPIIO, RunByRun, nil},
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
		fmt.Fprintf(&text, "    %-11s %s\n", w.Name, w.About)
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
