package infer

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// A part is one of the things in each block. Without dimensions it is one site that all ranks share.
type part struct {
	guess
	number
	record  bool
	value   string // integers that depend on the grid
	first   int64  // what they count from
	chosen  []int  // the dimensions that they are for, if not all
	private bool
}

// A splitter finds the parts of the fields beside the largest, whose shape gives it the grid.
type splitter struct {
	main     part
	c        bool // the rule lists dimensions with the slowest first
	numbered bool // the names give ranks, not coordinates
}

// parts describes a record, or what a file has before or after its array.
func (sp splitter) parts(f *field) []part {
	grid := sp.main.axes()
	like := sp.like(f, true)
	same := sharedBytes(f) == f.blocks[0].size && !slices.ContainsFunc(f.blocks, func(b span) bool { return b.size != f.blocks[0].size })
	switch {
	case same && like.dims != nil && len(like.axes()) == len(grid) && (len(like.dims) > 1 && constant(f) || sp.main.fits(f)):
		like.findings = nil
		like.doubt(-1, "it is the same on every rank in these files, so only its size speaks for this shape")
		return []part{like}
	case same:
		return sp.sequence(f)
	case like.certain():
		return []part{like}
	}
	if g := search(f, grid); g.certain() {
		return []part{{guess: guess{sp.align(g.shape), g.findings}, number: f.number}}
	}
	parts := sp.sequence(f)
	if like.dims != nil && slices.ContainsFunc(parts, func(p part) bool { return p.private }) {
		return []part{like}
	}
	return parts
}

// like tries shapes made of the main part's dimensions, at the start of a field or for all of it, and
// returns the best that the bytes do not contradict.
func (sp splitter) like(f *field, all bool) (found part) {
	numbers := []number{f.number}
	if !all || f.kind == 0 {
		numbers = []number{sp.main.number}
		for _, size := range []int64{8, 4} {
			if size != sp.main.size {
				numbers = append(numbers, number{kind: sp.main.kind, size: size, big: sp.main.big, unit: size})
			}
		}
	}
	for _, n := range numbers {
		typed := &field{blocks: f.blocks, number: n}
		for _, s := range sp.slices(n.unit) {
			if copies := f.blocks[0].size / s.bytes(0); all && copies > 1 {
				s.dims = append(s.dims, whole(copies))
			}
			if all && !s.fits(f) || s.bytes(0) > f.blocks[0].size {
				continue
			}
			s = sp.align(withEdges(typed, s))
			p := part{guess: guess{s, judge(typed, s, sp.main.axes())}, number: n}
			if p.certain() {
				return p
			} else if p.verdict() > contradicted && (found.dims == nil || p.verdict() > found.verdict()) {
				found = p
			}
		}
	}
	return found
}

// slices lists the shapes that keep some of the main part's dimensions: those with the most first, and
// among them those with the same halo.
func (sp splitter) slices(unit int64) (all []shape) {
	elements := []int64{unit}
	if sp.main.element > unit && sp.main.element%unit == 0 {
		elements = []int64{sp.main.element, unit}
	}
	var subsets []uint
	for subset := range uint(1) << min(len(sp.main.dims), 6) {
		subsets = append(subsets, subset)
	}
	slices.SortStableFunc(subsets, func(a, b uint) int { return bits.OnesCount(b) - bits.OnesCount(a) })
	const asMain = -1
	for _, subset := range subsets {
		for _, halo := range []int64{asMain, 2, 4, 6, 0} {
			var dims []dim
			for d, dim := range sp.main.dims {
				if halo != asMain && (dim.count > 1 || dim.halo() > 0) {
					dim = dim.withHalo(halo)
				}
				if subset>>d&1 == 1 {
					dims = append(dims, dim)
				}
			}
			for _, element := range elements {
				if s := (shape{element, slices.Clip(dims)}); len(s.axes()) > 0 {
					all = append(all, s)
				}
			}
		}
	}
	return all
}

// align finds the main part's dimension for each of a shape's: the one that the same ranks split, or the
// next of the same length.
func (sp splitter) align(s shape) shape {
	next := 0
	for d, dim := range s.dims {
		s.dims[d].grid = -1
		for m, main := range sp.main.dims {
			if main.axis == dim.axis && (dim.count > 1 || m >= next && main.cuts[0] == dim.cuts[0]) {
				s.dims[d].grid, next = m, max(next, m+1)
				break
			}
		}
	}
	return s
}

// sequence takes a field apart from its start, for records such as a time followed by coordinates.
func (sp splitter) sequence(f *field) (parts []part) {
	var shared int64 // bytes at the start of f that are the same on every rank, and nothing more
	flush := func() {
		if shared > 0 {
			parts = append(parts, sp.shared(f.slice(func(int) (int64, int64) { return 0, shared })))
			f, shared = f.after(func(int) int64 { return shared }), 0
		}
	}
	nextDim := 0
	for shared < f.blocks[0].size {
		rest := f.after(func(int) int64 { return shared })
		same := sharedBytes(rest)
		p, ok := sp.integers(rest)
		if !ok && same < 64 {
			p = sp.like(rest, false)
			ok = p.certain()
		}
		if !ok && same > 0 {
			p, ok = sp.coordinates(rest, same, nextDim)
		}
		switch {
		case len(parts) > maxParts:
			ok, same = false, 0
		case ok && slices.ContainsFunc(rest.blocks, func(b span) bool { return b.size < p.element }):
			ok = false
		}
		switch {
		case ok:
			flush()
			parts, f = append(parts, p), f.after(p.bytes)
			if len(p.dims) > 0 {
				nextDim = p.dims[len(p.dims)-1].grid + 1
			}
		case same > 0 && shared >= 256:
			shared += max(same-64, min(same, 4))
		case same > 0:
			shared += min(same, 4)
		default:
			flush()
			p = part{guess: guess{shape: shape{element: f.blocks[0].size}}, private: true}
			p.doubt(-1, "these bytes differ between ranks and fit no shape, and as private bytes they serve only the same grid")
			return append(parts, p)
		}
	}
	flush()
	return parts
}

// after is what follows the first bytes of each block.
func (f *field) after(bytes func(rank int) int64) *field {
	return f.slice(func(rank int) (int64, int64) { return bytes(rank), f.blocks[rank].size - bytes(rank) })
}

// sharedBytes is the length of the start that is the same on every rank, in words of four bytes. Past
// the first pages it samples, and the answer is then all or nothing more.
func sharedBytes(f *field) int64 {
	size := f.blocks[0].size
	same := func(off int64) bool {
		n := min(4, size-off)
		for rank := range sample(int64(len(f.blocks)), thorough) {
			if b := &f.blocks[rank]; b.size < off+n || b.word(off, n) != f.blocks[0].word(off, n) {
				return false
			}
		}
		return true
	}
	const scanned = 32 << 10
	for off := int64(0); off < min(size, scanned); off += 4 {
		if !same(off) {
			return off
		}
	}
	for i := range sample(size/4, 4*thorough) {
		if size > scanned && !same(4*i) {
			return scanned
		}
	}
	return size
}

func constant(f *field) bool {
	b := &f.blocks[0]
	for i := range sample(b.size/8, thorough) {
		if b.word(8*i, 8) != b.word(0, 8) {
			return false
		}
	}
	return b.size >= 64
}

// shared describes bytes that are the same on every rank.
func (sp splitter) shared(f *field) part {
	size := f.blocks[0].size
	p := part{guess: guess{shape: shape{element: size}}, number: opaque}
	if n, seen := guessNumber(f.blocks[:1]); n.dtype != "" && seen >= 16 {
		p.number, p.element = n, n.size
	} else if n = sp.main.number; n.kind == 'f' && size%n.unit == 0 && n.allLikely(&f.blocks[0]) { // too few to judge by themselves
		p.number, p.element, p.given = n, n.unit, false
	}
	if size > p.element {
		p.shape = sp.align(shape{p.element, []dim{whole(size / p.element)}})
	}
	p.findings = findings{{supported, -1, "the same on every rank"}}

	depends := []int64{int64(len(f.blocks))}
	for _, d := range sp.main.dims {
		if d.count > 1 {
			depends = append(depends, int64(d.count), d.owned(0), d.local(0))
		}
	}
	for off := int64(0); off+4 <= min(size, 1024); off += 4 {
		if v := int64(word('i', 4, sp.main.big).value(f.blocks[0].word(off, 4))); slices.Contains(depends, v) && v > 1 {
			p.doubt(-1, "it holds the integer %d at byte %d, which may depend on the grid", v, off)
			break
		}
	}
	return p
}

// integers looks at the start of a field for numbers that follow from the grid.
func (sp splitter) integers(f *field) (part, bool) {
	dims := sp.main.dims
	for _, kind := range []struct {
		name  string
		first int64
		value func(d dim, rank int) int64
	}{
		{"local", 0, dim.owned}, {"start", 0, dim.start}, {"start", 1, dim.start},
		{"coords", 0, func(d dim, rank int) int64 { return int64(d.coord(rank)) }},
		{"grid", 0, func(d dim, _ int) int64 { return int64(d.count) }},
		{"rank", 0, func(_ dim, rank int) int64 { return int64(rank) }},
	} {
		// A header may leave out a slowest dimension that counts the variables.
		for count := len(dims); count > 0 && (count == len(dims) || count > 1 && dims[count].count == 1); count-- {
			p := part{value: kind.name, first: kind.first}
			for i := range count {
				p.chosen = append(p.chosen, index(i, count, sp.c))
			}
			if kind.name == "rank" {
				p.chosen = p.chosen[:1]
			}
			for _, size := range []int64{8, 4} {
				p.number, p.element = word('i', size, sp.main.big), int64(len(p.chosen))*size
				ok := p.element <= f.blocks[0].size && (kind.name != "rank" || sp.numbered)
				for rank := 0; ok && rank < len(f.blocks); rank++ {
					for i, d := range p.chosen {
						ok = ok && p.number.value(f.blocks[rank].word(int64(i)*size, size)) == float64(kind.value(dims[d], rank)+kind.first)
					}
				}
				if ok {
					p.findings = findings{{supported, -1, fmt.Sprintf("on every rank it is the value %q", kind.name)}}
					return p, true
				}
			}
		}
	}
	return part{}, false
}

// coordinates looks for evenly rising values, one for each site of a dimension that is not split. They
// are the same on every rank now, and would not be on a grid that splits that dimension.
func (sp splitter) coordinates(f *field, same int64, from int) (part, bool) {
	typed := &field{blocks: f.blocks, number: sp.main.number}
	for _, d := range sp.main.dims[min(from, len(sp.main.dims)):] {
		n := d.local(0)
		ok := typed.kind == 'f' && d.count == 1 && n >= 4 && n*typed.size <= same
		for i := int64(2); ok && i < n; i++ {
			at := func(back int64) float64 { return typed.at(0, (i-back)*typed.size) }
			step, before := at(0)-at(1), at(1)-at(2)
			ok = before > 0 && math.Abs(step-before) < before/4
		}
		if ok {
			d.periodic = false
			p := part{guess: guess{shape{typed.size, []dim{d}}, findings{{supported, -1, "evenly rising values, one for each site, the same on every rank"}}}}
			p.number = word('f', typed.size, typed.big)
			return p, true
		}
	}
	return part{}, false
}

// margins lists the lengths that a header and a trailer round an array may have. They are made of
// small integers, and of words that are the same on every rank.
func margins(f *field) (all [][2]int64) {
	shortest := slices.MinFunc(f.blocks, func(a, b span) int { return cmp.Compare(a.size, b.size) }).size
	run := func(at func(b *span, n int64) int64) (n int64) {
		for ; n < min(shortest/4, 4096); n += 4 {
			same, small, first := true, true, &f.blocks[0]
			for rank := range sample(int64(len(f.blocks)), thorough) {
				b := &f.blocks[rank]
				w := b.word(at(b, n), 4)
				same, small = same && w == first.word(at(first, n), 4), small && f.kind != 'i' && (w < 1<<20 || bits.ReverseBytes32(uint32(w)) < 1<<16)
			}
			if !same && !small {
				break
			}
		}
		return n
	}
	head, tail := run(func(_ *span, n int64) int64 { return n }), run(func(b *span, n int64) int64 { return b.size - n - 4 })
	for _, h := range []int64{head, max(head-4, 0), 0} {
		for _, t := range []int64{tail, max(tail-4, 0), 0} {
			if h+t > 0 && !slices.Contains(all, [2]int64{h, t}) {
				all = append(all, [2]int64{h, t})
			}
		}
	}
	return all
}
