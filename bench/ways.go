package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/trial/crew"
	"github.com/lexfs/lexfs/internal/trial/page"
)

// way is one route from the ranks' blocks to the file and back.
type way struct {
	name, about string
	kind        page.Kind
	method      crew.Method
	library     library
	flags       []string // for the daemons, after the user's
}

// library is what the ranks need of MPI.
type library int

const (
	noMPI library = iota
	plainMPI
	romio
	ompio
	interposed
	runByRun
)

var ways = []way{
	{"raw", "The control: each rank moves one contiguous piece, which no application has", page.Control, crew.Raw, noMPI, nil},
	{"strided", "Directly, one pwrite or pread for each run", page.Direct, crew.Strided, noMPI, nil},
	{"romio", "Directly, collective MPI-IO with ROMIO", page.Direct, crew.MPIIO, romio, nil},
	{"ompio", "Directly, collective MPI-IO with Open MPI's OMPIO", page.Direct, crew.MPIIO, ompio, nil},
	{"two-phase", "Directly, after an all-to-all written into the application", page.Direct, crew.TwoPhase, plainMPI, nil},
	{"posix", "Through lexfs, one pwrite or pread for each run", page.Lexfs, crew.Strided, noMPI, []string{"--consistency=posix"}},
	{"session", "The same with --consistency session", page.Lexfs, crew.Strided, noMPI, []string{"--consistency=session"}},
	{"blocks", "Through lexfs, a block file for each rank and a rule", page.Lexfs, crew.Blocks, noMPI, nil},
	{"background", "Block files with --drain background", page.Lexfs, crew.Blocks, noMPI, []string{"--drain=background"}},
	{"interposer", "Through lexfs, collective MPI-IO with the interposer", page.Lexfs, crew.MPIIO, interposed, nil},
	{"run-by-run", "Through lexfs, MPI-IO with no interposer and no collective buffering", page.Lexfs, crew.MPIIO, runByRun, nil},
}

// Ways names every way, in the order of the results.
func Ways() (names []string) {
	for _, w := range ways {
		names = append(names, w.name)
	}
	return names
}

// DescribeWays has a line for each way.
func DescribeWays() string {
	var text strings.Builder
	for _, w := range ways {
		fmt.Fprintf(&text, "    %-11s %s\n", w.name, w.about)
	}
	return text.String()
}

func wayNamed(name string) way { return ways[slices.Index(Ways(), name)] }

// The passes of a sample. Each writes a fresh file or starts from cold, so none depends on another.
const (
	passWrite = "write"
	passHeld  = "held"
	passRead  = "read"
)

// Passes names what can be measured: a durable write, a write with no fsync, and reads.
func Passes() []string { return []string{passWrite, passHeld, passRead} }
