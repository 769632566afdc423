package infer

import (
	"fmt"
	"slices"
)

// A verdict is what the files say of a claim. The worse comes first.
type verdict int

const (
	contradicted verdict = iota
	unknown
	stale // the sites bear it out, but the ghost sites are not their copies
	supported
)

// A finding is the verdict on one dimension of a shape, or with dim -1 on all of it.
type finding struct {
	verdict
	dim  int
	text string
}

type findings []finding

func (all findings) verdict() verdict {
	worst := supported
	for _, f := range all {
		worst = min(worst, f.verdict)
	}
	return worst
}

// judge tests a shape against a field's bytes. It stops at the first contradiction. Ranks along those
// of the grid's axes that do not split the shape must hold copies.
func judge(f *field, s shape, grid []axis) (all findings) {
	for _, x := range grid {
		if slices.Contains(s.axes(), x) {
			continue
		}
		if a, ok := f.copies(x, s.bytes); !ok {
			return findings{{contradicted, -1, fmt.Sprintf("ranks %d and %d should hold copies, and differ", a, a+x.step)}}
		}
	}
	for d, dim := range s.dims {
		between := finding{verdict: supported}
		if dim.count > 1 {
			between = judgeFaces(f, s, d)
			all = append(all, between)
		}
		if dim.halo() > 0 && between.verdict == supported {
			all = append(all, judgeEdge(f, s, d))
		}
		if all.verdict() == contradicted {
			break
		}
	}
	return all
}

// copies reports whether neighbours along an axis hold the same bytes, or else the first that do not.
func (f *field) copies(x axis, length func(rank int) int64) (int, bool) {
	for a := range x.pairs(len(f.blocks)) {
		n := length(a)
		for i := range sample((n+7)/8, thorough) {
			if some := min(8, n-8*i); f.blocks[a].word(8*i, some) != f.blocks[a+x.step].word(8*i, some) {
				return a, false
			}
		}
	}
	return 0, true
}

func judgeFaces(f *field, s shape, d int) finding {
	dim := s.dims[d]
	if dim.halo() == 0 {
		found := judgeSmoothness(f, s, d)
		if layers := s.face(f, d, 0, dim.step).nearOverlap(); layers > 0 {
			return finding{contradicted, d, fmt.Sprintf("ranks 0 and %d have %d layers of sites in common, as they would with a halo", dim.step, layers)}
		}
		return found
	}
	var m match
	for a := range dim.pairs(len(f.blocks)) {
		face := s.face(f, d, a, a+dim.step)
		if face.overlap(dim.halo(), thorough, &m); m.all() {
			continue
		}
		differ := fmt.Sprintf("the ghost sites of ranks %d and %d are not copies of each other's sites", a, a+dim.step)
		switch smooth := judgeSmoothness(f, s, d); {
		case smooth.verdict == supported:
			return finding{stale, d, differ + ", but " + smooth.text}
		case smooth.verdict == unknown && face.unfilled(dim):
			return finding{unknown, d, "the ghost sites were never filled"}
		}
		return finding{contradicted, d, differ}
	}
	if !m.telling(f.number) {
		return finding{unknown, d, "the values at the blocks' faces are too uniform to show a halo"}
	}
	return finding{supported, d, fmt.Sprintf("neighbours have %d layers in common, equal in all %d samples", dim.halo(), m.samples)}
}

// judgeSmoothness asks that every block runs on into the next, and much better than into the first of its line.
func judgeSmoothness(f *field, s shape, d int) finding {
	dim, good, poor := s.dims[d], 0, 0
	for a := range dim.pairs(len(f.blocks)) {
		next := s.face(f, d, a, a+dim.step).inside(dim).bend(thorough)
		switch first := a - dim.coord(a)*dim.step; {
		case next.broken():
			return finding{contradicted, d, fmt.Sprintf("the values are smooth within ranks %d and %d, and jump between them", a, a+dim.step)}
		case next.beats(s.face(f, d, a, first).inside(dim).bend(thorough)):
			good++
		case next.samples > 0:
			poor++
		}
	}
	if good == 0 || poor > 0 {
		return finding{unknown, d, "neither ghost sites nor smooth values show which blocks are neighbours"}
	}
	return finding{supported, d, fmt.Sprintf("the values run on smoothly from each block to the next, in all %d pairs sampled", good)}
}

// wrap compares the layers at the two edges of the array.
func wrap(f *field, s shape, d int) (m match) {
	dim := s.dims[d]
	for r := range sample(int64(len(f.blocks)), 16) {
		first := int(r) - dim.coord(int(r))*dim.step
		s.face(f, d, first+(dim.count-1)*dim.step, first).overlap(dim.halo(), thorough, &m)
	}
	return m
}

func judgeEdge(f *field, s shape, d int) finding {
	dim := s.dims[d]
	switch m := wrap(f, s, d); {
	case dim.periodic && !m.all() && s.face(f, d, 0, 0).unfilled(dim) && dim.count == 1:
		return finding{unknown, d, "the ghost sites at the edges hold one value, which a periodic edge drops"}
	case dim.periodic && !m.all():
		return finding{contradicted, d, "the ghost sites at the edges are not copies of the opposite face, and a periodic edge would drop their values"}
	case dim.periodic && !m.telling(f.number):
		return finding{unknown, d, "the values at the edges are too uniform to show whether they are periodic"}
	case dim.periodic:
		return finding{supported, d, "the ghost sites at the edges equal the opposite face"}
	case m.all():
		return finding{supported, d, "the ghost sites at the edges equal the opposite face, so the edge could be periodic"}
	case m.score() > 0.6:
		return finding{unknown, d, "most ghost sites at the edges equal the opposite face, but not all"}
	}
	return finding{supported, d, "the ghost sites at the edges have values of their own"}
}

// withEdges makes each dimension periodic whose ghost sites equal the opposite face.
func withEdges(f *field, s shape) shape {
	s.dims = slices.Clone(s.dims)
	for d := range s.dims {
		s.dims[d].periodic = s.dims[d].halo() > 0 && wrap(f, s, d).all()
	}
	return s
}
