package infer

import (
	"cmp"
	"slices"
)

// assemble makes a shape of joints, if their rows nest. What lies between them becomes dimensions that
// are not split.
func assemble(f *field, joints []joint) (s shape, ok bool) {
	joints = slices.SortedFunc(slices.Values(joints), func(a, b joint) int { return cmp.Compare(b.rows, a.rows) })
	rows := make([][]int64, len(joints)) // the bytes in a row, at each coordinate
	inner := []int64{f.unit}             // what each joint's stride must be a multiple of
	for i, j := range joints {
		for c := range j.count {
			rows[i] = append(rows[i], f.blocks[c*j.step].size/j.rows)
		}
		if gcd(gcd(rows[i]...), j.overlap)%inner[i] != 0 || rows[i][0] == inner[i] {
			return s, false
		}
		inner = append(inner, rows[i][0])
	}
	var usual int64 // the layers that a slower dimension has in common
	for i, j := range slices.Backward(joints) {
		common := gcd(gcd(rows[i]...), j.overlap)
		switch {
		case j.overlap > 0 && f.locals == nil:
			joints[i].stride = ghostStride(f, j.overlap, inner[i], common, usual, i == 0)
			usual = j.overlap / joints[i].stride
		case j.stride%inner[i] != 0 || common%j.stride != 0:
			joints[i].stride = inner[i]
		}
	}

	s.element = f.unit
	if f.locals == nil && len(joints) > 0 {
		s.element = f.siteSize(joints[0].stride)
	}
	for i, j := range joints {
		s.dims = append(s.dims, f.between(len(s.dims), s.bytes(0), j.stride, false)...)
		d := dim{axis: j.axis, grid: int(j.rows)}.withHalo(j.overlap / j.stride)
		for _, row := range rows[i] {
			d.cuts = append(d.cuts, (row-j.overlap)/j.stride)
		}
		s.dims = append(s.dims, d)
	}
	s.dims = append(s.dims, f.between(len(s.dims), s.bytes(0), f.blocks[0].size, true)...)
	return s, s.fits(f)
}

// ghostStride says how many layers an overlap is. One thick layer and two thin ones make the same file,
// so it takes the stride along which the values are smoothest, or else the most usual halo.
func ghostStride(f *field, overlap, inner, common, usual int64, fastest bool) int64 {
	var possible []int64
	for layers := int64(1); layers <= maxOverlap; layers++ {
		if stride := overlap / layers; overlap%layers == 0 && stride%inner == 0 && common%stride == 0 {
			possible = append(possible, layers)
		}
	}
	preferred := []int64{usual, 2, 4, 6}
	if adjacent := overlap / inner; adjacent <= 8 && (adjacent%2 == 0 || !fastest && !slices.Contains(possible, usual)) {
		if preferred = slices.Insert(preferred, 0, adjacent); fastest && !f.given {
			preferred[0], preferred[1] = usual, adjacent // a site may be several words
		}
	}
	preferred = append(preferred, possible...)
	stride := common
	if i := slices.IndexFunc(preferred, func(layers int64) bool { return slices.Contains(possible, layers) }); i >= 0 {
		stride = overlap / preferred[i]
	}
	if stride == inner && overlap == usual*stride {
		return stride
	}
	for _, layers := range possible {
		if layers <= 8 && f.roughness(overlap/layers) < f.roughness(stride)-0.7 {
			stride = overlap / layers
		}
	}
	return stride
}

// siteSize is the shortest stride within a layer along which the values are smooth, or else the whole layer.
func (f *field) siteSize(layer int64) int64 {
	unrelated := f.roughness(0)
	for _, units := range divisors(layer / f.unit) {
		if stride := units * f.unit; 4*stride <= layer && f.roughness(stride) < unrelated-1 {
			return stride
		}
	}
	return layer
}

// between returns the dimensions, from number d on, that lead from one stride to another. Without a
// header, a dimension ends where smooth values jump.
func (f *field) between(d int, from, to int64, last bool) (dims []dim) {
	if f.locals != nil {
		for _, n := range f.locals[0][d:] {
			if from == to && n > 1 && !last {
				break
			}
			dims, from = append(dims, whole(n)), from*n
		}
		return dims
	}
	for from < to {
		lengths := divisors(to / from)
		i := slices.IndexFunc(lengths, func(n int64) bool { return n == to/from || f.jumpsAfter(from, n) })
		dims, from = append(dims, whole(lengths[i])), from*lengths[i]
	}
	return dims
}

func (f *field) jumpsAfter(stride, sites int64) bool {
	row, words := stride*sites, stride/f.size
	b := face{f, 0, 0, stride, sites, sites, (f.blocks[0].size/row - 1) * words, func(i int64) (int64, int64) {
		start := i/words*row + i%words*f.size
		return start, start + row
	}}.bend(thorough)
	return b.samples >= 4 && b.breaks*10 >= b.samples*8
}
