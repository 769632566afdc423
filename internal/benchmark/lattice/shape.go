// Package lattice is the benchmark's workload: an array cut into one block for each rank, whose every
// byte is known from its place in the file. It shares no geometry with the filesystem that it checks.
package lattice

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
)

// MaxDimensions is the most that an array may have.
const MaxDimensions = 8

// Shape is an array and its process grid. The first dimension is fastest, in the file and among the
// ranks, and where one does not divide evenly the first blocks get one more site.
type Shape struct {
	Global  []int64 `json:"global"`
	Grid    []int64 `json:"grid"`
	Element int64   `json:"element"`
}

// Check reports what is wrong with the shape. The other methods need one that passes.
func (s Shape) Check() error {
	switch {
	case len(s.Global) != len(s.Grid):
		return fmt.Errorf("the array %s has %d dimensions and the grid %s has %d", Dots(s.Global), len(s.Global), Dots(s.Grid), len(s.Grid))
	case len(s.Global) == 0 || len(s.Global) > MaxDimensions:
		return fmt.Errorf("an array has 1 to %d dimensions, not %d", MaxDimensions, len(s.Global))
	case s.Element < 1:
		return errors.New("a site needs at least one byte")
	}
	bytes := s.Element
	for d, n := range s.Global {
		if s.Grid[d] < 1 || s.Grid[d] > n {
			return fmt.Errorf("dimension %d has %d sites, which %d ranks cannot share", d+1, n, s.Grid[d])
		}
		if bytes > math.MaxInt64/n {
			return fmt.Errorf("%s sites of %d bytes are more than a file can hold", Dots(s.Global), s.Element)
		}
		bytes *= n
	}
	return nil
}

// Ranks is the number of blocks.
func (s Shape) Ranks() int { return int(product(s.Grid)) }

// Bytes is the length of the file.
func (s Shape) Bytes() int64 { return product(s.Global) * s.Element }

// Block is the size in sites of a rank's block. Rank 0 has the largest.
func (s Shape) Block(rank int) []int64 {
	_, count := s.box(rank)
	return count
}

// BlockBytes is the length of a rank's block.
func (s Shape) BlockBytes(rank int) int64 { return product(s.Block(rank)) * s.Element }

func (s Shape) box(rank int) (start, count []int64) {
	r := int64(rank)
	for d, parts := range s.Grid {
		first, n := split(s.Global[d], parts, r%parts)
		start, count, r = append(start, first), append(count, n), r/parts
	}
	return start, count
}

// Runs gives the offset and length in the file of each line of a rank's block, in order. Like an
// application's loop, it does not join lines that happen to touch.
func (s Shape) Runs(rank int) iter.Seq2[int64, int64] {
	start, count := s.box(rank)
	return func(yield func(off, n int64) bool) {
		for line := range product(count[1:]) {
			site, step, rest := start[0], s.Global[0], line
			for d := 1; d < len(count); d++ {
				site, step, rest = site+(start[d]+rest%count[d])*step, step*s.Global[d], rest/count[d]
			}
			if !yield(site*s.Element, count[0]*s.Element) {
				return
			}
		}
	}
}

// Piece gives a rank's share of the file as a single run, which is what the control moves.
func (s Shape) Piece(rank int) iter.Seq2[int64, int64] {
	first, sites := split(product(s.Global), product(s.Grid), int64(rank))
	return func(yield func(off, n int64) bool) { yield(first*s.Element, sites*s.Element) }
}

// RowDimensions is how many of the fastest dimensions a two-phase exchange spans: the fewest whose
// ranks together hold contiguous pieces of 4 MB.
func (s Shape) RowDimensions() int {
	for k := range s.Global {
		piece := product(s.Global[:k]) * s.Element
		for d := k; d < len(s.Global); d++ {
			if piece *= s.Global[d] / s.Grid[d]; s.Grid[d] > 1 {
				break
			}
		}
		if piece >= 4e6 {
			return k
		}
	}
	return len(s.Global)
}

// Rules is a rules file under which the ranks' files, BlockName, become the one file FileName.
func (s Shape) Rules() string {
	list := func(dims []int64) string { return strings.ReplaceAll(Dots(dims), ".", ", ") }
	return fmt.Sprintf("[[array]]\nblocks = %q\nfile = %q\nglobal = [%s]\ngrid = [%s]\nelement = %d\norder = \"fortran\"\nrank_order = \"fortran\"\n",
		blockPrefix+"{rank}", FileName, list(s.Global), list(s.Grid), s.Element)
}

// FileName is the name of the global file.
const FileName = "lattice"

const blockPrefix = "block."

// BlockName is the name of a rank's own file.
func BlockName(rank int) string { return blockPrefix + strconv.Itoa(rank) }

// Dots writes dimensions as 32.16.16.64.
func Dots(dims []int64) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(dims), "[]"), " ", ".")
}

// ChooseGrid spreads ranks over the dimensions as evenly as the array allows, the fastest first.
func ChooseGrid(global []int64, ranks int) ([]int64, error) {
	grid := slices.Repeat([]int64{1}, len(global))
	for _, factor := range primeFactors(int64(ranks)) {
		best := -1
		for d := range grid {
			if grid[d]*factor <= global[d] && (best < 0 || grid[d] < grid[best]) {
				best = d
			}
		}
		if best < 0 {
			return nil, fmt.Errorf("found no grid of %d ranks for the array %s", ranks, Dots(global))
		}
		grid[best] *= factor
	}
	return grid, nil
}

// StandardGrid is a grid of four dimensions that grows as large lattice jobs' do: 4.2.1.1 for 8 ranks,
// and 4.4.8.8 for 1,024.
func StandardGrid(ranks int) []int64 {
	grid, most := []int64{1, 1, 1, 1}, []int64{4, 4, 8}
	for _, factor := range primeFactors(int64(ranks)) {
		d := 0
		for d < len(most) && grid[d]*factor > most[d] {
			d++
		}
		grid[d] *= factor
	}
	return grid
}

// Tile is the array in which every rank of a grid has the same block.
func Tile(block, grid []int64) (global []int64) {
	for d, n := range block {
		global = append(global, n*grid[d])
	}
	return global
}

// Shrink is the shape with the same block on 1/by of the ranks. They are taken from the dimensions that
// have the most, the slowest first, so that the runs stay as scattered as they were.
func (s Shape) Shrink(by int) (Shape, error) {
	small := Shape{slices.Clone(s.Global), slices.Clone(s.Grid), s.Element}
	for _, factor := range primeFactors(int64(by)) {
		best := -1
		for d, parts := range small.Grid {
			if parts%factor == 0 && small.Global[d]%parts == 0 && (best < 0 || parts >= small.Grid[best]) {
				best = d
			}
		}
		if best < 0 {
			return Shape{}, fmt.Errorf("the grid %s cannot be divided by %d and keep its blocks of %s", Dots(s.Grid), by, Dots(s.Global))
		}
		small.Global[best] /= factor
		small.Grid[best] /= factor
	}
	return small, nil
}

// primeFactors lists the largest first.
func primeFactors(n int64) (factors []int64) {
	for p := int64(2); p <= n; p++ {
		for ; n%p == 0; n /= p {
			factors = append(factors, p)
		}
	}
	slices.Reverse(factors)
	return factors
}

func split(n, parts, i int64) (start, count int64) {
	start, count = i*(n/parts)+min(i, n%parts), n/parts
	if i < n%parts {
		count++
	}
	return start, count
}

func product(dims []int64) int64 {
	n := int64(1)
	for _, d := range dims {
		n *= d
	}
	return n
}
