package buffer

import (
	"iter"
	"math"
	"math/bits"
)

const (
	wordBits = 64
	ones     = ^uint64(0)
)

// marks is a set of bytes, in two levels. A line is 64 bytes, and only one that is partly dirty has a
// bit for each. So a run costs a bit for each line and a word for each ragged end.
type marks struct {
	whole, part []uint64 // a bit for each line; never in both
	bytes       []uint64 // a word for each line, meaningful if it is in part
	dirty       int
	lo, hi      int // every dirty byte lies between
}

func wordsFor(n int) int { return (n + wordBits - 1) / wordBits }

func markWords(size int) int { return wordsFor(size) + 2*wordsFor(wordsFor(size)) }

// newMarks takes markWords(size) zeroed words.
func newMarks(size int, words []uint64) marks {
	n := wordsFor(wordsFor(size))
	return marks{whole: words[:n], part: words[n : 2*n], bytes: words[2*n:], lo: math.MaxInt}
}

// between returns a word with the bits from lo up to hi set.
func between(lo, hi uint) uint64 { return ones >> (wordBits - (hi - lo)) << lo }

// Dirty returns the number of dirty bytes.
func (m *marks) Dirty() int { return m.dirty }

// Span returns the first dirty byte and the one past the last. There must be some.
func (m *marks) Span() (lo, hi int) { return m.lo, m.hi }

// Mark makes the bytes from lo up to hi dirty. There must be at least one.
func (m *marks) Mark(lo, hi int) {
	m.lo, m.hi = min(m.lo, lo), max(m.hi, hi)
	first, from := uint(lo)/wordBits, uint(lo)%wordBits
	last, to := uint(hi)/wordBits, uint(hi)%wordBits
	if first == last {
		m.markBytes(first, between(from, to))
		return
	}
	if from != 0 {
		m.markBytes(first, between(from, wordBits))
		first++
	}
	if to != 0 {
		m.markBytes(last, between(0, to))
	}
	for first < last {
		i := first / wordBits
		end := min(last, (i+1)*wordBits)
		lines := between(first%wordBits, end-i*wordBits) &^ m.whole[i]
		m.dirty += wordBits * bits.OnesCount64(lines)
		for counted := lines & m.part[i]; counted != 0; counted &= counted - 1 {
			m.dirty -= bits.OnesCount64(m.bytes[i*wordBits+uint(bits.TrailingZeros64(counted))])
		}
		m.whole[i], m.part[i], first = m.whole[i]|lines, m.part[i]&^lines, end
	}
}

// markStride marks count runs of one size, each a step after the last. Runs that share a line are marked
// together.
func (m *marks) markStride(off, size, step, count int) {
	end := off + (count-1)*step + size
	if step >= wordBits || count < 4 {
		for ; off < end; off += step {
			m.Mark(off, off+size)
		}
		return
	}
	m.lo, m.hi = min(m.lo, off), max(m.hi, end)
	var pattern uint64 // of a line that starts with a run
	for at := 0; at < wordBits; at += step {
		pattern |= between(uint(at), uint(min(at+size, wordBits)))
	}
	run, back := between(0, uint(size)), wordBits%step
	line, last := uint(off)/wordBits, uint(end-1)/wordBits
	mask, next := pattern<<(uint(off)%wordBits), (step-(wordBits-off%wordBits)%step)%step
	for ; line < last; line++ {
		m.markBytes(line, mask)
		// The next line has its first whole run at next, after what is left of the run before.
		mask = pattern<<uint(next) | run>>uint(step-next)
		if next -= back; next < 0 {
			next += step
		}
	}
	m.markBytes(last, mask&between(0, uint(end-1)%wordBits+1))
}

func (m *marks) markBytes(line uint, mask uint64) {
	old, i, bit := m.line(line), line/wordBits, uint64(1)<<(line%wordBits)
	m.dirty += bits.OnesCount64(mask &^ old)
	if old|mask == ones {
		m.whole[i], m.part[i] = m.whole[i]|bit, m.part[i]&^bit
	} else {
		m.bytes[line], m.part[i] = old|mask, m.part[i]|bit
	}
}

// line returns a bit for each byte of a line.
func (m *marks) line(line uint) uint64 {
	switch i, bit := line/wordBits, uint64(1)<<(line%wordBits); {
	case m.whole[i]&bit != 0:
		return ones
	case m.part[i]&bit != 0:
		return m.bytes[line]
	}
	return 0
}

// Clean makes every byte clean.
func (m *marks) Clean() {
	if m.dirty > 0 {
		lo, hi := m.lo/wordBits/wordBits, wordsFor(wordsFor(m.hi))
		clear(m.whole[lo:hi])
		clear(m.part[lo:hi])
	}
	m.dirty, m.lo, m.hi = 0, math.MaxInt, 0
}

// Runs yields the bounds of each run of dirty bytes between lo and hi.
func (m *marks) Runs(lo, hi int) iter.Seq2[int, int] { return m.stretches(lo, hi, 0) }

// Holes yields the bounds of each run of clean bytes between lo and hi.
func (m *marks) Holes(lo, hi int) iter.Seq2[int, int] { return m.stretches(lo, hi, ones) }

// Covers reports whether every byte between lo and hi is dirty.
func (m *marks) Covers(lo, hi int) bool { return m.next(lo, hi, ones) == hi }

func (m *marks) stretches(lo, hi int, flip uint64) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for start := m.next(lo, hi, flip); start < hi; {
			end := m.next(start, hi, ^flip)
			if !yield(start, end) {
				return
			}
			start = m.next(end, hi, flip)
		}
	}
}

// next returns the first byte from at whose mark, after flip, is set; or else hi.
func (m *marks) next(at, hi int, flip uint64) int {
	for at < hi {
		line := uint(at) / wordBits
		if w := (m.line(line) ^ flip) >> (uint(at) % wordBits); w != 0 {
			return min(at+bits.TrailingZeros64(w), hi)
		}
		i, after := line/wordBits, line%wordBits+1
		later := (m.whole[i] ^ flip | m.part[i]) >> after << after
		at = int(i*wordBits+uint(bits.TrailingZeros64(later))) * wordBits
	}
	return hi
}
