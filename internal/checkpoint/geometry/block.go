package geometry

import (
	"fmt"
	"slices"
	"sort"
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// Block is the geometry of one rank's block file. It is safe for concurrent use.
type Block struct {
	array    *Array
	coords   []int64
	sections []section
	pieces   []piece // one for each part
}

// A piece is one block's share of a part.
type piece struct {
	*Part
	start, size int64  // in the body
	value       []byte // what it must hold, if it is a Value
	copied      bool   // the file takes these sites from another rank
	// owned returns what a write stores. Like sources, it is worked out when first needed, since offline
	// conversion makes a Block for each part that it moves.
	owned func() (box, error)
	// sources returns the boxes that fill the whole piece on a read: one, unless the halo wraps round.
	sources func() ([]box, error)
}

// A box is the same sites in a piece and in the file. Both views pack them in the same order.
type box struct{ body, file *layout.View }

// Block returns the block of a rank, counted from 0, in a finished file.
func (a *Array) Block(rank int64) (*Block, error) { return a.block(rank, false) }

// Draft returns the block of a rank in a draft, where the rank's copy of any part has a place of its own.
func (a *Array) Draft(rank int64) (*Block, error) { return a.block(rank, true) }

func (a *Array) block(rank int64, draft bool) (*Block, error) {
	if rank < 0 || rank >= a.ranks {
		return nil, fmt.Errorf("rank %d is outside the grid of %d ranks", rank, a.ranks)
	}
	coords := a.Coords(rank)
	b := &Block{array: a, coords: coords, sections: a.sections(coords), pieces: make([]piece, len(a.parts))}
	var start int64
	for i, p := range a.parts {
		c := &b.pieces[i]
		*c = piece{Part: p, start: start, size: p.size(coords)}
		if start += c.size; p.Value != "" {
			c.value = p.valueBytes(coords)
		}
		if !p.stored() {
			continue
		}
		offset := p.Offset
		if draft {
			offset = p.draftOffset(p.copyAt(coords))
		}
		c.copied = !draft && p.copyAt(coords) > 0
		c.owned = sync.OnceValues(func() (box, error) {
			var owned []segment
			for d := range p.Global {
				owned = append(owned, p.owned(d, p.place(d, coords)))
			}
			return p.box(coords, offset, owned)
		})
		c.sources = sync.OnceValues(func() ([]box, error) { return p.boxes(coords, offset, nil) })
	}
	return b, nil
}

// Size is the size of the block file.
func (b *Block) Size() int64 { return b.sections[len(b.sections)-1].end() }

// Locate returns the offset in the block file of a byte of the rank's share of a part.
func (b *Block) Locate(p *Part, off int64) int64 {
	off += b.pieces[slices.IndexFunc(b.pieces, func(c piece) bool { return c.Part == p })].start
	return int64(sort.Search(int(b.Size()), func(i int) bool { return b.bodyBelow(int64(i)+1) > off }))
}

// pieceAt returns the piece that holds an offset of the body.
func (b *Block) pieceAt(body int64) *piece {
	return &b.pieces[sort.Search(len(b.pieces), func(i int) bool { return b.pieces[i].start > body })-1]
}

// boxes returns a box for every way to add one source in each further dimension to chosen.
func (p *Part) boxes(coords []int64, offset int64, chosen []segment) ([]box, error) {
	d := len(chosen)
	if d == len(p.Global) {
		one, err := p.box(coords, offset, chosen)
		return []box{one}, err
	}
	var all []box
	for _, s := range p.sources(d, p.place(d, coords)) {
		some, err := p.boxes(coords, offset, append(slices.Clip(chosen), s))
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}

func (p *Part) box(coords []int64, offset int64, segments []segment) (box, error) {
	// A first dimension of one site lets a part without dimensions be a box too.
	local, shape, inBody, inFile, count := []int64{1}, []int64{1}, []int64{0}, []int64{0}, []int64{1}
	for i := range segments {
		d := p.array.Order.dimension(i, len(segments))
		s := segments[d]
		local, shape = append(local, p.local(d, coords)), append(shape, p.shape[d])
		inBody, inFile, count = append(inBody, s.body), append(inFile, s.file), append(count, s.count)
	}
	body, err := layout.Box(local, inBody, count, p.Element)
	if err != nil {
		return box{}, err
	}
	file, err := layout.Box(shape, inFile, count, p.Element)
	if err != nil {
		return box{}, err
	}
	file, err = layout.Shift(file, offset)
	return box{body, file}, err
}

// within returns the packed bytes of the box that lie in n bytes of its piece at off.
func (x box) within(off, n int64) (packed, count int64) {
	packed = x.body.Below(off)
	return packed, x.body.Below(off+n) - packed
}

// Ghosts reports whether n bytes at off of the block file hold any ghost site that a write drops.
func (b *Block) Ghosts(off, n int64) bool {
	for start, end := b.bodyBelow(off), b.bodyBelow(off+n); start < end; {
		c := b.pieceAt(start)
		n := min(end, c.start+c.size) - start
		if c.stored() {
			owned, err := c.owned()
			if err != nil {
				return true
			}
			if _, count := owned.within(start-c.start, n); count < n {
				return true
			}
		}
		start += n
	}
	return false
}

// BadMarker explains a wrong byte at an offset that Sink.Marker reported.
func (b *Block) BadMarker(off int64) error {
	s := b.sectionAt(off).at(off)
	if !s.marker {
		return b.pieceAt(s.body).badValue(b.coords)
	}
	keys := "records, prefix, halo and element"
	if b.array.Listed {
		keys = fmt.Sprintf("the sizes of the parts around %q", b.pieceAt(min(s.body, b.bodyBelow(b.sectionAt(off).end())-1)).Name)
	}
	return fmt.Errorf("the record marker at byte %d is not %d: check %s against what the code writes, and marker_order if it converts to big-endian",
		off+s.n-markerSize, s.value, keys)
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
