package infer

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
)

// maxOverlap is the most layers that neighbours may have in common: a halo of 6 on each side.
const maxOverlap = 12

// A joint is how the blocks along one axis meet. Each block is the same number of rows, and the rows of
// neighbours continue each other. A joint of a block with itself is a periodic halo.
type joint struct {
	axis
	rows    int64
	overlap int64   // the bytes at the end of a row that the next block's row begins with
	stride  int64   // of the dimension; with an overlap, only one that divides it
	score   float64 // higher is better
}

// A guess is a shape, with all that speaks for and against it.
type guess struct {
	shape
	findings
}

func (g guess) certain() bool { return g.dims != nil && g.verdict() == supported }

func (g *guess) doubt(dim int, format string, args ...any) {
	g.findings = append(g.findings, finding{unknown, dim, fmt.Sprintf(format, args...)})
}

// search finds the shape of a field from its bytes. If grid is nil it finds the grid too. The guess has
// no dimensions if some axis shows no joint.
func search(f *field, grid []axis) guess {
	byGhosts := searchBy(f, grid, true)
	if f.kind == 0 || byGhosts.dims != nil && !byGhosts.hasHalo() {
		return byGhosts
	}
	// Values that repeat, as in a plane wave, can pass for ghost sites.
	bySmoothness := searchBy(f, grid, false)
	switch {
	case byGhosts.certain() && bySmoothness.certain() && !slices.Equal(byGhosts.rows(), bySmoothness.rows()):
		byGhosts.doubt(-1, "the values are also smooth under another rule, without a halo")
	case byGhosts.certain(), byGhosts.dims != nil && !bySmoothness.certain():
	case bySmoothness.certain() && slices.ContainsFunc(bySmoothness.axes(), func(x axis) bool {
		all := overlaps(f, x.step)
		return len(all) > 0 && all[0].score > 0.5
	}):
		bySmoothness.doubt(-1, "neighbours have many values in common, as they would with a halo")
		return bySmoothness
	default:
		return bySmoothness
	}
	return byGhosts
}

// rows are the lengths in bytes of rank 0's rows in the dimensions that are split.
func (s shape) rows() (rows []int64) {
	for d, dim := range s.dims {
		if dim.count > 1 {
			rows = append(rows, s.stride(d+1, 0))
		}
	}
	return rows
}

func searchBy(f *field, grid []axis, ghosts bool) (g guess) {
	var joints []joint
	ranks := len(f.blocks)
	add := func(x axis, fixed bool) bool {
		j, sure, found := findJoint(f, x.step, ghosts)
		if !found {
			return false
		}
		if j.axis = x; !fixed {
			j.count = j.length(f)
		}
		if !sure {
			g.doubt(-1, "ranks 0 and %d fit together in more than one way", x.step)
		}
		joints = append(joints, j)
		return j.count > 1
	}
	if grid == nil {
		for step := 1; step < ranks; step *= joints[len(joints)-1].count {
			if !add(axis{step, ranks / step}, false) {
				return guess{}
			}
		}
	}
	for _, x := range grid {
		if _, same := f.copies(x, func(rank int) int64 { return f.blocks[rank].size }); same && f.blocks[0].size == f.blocks[x.step].size {
			continue
		}
		if !add(x, true) {
			return guess{}
		}
	}
	if _, ok := assemble(f, joints); !ok || len(joints) == 0 {
		return guess{}
	}
	g.shape = addWraps(f, joints, &g)
	g.findings = append(g.findings, judge(f, g.shape, grid)...)
	if g.element > 4*f.unit && f.uniform(f.unit) {
		g.doubt(-1, "the values hardly vary within a site, which may hide a dimension and its halo")
	}
	for d, dim := range g.dims {
		if _, same := f.copies(dim.axis, g.bytes); dim.count > 1 && same || dim.local(0) > 2 && f.uniform(g.stride(d, 0)) {
			g.doubt(d, "the values hardly vary along it, so they would fit other rules too")
		}
		if dim.periodic && dim.low != dim.high {
			g.doubt(d, "the halo has one more site on one side, and the files do not show which")
		}
	}
	return g
}

// splits yields the ways to see two blocks as equal numbers of rows, with strides that divide both rows.
func splits(f *field, a, b int) iter.Seq2[int64, int64] {
	return func(yield func(rows, stride int64) bool) {
		if f.locals != nil {
			stride := f.unit
			for d, n := range f.locals[a] {
				others := func(rank int) []int64 { return slices.Delete(slices.Clone(f.locals[rank]), d, d+1) }
				if n > 1 && slices.Equal(others(a), others(b)) && !yield(f.blocks[a].size/stride/n, stride) {
					return
				}
				stride *= n
			}
			return
		}
		units := gcd(f.blocks[a].size, f.blocks[b].size) / f.unit
		all := divisors(units)
		for _, rows := range all {
			for _, stride := range all {
				if units/rows%stride == 0 && !yield(rows, stride*f.unit) {
					return
				}
			}
		}
	}
}

func best(joints []joint) []joint {
	slices.SortStableFunc(joints, func(a, b joint) int { return cmp.Compare(b.score, a.score) })
	return joints
}

// findJoint finds how rank b follows rank 0, and whether no other way is nearly as good.
func findJoint(f *field, b int, ghosts bool) (j joint, sure, found bool) {
	if ghosts {
		if all := overlaps(f, b); len(all) > 0 {
			// Other rows with the same shift between the blocks see some of the same words.
			shift := func(j joint) int64 { return f.blocks[0].size/j.rows - j.overlap }
			return all[0], !slices.ContainsFunc(all, func(j joint) bool { return shift(j) != shift(all[0]) && j.score > 0.9*all[0].score }), true
		}
	}
	return smoothJoint(f, b)
}

// overlaps lists the joints at which many of rank 0's words are also rank b's, the best first.
func overlaps(f *field, b int) (all []joint) {
	tried := map[[2]int64]bool{}
	if known, ok := f.overlaps[b]; ok {
		return known
	} else if f.overlaps == nil {
		f.overlaps = map[int][]joint{}
	}
	for rows, stride := range splits(f, 0, b) {
		face := rowFace(f, 0, b, rows, stride)
		for layers := int64(1); layers <= maxOverlap && layers < min(face.na, face.nb); layers++ {
			key := [2]int64{rows, layers * stride}
			if tried[key] || f.large() && layers > 4 && layers%2 == 1 {
				continue
			}
			tried[key] = true
			var few, many match
			if f.large() { // corners are a small part of a large block, so a few words tell
				if face.overlap(layers, 3, &few); few.equal == 0 {
					continue
				}
			}
			if face.overlap(layers, 2*quick, &few); few.varied == 0 {
				continue
			}
			face.overlap(layers, thorough, &many)
			// Values that are symmetric about the face have one layer in common, and no halo.
			symmetric := face.na%layers+face.nb%layers == 0 && rowFace(f, 0, b, rows, layers*stride).mirror().score() > many.score()/2
			if many.score() > 0.08 && !symmetric {
				all = append(all, joint{unsplit, rows, layers * stride, stride, many.score()})
			}
		}
	}
	f.overlaps[b] = best(all)
	return all
}

// smoothJoint finds the face across which the values bend least.
func smoothJoint(f *field, b int) (j joint, sure, found bool) {
	if f.kind == 0 {
		return j, false, false
	}
	var all []joint
	for rows, stride := range splits(f, 0, b) {
		lines := int64(quick)
		if f.large() {
			if lines /= 2; !f.smoothest(stride) {
				continue
			}
		}
		if bend := rowFace(f, 0, b, rows, stride).bend(lines); bend.samples > 0 {
			all = append(all, joint{unsplit, rows, 0, stride, -bend.worst()})
		}
	}
	all = best(all)[:min(len(all), 48)]
	bends := map[[2]int64]bend{}
	all = slices.DeleteFunc(all, func(j joint) bool {
		bends[[2]int64{j.rows, j.stride}] = rowFace(f, 0, b, j.rows, j.stride).bend(2 * thorough)
		return !bends[[2]int64{j.rows, j.stride}].continuous()
	})
	of := func(j joint) bend { return bends[[2]int64{j.rows, j.stride}] }
	for i, j := range all {
		all[i].score = -of(j).worst()
	}
	if len(best(all)) == 0 {
		return j, false, false
	}
	top := all[0]
	j, sure = top, true
	for _, other := range all {
		switch {
		case other.rows != top.rows:
			sure = sure && (other.score < top.score-0.3 || !other.holds(f, 0, b))
		case other.stride < j.stride && top.stride%other.stride == 0 && of(other).across < of(top).across+0.3:
			j = other // a straight line is as straight at every second site
		}
	}
	return j, sure, j.holds(f, 0, b)
}

// smoothest reports whether a stride could be a dimension's: the values are smooth along it, and not
// just because they are along a small fraction of it.
func (f *field) smoothest(stride int64) bool {
	rough := f.roughness(stride)
	return rough < f.roughness(0)-0.5 && !slices.ContainsFunc([]int64{2, 3, 5}, func(n int64) bool {
		return f.locals == nil && stride%(n*f.unit) == 0 && f.roughness(stride/n) < rough+0.3
	})
}

// holds reports whether rank b follows rank a as the joint says.
func (j joint) holds(f *field, a, b int) bool {
	sizeA, sizeB := f.blocks[a].size, f.blocks[b].size
	if sizeB%(j.rows*f.unit) != 0 || sizeB/j.rows <= j.overlap {
		return false
	}
	if j.overlap > 0 { // its stride was only one that suits the first two blocks
		j.stride = gcd(j.stride, sizeA/j.rows, sizeB/j.rows)
	}
	if sizeB%(j.rows*j.stride) != 0 || j.overlap/j.stride > maxOverlap*maxOverlap {
		return false
	}
	face := rowFace(f, a, b, j.rows, j.stride)
	if j.overlap == 0 {
		return face.bend(2 * thorough).beats(rowFace(f, a, 0, j.rows, j.stride).bend(2 * thorough))
	}
	var m match
	face.overlap(j.overlap/j.stride, thorough, &m)
	return m.all() || m.score() > j.score/2
}

// length is the number of ranks along the joint's axis: the greatest divisor of its count up to which it holds.
func (j joint) length(f *field) int {
	count := 2
	for count < j.count && j.holds(f, (count-1)*j.step, count*j.step) {
		count++
	}
	for j.count%count != 0 {
		count--
	}
	return count
}

// addWraps adds the periodic halos of the dimensions that are not split, and returns the whole shape.
func addWraps(f *field, joints []joint, g *guess) shape {
	// Only a code that has ghost sites between blocks gives reason to wonder about a near miss.
	wary := slices.ContainsFunc(joints, func(j joint) bool { return j.overlap > 0 })
	wraps := overlaps(f, 0)
	for _, w := range wraps {
		if _, ok := assemble(f, append(slices.Clip(joints), w)); !ok || w.score < 0.15 {
			continue
		}
		if !slices.ContainsFunc(wraps, func(v joint) bool { return v.rows == w.rows && v.overlap != w.overlap && v.score > 0.9*w.score }) {
			joints = append(joints, w)
		} else if wary && w.score > 0.8 {
			g.doubt(-1, "the values repeat along a dimension that is not split, which hides any halo there")
			wary = false
		}
	}
	for {
		s, _ := assemble(f, joints)
		s = withEdges(f, s)
		failed := slices.IndexFunc(joints, func(j joint) bool {
			d := slices.IndexFunc(s.dims, func(d dim) bool { return d.grid == int(j.rows) })
			return j.count == 1 && !s.soundWrap(f, d)
		})
		if failed < 0 {
			for d := range s.dims {
				s.dims[d].grid = d
			}
			return s
		}
		if wary && joints[failed].score > 0.6 {
			g.doubt(-1, "a dimension that is not split may have a periodic halo: many of its first and last sites are equal")
		}
		joints = slices.Delete(joints, failed, failed+1)
	}
}

// soundWrap reports whether a dimension that is not split has a periodic halo, and not just values that repeat.
func (s shape) soundWrap(f *field, d int) bool {
	w := s.dims[d]
	usual := slices.ContainsFunc(s.dims, func(other dim) bool { return other.count > 1 && other.halo() == w.halo() })
	// Two equal variables look like one dimension that is half halo.
	thin := usual && w.cuts[0] >= 3 && (d == 0 || s.dims[d-1].halo() > 0)
	return w.periodic && w.low == w.high && wrap(f, s, d).telling(f.number) && (thin || w.cuts[0] > w.halo())
}
