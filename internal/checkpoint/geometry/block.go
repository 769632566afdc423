package geometry

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// Block is the geometry of one rank's block file. It is safe for concurrent use.
type Block struct {
	array *Array
	frame frame
	local []int64 // sites in the body
	owned box     // what a write stores
	// sources returns the boxes that fill the whole body on a read: one, unless the halo wraps round.
	sources func() ([]box, error)
}

// A box is the same sites in two places. Both views pack them in the same order.
type box struct{ body, file *layout.View }

// A segment is one dimension of a box.
type segment struct{ body, file, count int64 }

// Block returns the block of a rank, counted from 0.
func (a *Array) Block(rank int64) (*Block, error) {
	if rank < 0 || rank >= a.ranks {
		return nil, fmt.Errorf("rank %d is outside the grid of %d ranks", rank, a.ranks)
	}
	b := &Block{array: a}
	var owned []segment
	var sources [][]segment
	body := a.Element
	for d, c := range a.Coords(rank) {
		_, count := a.cut(d, c)
		b.local = append(b.local, count+2*a.Halo[d])
		body *= b.local[d]
		owned = append(owned, a.owned(d, c))
		sources = append(sources, a.sources(d, c))
	}
	b.frame = a.frame(body)
	b.sources = sync.OnceValues(func() ([]box, error) { return b.boxes(nil, sources) })
	var err error
	b.owned, err = b.box(owned)
	return b, err
}

// Size is the size of the block file.
func (b *Block) Size() int64 { return b.array.Prefix + b.frame.size() }

func (a *Array) owned(d int, c int64) segment {
	start, count := a.cut(d, c)
	halo := a.Halo[d]
	if a.Edge[d] != Keep {
		return segment{halo, start, count}
	}
	s := segment{halo, start + halo, count}
	if c == 0 {
		s = segment{0, 0, count + halo}
	}
	if c == a.Grid[d]-1 {
		s.count += halo
	}
	return s
}

func (a *Array) sources(d int, c int64) []segment {
	start, count := a.cut(d, c)
	halo, sites := a.Halo[d], a.Global[d]
	local := count + 2*halo
	if a.Edge[d] == Keep {
		return []segment{{0, start, local}}
	}
	var segments []segment
	for at := int64(0); at < local; {
		file := ((start-halo+at)%sites + sites) % sites
		n := min(local-at, sites-file)
		segments = append(segments, segment{at, file, n})
		at += n
	}
	return segments
}

// boxes returns a box for every way to add one segment of each further dimension to chosen.
func (b *Block) boxes(chosen []segment, further [][]segment) ([]box, error) {
	if len(further) == 0 {
		one, err := b.box(chosen)
		return []box{one}, err
	}
	var all []box
	for _, s := range further[0] {
		some, err := b.boxes(append(slices.Clip(chosen), s), further[1:])
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}

func (b *Block) box(segments []segment) (box, error) {
	a := b.array
	var local, shape, inBody, inFile, count []int64
	for i := range segments {
		d := a.Order.dimension(i, len(segments))
		s := segments[d]
		local, shape = append(local, b.local[d]), append(shape, a.shape[d])
		inBody, inFile, count = append(inBody, s.body), append(inFile, s.file), append(count, s.count)
	}
	body, err := layout.Box(local, inBody, count, a.Element)
	if err != nil {
		return box{}, err
	}
	file, err := layout.Box(shape, inFile, count, a.Element)
	if err != nil {
		return box{}, err
	}
	file, err = layout.Shift(file, a.Offset)
	return box{body, file}, err
}

// within returns the packed bytes of the box that lie in n bytes of the body at off.
func (x box) within(off, n int64) (packed, count int64) {
	packed = x.body.Below(off)
	return packed, x.body.Below(off+n) - packed
}

// Runs calls visit with each run of n packed bytes of a view: its offset, and its place in those bytes.
func Runs(v *layout.View, packed, n int64, visit func(off, from, to int64)) {
	var at int64
	v.Walk(packed, n, func(s layout.Stride) {
		for i := range s.Count {
			visit(s.Off+i*s.Step, at, at+s.Len)
			at += s.Len
		}
	})
}
