// Package benchmark says what `lexfs bench` and `lexfs ab` are to measure. The packages below it run
// ranks and daemons and present results, for the package bench and for test/scale.
package benchmark

import (
	"io"

	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// Config is a lattice, and the ways in which to write and read it.
type Config struct {
	cluster.Config
	Shape        lattice.Shape // what Global and Grid leave out is chosen
	RanksPerNode int           // used only to choose the grid; 0 for the default
	Ways         []string      // none for all that this machine can run
	Passes       []string      // none for all
	Repeat       int
	Scan         bool   // also run the same block per rank on fewer nodes
	MPIExec      string // starts MPI ranks, if the usual command will not do
	BackingRate  int64  // the most bytes in a second between a simulated node and the backing; 0 for no cap
}

// ABConfig is a user's job, and how to compare its runs.
type ABConfig struct {
	cluster.Config
	Command      []string
	Rules        *rules.Rules // those that Plan.Flags gives the daemons
	Inputs       []string     // patterns
	Warm         bool         // leave the inputs in the page cache
	Ignores      []string     // GLOB or GLOB:OFFSET+LEN
	Compares     []string     // GLOB:CMD
	IgnoreGhosts bool
	Repeat       int
	Output       io.Writer // for what the job prints
}

// Result is what a benchmark found. Its JSON form has every sample.
type Result interface{ Page() page.Page }
