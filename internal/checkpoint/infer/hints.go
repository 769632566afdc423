package infer

import (
	"iter"
	"slices"

	"github.com/lexfs/lexfs/layout"
)

// Hints are what the user knows. Dimensions are in the order that the rule is to have.
type Hints struct {
	Global, Grid []int64
	Dtype        string
}

func (h Hints) dimensions() int { return max(len(h.Global), len(h.Grid)) }

// in lists the dimensions with the fastest first, for an array in C's order or in Fortran's.
func (h Hints) in(c bool) Hints {
	if c {
		h.Global, h.Grid = reversed(h.Global), reversed(h.Grid)
	}
	return h
}

// reshape gives a shape the dimensions of the hints, and leaves every byte in its place. Of the ways to
// do so it takes the one that keeps most of the strides. The score is negative if there is none.
func (h Hints) reshape(f *field, found shape) (result shape, score int) {
	var fixed []int // the dimensions that the bytes have shown
	var strides []int64
	for d := range len(found.dims) + 1 {
		if strides = append(strides, found.stride(d, 0)); d < len(found.dims) && (found.dims[d].count > 1 || found.dims[d].periodic) {
			fixed = append(fixed, d)
		}
	}
	score = -1
	var extend func(s shape, fixed []int, points int)
	extend = func(s shape, fixed []int, points int) {
		d, stride := len(s.dims), s.bytes(0)
		if found.bytes(0)%stride != 0 {
			return
		}
		if slices.Contains(strides, stride) {
			points += 2
		} else if f.locals != nil {
			return
		}
		if d == h.dimensions() {
			if len(fixed) == 0 && points > score && s.fits(f) {
				result, score = s, points
			}
			return
		}
		try := func(next dim, fixed []int, points int) {
			if next.grid = d; (h.Global == nil || h.Global[d] == sum(next.cuts)) && (h.Grid == nil || h.Grid[d] == int64(next.count)) {
				extend(shape{s.element, append(slices.Clip(s.dims), next)}, fixed, points)
			}
		}
		if len(fixed) > 0 {
			if next, ok := found.dims[fixed[0]].rescale(strides[fixed[0]], stride); ok {
				try(next, fixed[1:], points)
			}
		}
		if h.Global != nil {
			try(whole(h.Global[d]), fixed, points)
			for halo := int64(2); halo <= maxOverlap; halo += 2 { // kept at the edges
				try(whole(h.Global[d]).withHalo(halo), fixed, points-1)
			}
			return
		}
		for _, end := range strides {
			if end == stride {
				try(whole(1), fixed, points-3)
			} else if end%stride == 0 {
				try(whole(end/stride), fixed, points)
			}
		}
	}
	for _, units := range divisors(found.bytes(0) / f.unit) {
		extend(shape{element: units * f.unit}, fixed, 4*h.dimensions())
	}
	return result, score
}

// rescale is the same dimension in layers of another thickness.
func (d dim) rescale(from, to int64) (dim, bool) {
	if gcd(gcd(d.cuts...), d.halo())*from%to != 0 || d.periodic && d.low*from%to != 0 {
		return d, false
	}
	d.cuts = slices.Clone(d.cuts)
	for c := range d.cuts {
		d.cuts[c] = d.cuts[c] * from / to
	}
	return d.withHalo(d.halo() * from / to), true
}

// fallback is for bytes that show no shape by themselves. Of the shapes that the hints, the headers and
// the sizes allow it takes the most likely, and reports whether that is in C's order.
func (h Hints) fallback(f *field, named []axis, orders []bool) (result guess, c bool) {
	tried := 0
	for _, order := range orders {
		for s := range h.in(order).shapes(f, named) {
			s = withEdges(f, s)
			if g := (guess{s, judge(f, s, nil)}); result.dims == nil || g.verdict() > result.verdict() {
				result, c = g, order
			}
			if tried++; tried%256 == 0 {
				break
			}
		}
	}
	switch {
	case result.dims == nil:
		return sideBySide(f, named), false
	case len(result.dims) == 1 && !result.hasHalo() && h.Global != nil && result.verdict() > contradicted:
		result.findings = findings{{supported, 0, "an array of one dimension has its blocks end to end"}}
	default:
		result.doubt(-1, "the sizes allow this grid and these orders, but the values do not rule out others")
	}
	return result, c
}

// shapes yields those that have the right sizes. The hints' dimensions have the fastest first.
func (h Hints) shapes(f *field, named []axis) iter.Seq[shape] {
	n := len(h.Global)
	if f.locals != nil {
		n = len(f.locals[0])
	}
	return func(yield func(shape) bool) {
		if n == 0 || n > 6 || h.dimensions() != 0 && h.dimensions() != n {
			return
		}
		for _, grid := range grids(int64(len(f.blocks)), n) {
			if h.Grid != nil && !slices.Equal(grid, h.Grid) {
				continue
			}
			for _, axes := range [][]axis{axesOf(grid), reversed(axesOf(reversed(grid)))} {
				if slices.ContainsFunc(named, func(x axis) bool { return !slices.Contains(axes, x) }) {
					continue
				}
				for choice := range 4 << n { // a width, and the dimensions that have a halo of it
					width, some := int64(choice>>n+1), choice%(1<<n)
					if some == 0 && width > 1 || some > 0 && h.Global == nil {
						continue
					}
					if s, ok := h.shape(f, axes, func(d int) int64 { return 2 * width * int64(some>>d&1) }); ok && !yield(s) {
						return
					}
				}
			}
		}
	}
}

func (h Hints) shape(f *field, axes []axis, halo func(d int) int64) (shape, bool) {
	s := shape{element: 1}
	for d, x := range axes {
		next := dim{axis: x, grid: d}.withHalo(halo(d))
		for c := range x.count {
			if f.locals != nil {
				next.cuts = append(next.cuts, f.locals[c*x.step][d]-next.halo())
			} else {
				_, sites := layout.Split(h.Global[d], int64(x.count), int64(c))
				next.cuts = append(next.cuts, sites)
			}
		}
		if slices.Min(next.cuts) < 1 || next.local(0) > f.blocks[0].size/s.bytes(0) || h.Global != nil && sum(next.cuts) != h.Global[d] {
			return s, false
		}
		s.dims = append(s.dims, next)
	}
	s.element = f.blocks[0].size / s.bytes(0)
	return s, s.element%f.unit == 0 && s.fits(f)
}

// grids lists the ways to spread ranks over n dimensions, beginning with those that split the slowest.
func grids(ranks int64, n int) (all [][]int64) {
	if n == 1 {
		return [][]int64{{ranks}}
	}
	for _, first := range divisors(ranks) {
		for _, rest := range grids(ranks/first, n-1) {
			all = append(all, append([]int64{first}, rest...))
		}
	}
	return all
}

// axesOf numbers the ranks with the grid's first dimension fastest.
func axesOf(grid []int64) (axes []axis) {
	step := 1
	for _, count := range grid {
		if axes = append(axes, axis{step, int(count)}); count == 1 {
			axes[len(axes)-1] = unsplit
		}
		step *= int(count)
	}
	return axes
}

// sideBySide takes each block for sites in a row. It loses nothing, but serves only the same grid.
func sideBySide(f *field, named []axis) (g guess) {
	var sizes []int64
	for _, b := range f.blocks {
		sizes = append(sizes, b.size)
	}
	if len(named) > 1 {
		g.element = sizes[0]
		for d, x := range named {
			g.dims = append(g.dims, dim{axis: x, cuts: slices.Repeat([]int64{1}, x.count), grid: d})
		}
	} else {
		g.element = gcd(gcd(sizes...), f.unit)
		for rank := range sizes {
			sizes[rank] /= g.element
		}
		g.dims = []dim{{axis: axis{1, len(sizes)}, cuts: sizes}}
	}
	g.doubt(-1, "neither ghost sites nor smooth values show how the blocks fit together, so this rule only puts them end to end: give --global and --grid")
	return g
}
