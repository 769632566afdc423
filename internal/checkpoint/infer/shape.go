package infer

import (
	"iter"
	"slices"
)

// A field is the same thing in every rank's file: a record, a part of one, or the whole file.
type field struct {
	blocks []span // by rank
	number
	locals [][]int64 // each block's lengths, the fastest first, if a header gives them

	// What has been measured already, under the present number.
	overlaps map[int][]joint
	roughs   map[int64]float64
}

func (f *field) word(rank int, off int64) uint64 { return f.blocks[rank].word(off, f.size) }

func (f *field) at(rank int, off int64) float64 { return f.value(f.word(rank, off)) }

// large reports whether reading all that a search could sample would take too long.
func (f *field) large() bool { return f.blocks[0].size > 4<<20 }

// slice cuts each block to the offset and length that where gives for it.
func (f *field) slice(where func(rank int) (off, n int64)) *field {
	part := &field{blocks: make([]span, len(f.blocks)), number: f.number}
	for rank, b := range f.blocks {
		part.blocks[rank] = b.slice(where(rank))
	}
	return part
}

// An axis is a dimension of the process grid: count ranks, whose numbers lie step apart.
type axis struct{ step, count int }

var unsplit = axis{1, 1}

func (x axis) coord(rank int) int { return rank / x.step % x.count }

// pairs yields ranks that have a next one along the axis: the line through rank 0, and a sample of the others.
func (x axis) pairs(ranks int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for c := range sample(int64(x.count-1), 64) {
			if !yield(int(c) * x.step) {
				return
			}
		}
		for r := range sample(int64(ranks), 16) {
			if rank, c := int(r), x.coord(int(r)); c < x.count-1 && rank != c*x.step && !yield(rank) {
				return
			}
		}
	}
}

// A dim is one dimension of a field.
type dim struct {
	axis
	cuts      []int64 // the sites that each coordinate owns
	low, high int64   // ghost sites
	periodic  bool
	grid      int // the dimension of the largest field that it runs along, or -1
}

func whole(sites int64) dim { return dim{axis: unsplit, cuts: []int64{sites}, grid: -1} }

func (d dim) halo() int64 { return d.low + d.high }

// withHalo shares ghost sites between the two sides. The files show only their sum.
func (d dim) withHalo(sites int64) dim {
	d.low, d.high = sites/2, sites-sites/2
	return d
}

func (d dim) owned(rank int) int64 { return d.cuts[d.coord(rank)] }

func (d dim) local(rank int) int64 { return d.owned(rank) + d.halo() }

func (d dim) start(rank int) int64 { return sum(d.cuts[:d.coord(rank)]) }

// A shape says where the bytes of a field's blocks belong. Its first dimension is the fastest.
type shape struct {
	element int64
	dims    []dim
}

// stride is the number of bytes from one site of a block to the next in dimension d.
func (s shape) stride(d, rank int) int64 {
	stride := s.element
	for _, dim := range s.dims[:d] {
		stride *= dim.local(rank)
	}
	return stride
}

func (s shape) bytes(rank int) int64 { return s.stride(len(s.dims), rank) }

func (s shape) fits(f *field) bool {
	for rank, b := range f.blocks {
		if s.bytes(rank) != b.size {
			return false
		}
	}
	return !slices.ContainsFunc(s.dims, func(d dim) bool { return slices.Min(d.cuts) < 1 })
}

// axes are those that split the shape, the fastest dimension's first.
func (s shape) axes() (axes []axis) {
	for _, d := range s.dims {
		if d.count > 1 {
			axes = append(axes, d.axis)
		}
	}
	return axes
}

func (s shape) hasHalo() bool {
	return slices.ContainsFunc(s.dims, func(d dim) bool { return d.halo() > 0 })
}

// sample yields all of 0 to n-1, or else one number from each of most equal parts of that range, in
// order. A large sample includes both ends.
func sample(n, most int64) iter.Seq[int64] {
	return func(yield func(int64) bool) {
		for i := range min(n, most) {
			at := i
			switch {
			case n <= most, most >= thorough && i == 0:
			case most >= thorough && i == most-1:
				at = n - 1
			default:
				from, to := i*n/most, (i+1)*n/most
				at = from + scramble(i)%(to-from)
			}
			if !yield(at) {
				return
			}
		}
	}
}

// The numbers of lines that a face is sampled at: to sift candidates, and to judge one.
const (
	quick    = 16
	thorough = 128
)

// scramble stands for a random number, but gives the same answer in every run.
func scramble(i int64) int64 {
	x := uint64(i+1) * 0x9E3779B97F4A7C15
	x = (x ^ x>>31) * 0xBF58476D1CE4E5B9
	return int64((x ^ x>>29) >> 1)
}

func sum(numbers []int64) (total int64) {
	for _, n := range numbers {
		total += n
	}
	return total
}

func gcd(numbers ...int64) (divisor int64) {
	for _, n := range numbers {
		for n != 0 {
			divisor, n = n, divisor%n
		}
	}
	return divisor
}

// divisors are in ascending order.
func divisors(n int64) (all []int64) {
	for d := int64(1); d*d <= n; d++ {
		if n%d == 0 {
			all = append(all, d, n/d)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func reversed[T any](list []T) []T {
	list = slices.Clone(list)
	slices.Reverse(list)
	return list
}
