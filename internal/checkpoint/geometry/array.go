// Package geometry maps the bytes of ranks' block files to the bytes of one global file, and back.
// It does no I/O and keeps no state between calls, so any range of a block can go in any order.
//
// A block file is peeled in layers:
//
//	block file   the prefix, then the body, cut into Fortran records if the rule has them
//	body         the rank's box of sites with its halo, packed
//	sites        the box without its halo, each word swapped: a packed stream for a layout.View
package geometry

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"sort"
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// Order says which dimension runs fastest.
type Order string

// The orders of sites in an array and of ranks in a grid.
const (
	Fortran Order = "fortran" // the first dimension is fastest
	C       Order = "c"       // the last dimension is fastest
)

// Edge says what the halo holds where a block lies at the edge of the array.
type Edge string

// The kinds of edge.
const (
	Periodic Edge = "periodic" // copies of the sites at the opposite edge
	Keep     Edge = "keep"     // values of their own, which the file stores
)

// Spec is the geometry of one rule. Every list has one entry for each dimension, in the order typed.
type Spec struct {
	Global, Grid     []int64
	Cuts             [][]int64 // nil, or an empty entry, for the usual split
	Halo             []int64   // nil for none
	Edge             []Edge
	Element          int64
	Order, RankOrder Order
	Offset           int64
	Swap             int64 // 0 for none
	Records          int64 // 0 for none
	Subrecord        int64 // the longest subrecord; 0 for gfortran's default
	BigMarkers       bool  // record markers are big-endian
	Prefix           int64
}

// Array is a checked Spec. It is immutable.
type Array struct {
	Spec
	ranks, payload int64
	shape          []int64
	cutStarts      [][]int64
	starts         func() []int64
}

// New checks s. Its errors begin with the key of the rule that is at fault.
func New(s Spec) (*Array, error) {
	a := &Array{Spec: s}
	if a.Subrecord == 0 {
		a.Subrecord = gfortranSubrecord
	}
	for _, check := range []func() error{a.checkGrid, a.checkCuts, a.checkHalo, a.checkWords, a.checkSizes, a.checkRecords} {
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

// Shape is the size of the array as the file stores it: Global, and the halo at kept edges.
func (a *Array) Shape() []int64 { return slices.Clone(a.shape) }

// Payload is the number of bytes in the stored sites.
func (a *Array) Payload() int64 { return a.payload }

// FileSize is the size of the global file.
func (a *Array) FileSize() int64 { return a.Offset + a.payload }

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

// BlockSize is the size of a rank's block file.
func (a *Array) BlockSize(rank int64) int64 {
	body := a.Element
	for d, c := range a.Coords(rank) {
		_, count := a.cut(d, c)
		body *= count + 2*a.Halo[d]
	}
	return a.Prefix + a.frame(body).size()
}

// Start is where a rank's block begins in a file that holds all blocks end to end. Start(Ranks()) is
// the size of that file.
func (a *Array) Start(rank int64) int64 { return a.starts()[rank] }

// Locate finds the rank whose block holds an offset of that file, or Ranks() past its end.
func (a *Array) Locate(off int64) int64 {
	starts := a.starts()
	return int64(sort.Search(len(starts), func(i int) bool { return starts[i] > off }) - 1)
}

// cut returns the sites of dimension d that belong to the blocks at coordinate c.
func (a *Array) cut(d int, c int64) (start, count int64) {
	if a.cutStarts[d] != nil {
		return a.cutStarts[d][c], a.Cuts[d][c]
	}
	return layout.Split(a.Global[d], a.Grid[d], c)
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

// product multiplies positive numbers, and reports whether the result is within limit.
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
