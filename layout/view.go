// Package layout is the geometry of lexfs, with no I/O: views that map packed bytes to the runs of a
// file, the blocks of arrays, the fragments that fall in each extent, and the placement of extents.
package layout

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"sort"
)

// MaxDepth is how deeply the strides of a view may nest.
const MaxDepth = 32

var (
	// ErrTooLarge marks a view beyond a stated limit, as opposed to a malformed one.
	ErrTooLarge = errors.New("view is too large")
	errOverflow = errors.New("offsets do not fit in 63 bits")
	errOrder    = errors.New("runs of a view must ascend without overlap")
)

// Stride is Count runs of Len bytes. The first starts at Off, and each next one Step bytes later.
type Stride struct{ Off, Len, Step, Count int64 }

// End returns the offset just past the last run.
func (s Stride) End() int64 { return s.Off + (s.Count-1)*s.Step + s.Len }

// Bytes returns the number of bytes in all the runs.
func (s Stride) Bytes() int64 { return s.Len * s.Count }

// View maps a packed stream of bytes to ascending runs of a file. It is immutable, and is one of three
// things: a run, a child repeated at a fixed step, or a list of parts.
type View struct {
	off, span int64 // the first byte, and the distance from there to just past the last
	size      int64 // packed bytes
	shortest  int64 // the shortest run
	depth     int

	child *View
	step  int64

	parts  []*View
	starts []int64 // the packed offset at which each part begins
}

// Identity maps each packed offset to the same offset of the file.
var Identity = run(0, math.MaxInt64)

func run(off, n int64) *View { return &View{off: off, span: n, size: n, shortest: n} }

func (v *View) isRun() bool { return v.size == v.span }

// Len returns the number of packed bytes.
func (v *View) Len() int64 { return v.size }

// ShortestRun bounds the number of runs in any packed range.
func (v *View) ShortestRun() int64 { return v.shortest }

// mulAdd returns a*b+c, or false if an operand is negative or the result overflows.
func mulAdd(a, b, c int64) (int64, bool) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	if a < 0 || b < 0 || c < 0 || hi != 0 || lo > uint64(math.MaxInt64-c) {
		return 0, false
	}
	return int64(lo) + c, true
}

// Run returns the view of n contiguous bytes at off.
func Run(off, n int64) (*View, error) {
	if _, ok := mulAdd(off, 1, n); !ok {
		return nil, fmt.Errorf("run of %d bytes at %d: %w", n, off, errOverflow)
	}
	return run(off, n), nil
}

// Shift returns v moved by some bytes.
func Shift(v *View, by int64) (*View, error) {
	if v.size == 0 {
		return v, nil
	}
	moved := *v
	moved.off += by
	if _, ok := mulAdd(moved.off, 1, v.span); !ok {
		return nil, fmt.Errorf("shift by %d: %w", by, errOverflow)
	}
	return &moved, nil
}

// Repeat returns count copies of v, step bytes apart.
func Repeat(v *View, count, step int64) (*View, error) {
	switch {
	case count < 0:
		return nil, fmt.Errorf("negative count %d", count)
	case count == 0 || v.size == 0:
		return run(0, 0), nil
	case count == 1:
		return v, nil
	case step < v.span:
		return nil, errOrder
	}
	end, ok := mulAdd(count-1, step, v.off+v.span)
	if !ok {
		return nil, fmt.Errorf("%d copies %d bytes apart: %w", count, step, errOverflow)
	}
	r := &View{off: v.off, span: end - v.off, size: v.size * count, shortest: v.shortest, depth: v.depth + 1, child: v, step: step}
	if r.isRun() {
		return run(r.off, r.size), nil
	}
	if v.child != nil && step%v.step == 0 && step/v.step == v.size/v.child.size {
		r.child, r.step, r.depth = v.child, v.step, v.depth // the copies carry on v's own stride
	}
	return r.checked()
}

// Concat returns the parts one after another.
func Concat(parts ...*View) (*View, error) {
	c := &View{shortest: math.MaxInt64}
	end := int64(0)
	for _, p := range parts {
		if p.size == 0 {
			continue
		}
		if p.off < end {
			return nil, errOrder
		}
		if last := len(c.parts) - 1; last >= 0 && p.off == end && p.isRun() && c.parts[last].isRun() {
			c.parts[last] = run(c.parts[last].off, c.parts[last].size+p.size)
		} else {
			c.parts, c.starts = append(c.parts, p), append(c.starts, c.size)
		}
		c.size += p.size
		end = p.off + p.span
	}
	switch len(c.parts) {
	case 0:
		return run(0, 0), nil
	case 1:
		return c.parts[0], nil
	}
	for _, p := range c.parts {
		c.shortest, c.depth = min(c.shortest, p.shortest), max(c.depth, p.depth+1)
	}
	c.off = c.parts[0].off
	c.span = end - c.off
	return c.checked()
}

func (v *View) checked() (*View, error) {
	if v.depth > MaxDepth {
		return nil, fmt.Errorf("%w: over %d levels", ErrTooLarge, MaxDepth)
	}
	return v, nil
}

// Walk visits, in order, the runs that hold n packed bytes from the given packed offset. It seeks
// straight there, and stops at the end of the view.
func (v *View) Walk(packed, n int64, visit func(Stride)) {
	if n = min(n, v.size-packed); packed >= 0 && n > 0 {
		v.walk(v.off, packed, n, visit)
	}
}

// walk takes the file offset of v's first byte as base.
func (v *View) walk(base, at, n int64, visit func(Stride)) {
	switch {
	case v.isRun():
		visit(Stride{base + at, n, n, 1})
	case v.child != nil:
		each := v.child.size
		for i, at := at/each, at%each; n > 0; at = 0 {
			if whole := n / each; at == 0 && whole > 1 && v.child.isRun() {
				visit(Stride{base + i*v.step, each, v.step, whole})
				i, n = i+whole, n-whole*each
				continue
			}
			take := min(n, each-at)
			v.child.walk(base+i*v.step, at, take, visit)
			i, n = i+1, n-take
		}
	default:
		i := sort.Search(len(v.starts), func(i int) bool { return v.starts[i] > at }) - 1
		for at -= v.starts[i]; n > 0; i, at = i+1, 0 {
			p := v.parts[i]
			take := min(n, p.size-at)
			p.walk(base+p.off-v.parts[0].off, at, take, visit)
			n -= take
		}
	}
}

// Below returns how many packed bytes lie below a file offset.
func (v *View) Below(off int64) int64 { return v.below(off - v.off) }

func (v *View) below(rel int64) int64 {
	switch {
	case rel <= 0:
		return 0
	case rel >= v.span:
		return v.size
	case v.isRun():
		return rel
	case v.child != nil:
		return rel/v.step*v.child.size + v.child.below(rel%v.step)
	}
	rel += v.parts[0].off
	i := sort.Search(len(v.parts), func(i int) bool { return v.parts[i].off > rel }) - 1
	return v.starts[i] + v.parts[i].below(rel-v.parts[i].off)
}
