package geometry

import (
	"sort"

	"github.com/lexfs/lexfs/layout"
)

// Near lists the ranks that may have sites between two offsets of the global file, which must enclose
// some of the payload. It leaves none out, and seldom adds any.
func (a *Array) Near(lo, hi int64) []int64 {
	first, last := (lo-a.Offset)/a.Element, (hi-1-a.Offset)/a.Element
	n, slab := len(a.Grid), a.payload/a.Element
	ranks := []int64{0}
	narrow := true // the range lies within one slab of every slower dimension
	for i := n - 1; i >= 0; i-- {
		d := a.Order.dimension(i, n)
		slab /= a.shape[d]
		from, to := int64(0), a.Grid[d]-1
		if narrow {
			from, to = a.coordinate(d, first/slab), a.coordinate(d, last/slab)
			narrow, first, last = first/slab == last/slab, first%slab, last%slab
		}
		unit := make([]int64, n)
		unit[d] = 1
		step := a.Rank(unit)
		more := make([]int64, 0, int64(len(ranks))*(to-from+1))
		for _, rank := range ranks {
			for c := from; c <= to; c++ {
				more = append(more, rank+c*step)
			}
		}
		ranks = more
	}
	return ranks
}

// coordinate finds the blocks that store site i of dimension d of the file.
func (a *Array) coordinate(d int, i int64) int64 {
	return int64(sort.Search(int(a.Grid[d]), func(c int) bool {
		s := a.owned(d, int64(c))
		return i < s.file+s.count
	}))
}

// Between returns the range of the block file whose sites lie between two offsets of the global file.
// Ranges that tile the payload give ranges that tile the block file, prefix, markers and halo included.
// The offsets must not split a swapped word.
func (b *Block) Between(lo, hi int64) (from, to int64) {
	return b.offsetOf(b.owned.file.Below(lo)), b.offsetOf(b.owned.file.Below(hi))
}

func (b *Block) offsetOf(packed int64) (off int64) {
	switch packed {
	case 0:
		return 0
	case b.owned.body.Len():
		return b.Size()
	}
	b.owned.body.Walk(packed, 1, func(s layout.Stride) { off = s.Off })
	if f := b.frame; f.records > 0 {
		before := off/f.record*f.subrecords + off%f.record/f.subrecord
		off += before*2*markerSize + markerSize
	}
	return b.array.Prefix + off
}
