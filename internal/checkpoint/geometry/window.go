package geometry

import (
	"slices"
	"sort"

	"github.com/lexfs/lexfs/layout"
)

// Near lists, in order, the ranks that may have sites between two offsets of the global file, which must
// enclose some of this stored part and nothing else. It leaves none out, and seldom adds any. The rank whose
// sites the file stores comes before those that hold copies of them.
func (p *Part) Near(lo, hi int64) []int64 {
	ranks := []int64{0}
	spread := func(from, to, step int64) {
		more := make([]int64, 0, int64(len(ranks))*(to-from+1))
		for _, rank := range ranks {
			for c := from; c <= to; c++ {
				more = append(more, rank+c*step)
			}
		}
		ranks = more
	}
	first, last := (lo-p.Offset)/p.Element, (hi-1-p.Offset)/p.Element
	n, slab := len(p.Global), p.Payload/p.Element
	narrow := true // the range lies within one slab of every slower dimension
	for i := n - 1; i >= 0; i-- {
		d := p.array.Order.dimension(i, n)
		slab /= p.shape[d]
		from, to := int64(0), p.blocks(d)-1
		if narrow {
			from, to = p.placeOf(d, first/slab), p.placeOf(d, last/slab)
			narrow, first, last = first/slab == last/slab, first%slab, last%slab
		}
		spread(from, to, p.rankStep(d))
	}
	for _, axis := range p.others {
		spread(0, p.array.Grid[axis]-1, p.array.rankStep(axis))
	}
	slices.Sort(ranks)
	return ranks
}

// placeOf finds the blocks that store site i of dimension d of the file.
func (p *Part) placeOf(d int, i int64) int64 {
	return int64(sort.Search(int(p.blocks(d)), func(c int) bool {
		s := p.owned(d, int64(c))
		return i < s.file+s.count
	}))
}

// Between returns the range of the block file whose sites lie between two offsets of a stored part in the
// global file. Ranges that tile the payload give ranges that tile the block file, with all that is not
// stored. The offsets must not split a swapped word.
func (b *Block) Between(p *Part, lo, hi int64) (from, to int64, err error) {
	i := slices.Index(b.array.parts, p)
	c := &b.pieces[i]
	owned, err := c.owned()
	if err != nil {
		return 0, 0, err
	}
	offsetOf := func(packed int64) (off int64) {
		switch {
		case packed == 0 && p == b.array.Stored[0]:
			return 0
		case packed == 0:
			return b.offsetOf(c.start)
		case packed < owned.body.Len():
			owned.body.Walk(packed, 1, func(s layout.Stride) { off = s.Off })
			return b.offsetOf(c.start + off)
		}
		for _, next := range b.pieces[i+1:] {
			if next.stored() {
				return b.offsetOf(next.start)
			}
		}
		return b.Size()
	}
	return offsetOf(owned.file.Below(lo)), offsetOf(owned.file.Below(hi)), nil
}
