package layout

import (
	"errors"
	"fmt"
	"math/bits"
)

const (
	// MaxRanks bounds a process grid, as MPI's int does.
	MaxRanks = 1<<31 - 1

	// goldenRatio is 2^64 over the golden ratio. Its multiples spread evenly round the circle.
	goldenRatio = 0x9E3779B97F4A7C15
)

// Rows describes who writes what of an array, so that each extent can be owned by a node that writes to
// it. Dimensions are listed fastest first. It is plain data, like the Placement that carries it.
type Rows struct {
	Global, Grid []int64
	Cuts         [][]int64 // the blocks' lengths in each dimension; where absent, Split's
	RankStep     []int64   // a block's rank is the sum of its coordinates times these
	Element      int64
	Offset       int64 // where the array starts in the file
}

func (r *Rows) check() error {
	dims := len(r.Global)
	if dims == 0 || dims > MaxDepth || len(r.Grid) != dims || len(r.RankStep) != dims || len(r.Cuts) != 0 && len(r.Cuts) != dims {
		return errors.New("its lists differ in their number of dimensions")
	}
	size, ranks, last := r.Element, int64(1), int64(0)
	for d, n := range r.Global {
		var sizeOK, ranksOK, lastOK bool
		size, sizeOK = mulAdd(size, n, 0)
		ranks, ranksOK = mulAdd(ranks, r.Grid[d], 0)
		last, lastOK = mulAdd(r.Grid[d]-1, r.RankStep[d], last)
		if !sizeOK || !ranksOK || !lastOK || size == 0 || r.Grid[d] > n || ranks > MaxRanks {
			return fmt.Errorf("dimension %d is out of range", d+1)
		}
		if cuts := r.cuts(d); len(cuts) > 0 && (int64(len(cuts)) != r.Grid[d] || !addUp(cuts, n)) {
			return fmt.Errorf("the cuts of dimension %d do not fit it", d+1)
		}
	}
	if last != ranks-1 {
		return errors.New("its ranks do not fill the grid")
	}
	if _, ok := mulAdd(size, 1, r.Offset); !ok {
		return errOverflow
	}
	return nil
}

func addUp(cuts []int64, n int64) bool {
	for _, c := range cuts {
		if c < 1 || c > n {
			return false
		}
		n -= c
	}
	return n == 0
}

func (r *Rows) cuts(d int) []int64 {
	if len(r.Cuts) == 0 {
		return nil
	}
	return r.Cuts[d]
}

// block returns the coordinate and the range of the block that holds site i of dimension d.
func (r *Rows) block(d int, i int64) (coordinate, start, count int64) {
	for c, n := range r.cuts(d) {
		if i < start+n {
			return int64(c), start, n
		}
		start += n
	}
	coordinate = partOf(r.Global[d], r.Grid[d], i)
	start, count = Split(r.Global[d], r.Grid[d], coordinate)
	return coordinate, start, count
}

// partOf is the inverse of Split: the part that holds item i.
func partOf(n, parts, i int64) int64 {
	count, extra := n/parts, n%parts
	if long := extra * (count + 1); i >= long {
		return extra + (i-long)/count
	}
	return i / (count + 1)
}

// owner returns a node that writes to the extent, given that ranks are dealt to nodes in equal
// consecutive groups. It reports false for an extent outside the array.
//
// It narrows the extent to one row, slowest dimension first. Where several rows share the extent, each
// wins in proportion to its bytes. Once what is left holds a whole slab of the faster dimensions, every
// rank of the row writes to it, and they take the row's extents in turn.
func (r *Rows) owner(extent, extentSize int64, nodes int) (int, bool) {
	slab, ranks := r.Element, int64(1)
	for d, n := range r.Global {
		slab, ranks = slab*n, ranks*r.Grid[d]
	}
	start, ok := mulAdd(extent, extentSize, 0)
	if start -= r.Offset; !ok || start >= slab || start <= -extentSize {
		return 0, false
	}
	lo, hi := max(start, 0), min(start, slab-extentSize)+extentSize
	sample := lo + fraction(uint64(extent)*goldenRatio, hi-lo)

	var rank, row, before int64 // before: the row's bytes that precede this slab
	d, members := len(r.Global)-1, ranks
	for ; d >= 0 && hi-lo < slab; d-- {
		slab, members = slab/r.Global[d], members/r.Grid[d]
		c, first, count := r.block(d, sample/slab)
		rank, row = rank+c*r.RankStep[d], row*r.Grid[d]+c
		lo, hi = max(lo, first*slab), min(hi, (first+count)*slab)

		i := ceilDiv(lo, slab) // the first whole slab, or failing that the sample's
		if i >= hi/slab {
			i = sample / slab
		}
		before = before*count + i - first
		lo, hi, sample = max(lo-i*slab, 0), min(hi-i*slab, slab), sample%slab
	}
	turn := (before*slab/extentSize%members + row) % members * scatterStep(members) % members
	for e := range d + 1 {
		rank, turn = rank+turn%r.Grid[e]*r.RankStep[e], turn/r.Grid[e]
	}
	return int(partOf(ranks, int64(nodes), rank)), true
}

// fraction returns n times f/2^64.
func fraction(f uint64, n int64) int64 {
	hi, _ := bits.Mul64(f, uint64(n))
	return int64(hi)
}

// scatterStep returns a step that visits each of n ranks once and never lingers among neighbours, who
// share a node.
func scatterStep(n int64) int64 {
	step := fraction(goldenRatio, n) + 1
	for gcd(step, n) != 1 {
		step++
	}
	return step
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func ceilDiv(a, b int64) int64 { return a/b + min(a%b, 1) }
