package layout

import "math"

// maxLevels bounds the nesting that a Learner follows. It is the most dimensions that an array has.
const maxLevels = 12

// Learner finds the pattern in one caller's reads or writes: sequential, one stride, or strides nested to
// any depth, as of a box in an array. It does not matter where the calls cut the runs. The zero value
// has seen nothing.
//
// It holds the simplest pattern that explains the latest calls, whose outermost stride goes on for ever.
// So it is wrong once at the end of the first row, once at the end of the first plane, and so on.
type Learner struct {
	origin int64
	levels []level // innermost first. Level 0 counts the bytes of a run
	seen   int64   // packed bytes since the origin
	view   *View   // of the pattern; nil until it is asked for
}

// level repeats an item of some packed size at a step. The item is all of the level below.
type level struct{ size, step int64 }

// offset returns where a packed offset lies under the innermost n levels, counted from their start.
func (l *Learner) offset(packed int64, n int) (off int64) {
	for i := n - 1; i >= 0; i-- {
		off, packed = off+packed/l.levels[i].size*l.levels[i].step, packed%l.levels[i].size
	}
	return off
}

// fits reports whether n bytes at off are the next ones, and lie in one run.
func (l *Learner) fits(off, n int64) bool {
	if len(l.levels) > 1 && l.seen%l.levels[1].size+n > l.levels[1].size {
		return false
	}
	return len(l.levels) > 0 && off-l.origin == l.offset(l.seen, len(l.levels))
}

// Observe takes the next call, of n > 0 bytes at off, and reports whether it was the one predicted.
func (l *Learner) Observe(off, n int64) (predicted bool) {
	if predicted = l.fits(off, n); !predicted {
		if l.view = nil; !l.revise(off, n) {
			l.origin, l.seen, l.levels = off, 0, append(l.levels[:0], level{1, 1})
		}
	}
	l.seen += n
	return predicted
}

// revise changes the pattern so that a call fits, keeping as many of the inner levels as it can.
func (l *Learner) revise(off, n int64) bool {
	if len(l.levels) == 0 || off <= l.origin+l.offset(l.seen-1, len(l.levels)) {
		return false
	}
	// A level whose item has just ended may have more items than it seemed to.
	top, all := 0, *l
	for k := 0; k < len(all.levels) && all.seen%all.levels[k].size == 0; k++ {
		top = k
		if *l = all.cutAbove(k); l.fits(off, n) {
			return true
		}
	}
	// Otherwise the outermost of those levels ends here, and the jump is the step of a new one.
	*l = all.cutAbove(top)
	// But an outer jump is never shorter than an inner one. If this one is, the level had the wrong step,
	// and its last item is the first with the right one. Nor has a single item a step of its own.
	item := l.levels[top]
	if last := l.origin + l.offset(l.seen-item.size, top+1); top > 0 && (off-last < item.step || last == l.origin) {
		l.origin, l.seen, l.levels = last, item.size, l.levels[:top]
	}
	l.levels = append(l.levels, level{l.seen, off - l.origin})
	return len(l.levels) <= maxLevels && l.fits(off, n)
}

// cutAbove returns the pattern without the levels above k, from where level k last began.
func (l Learner) cutAbove(k int) Learner {
	if k+1 < len(l.levels) {
		before := (l.seen - 1) / l.levels[k+1].size * l.levels[k+1].size
		l.origin, l.seen = l.origin+l.offset(before, len(l.levels)), l.seen-before
	}
	l.levels = l.levels[:k+1]
	return l
}

// Next returns the pattern, and the packed offset in it of the next call. It returns the same view for as
// long as the calls are predicted. Something must have been observed.
func (l *Learner) Next() (v *View, packed int64) {
	if l.view == nil {
		l.view = run(l.origin, 1)
		for i, this := range l.levels {
			count := (math.MaxInt64-l.origin-l.view.span)/this.step + 1
			if i+1 < len(l.levels) {
				count = l.levels[i+1].size / this.size
			}
			l.view, _ = Repeat(l.view, count, this.step) // these ascend, and end within the largest file
		}
	}
	return l.view, l.seen
}
