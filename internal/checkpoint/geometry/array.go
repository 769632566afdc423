// Package geometry maps the bytes of ranks' block files to the bytes of one global file, and back.
// It does no I/O and keeps no state between calls, so any range of a block can go in any order.
//
// A block file is peeled in layers:
//
//	block file   the body, cut into Fortran records where the rule has them
//	body         the parts, one after another
//	part         the rank's box of an array with its halo, packed; or integers that follow from the grid,
//	             which are checked and dropped; or private bytes, which together are the rank's prefix
//	sites        the box without its halo, each word swapped: a packed stream for a layout.View
//
// The global file holds the stored parts one after another, each in global order.
package geometry

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"sort"
	"sync"
)

// Order says which dimension runs fastest.
type Order string

// The orders of sites in an array and of ranks in a grid.
const (
	Fortran Order = "fortran" // the first dimension is fastest
	C       Order = "c"       // the last dimension is fastest
)

// Spec is the geometry of one rule. Dimensions are in the order typed.
type Spec struct {
	Grid             []int64
	Order, RankOrder Order
	FirstRank        int64 // the number by which users know rank 0
	Offset           int64 // bytes at the start of the file that are the application's to write
	Subrecord        int64 // the longest subrecord; 0 for gfortran's default
	BigMarkers       bool  // record markers are big-endian
	Npy              bool  // the blocks and the file begin with numpy's header for the one part
	Parts            []PartSpec
	Listed           bool // the rule gave a list of parts, so messages name them
}

// Array is a checked Spec. It is immutable.
type Array struct {
	Spec
	Stored []*Part // the parts that the file holds, in order
	Prefix int64   // private bytes in each block

	parts                  []*Part
	header                 []byte
	ranks, size, draftSize int64
	starts                 func() []int64
}

// New checks s. Its errors begin with the key of the rule that is at fault.
func New(s Spec) (*Array, error) {
	s.Parts = slices.Clone(s.Parts)
	a := &Array{Spec: s}
	if a.Subrecord == 0 {
		a.Subrecord = gfortranSubrecord
	}
	for _, check := range []func() error{a.checkRule, a.checkParts, a.placeParts} {
		if err := check(); err != nil {
			return nil, err
		}
	}
	a.starts = sync.OnceValue(func() []int64 {
		starts := make([]int64, a.ranks+1)
		for rank := range a.ranks {
			starts[rank+1] = starts[rank] + a.BlockSize(rank)
		}
		return starts
	})
	return a, nil
}

// Ranks is the number of blocks.
func (a *Array) Ranks() int64 { return a.ranks }

// Payload is the number of bytes in the stored sites.
func (a *Array) Payload() int64 { return a.size - a.Stored[0].Offset }

// FileSize is the size of the global file.
func (a *Array) FileSize() int64 { return a.size }

// Header is what lexfs itself writes at the start of the global file, if anything.
func (a *Array) Header() []byte { return slices.Clone(a.header) }

// HasHalo reports whether any part has ghost sites.
func (a *Array) HasHalo() bool {
	return slices.ContainsFunc(a.Stored, func(p *Part) bool {
		return slices.ContainsFunc(p.Halo, func(h Halo) bool { return h != Halo{} })
	})
}

// Coords is a rank's place in the grid.
func (a *Array) Coords(rank int64) []int64 {
	coords := make([]int64, len(a.Grid))
	for i := range coords {
		d := a.RankOrder.dimension(i, len(coords))
		coords[d], rank = rank%a.Grid[d], rank/a.Grid[d]
	}
	return coords
}

// Rank is the inverse of Coords.
func (a *Array) Rank(coords []int64) int64 {
	var rank int64
	for i := len(coords) - 1; i >= 0; i-- {
		d := a.RankOrder.dimension(i, len(coords))
		rank = rank*a.Grid[d] + coords[d]
	}
	return rank
}

// rankStep is the difference between the ranks of neighbours in a dimension of the grid.
func (a *Array) rankStep(axis int) int64 {
	unit := make([]int64, len(a.Grid))
	unit[axis] = 1
	return a.Rank(unit)
}

// BlockSize is the size of a rank's block file.
func (a *Array) BlockSize(rank int64) int64 {
	sections := a.sections(a.Coords(rank))
	return sections[len(sections)-1].end()
}

// Start is where a rank's block begins in a file that holds all blocks end to end. Start(Ranks()) is
// the size of that file.
func (a *Array) Start(rank int64) int64 { return a.starts()[rank] }

// Locate finds the rank whose block holds an offset of that file, or Ranks() past its end.
func (a *Array) Locate(off int64) int64 {
	starts := a.starts()
	return int64(sort.Search(len(starts), func(i int) bool { return starts[i] > off }) - 1)
}

// dimension returns the i-th fastest of n dimensions.
func (o Order) dimension(i, n int) int {
	if o == C {
		return n - 1 - i
	}
	return i
}

// limit leaves room to add a few sizes without overflow.
const limit = math.MaxInt64 / 4

// product multiplies numbers that are not negative, and reports whether the result is within limit.
func product(factors ...int64) (int64, bool) {
	result := uint64(1)
	for _, f := range factors {
		high, low := bits.Mul64(result, uint64(f))
		if high != 0 || low > limit {
			return 0, false
		}
		result = low
	}
	return int64(result), true
}

func keyError(key, format string, args ...any) error {
	return fmt.Errorf("%s: %s", key, fmt.Sprintf(format, args...))
}
