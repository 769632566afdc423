// Package buffer holds the bytes of one extent and records, by the byte, which of them are dirty.
//
// Its memory is mapped outside the Go heap, so that the garbage collector's headroom does not count
// against the budget and so that freeing a buffer gives its pages back at once.
package buffer

import (
	"errors"
	"iter"
	"math/bits"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	wordBits = 64
	hugePage = 2 << 20
)

// Buffer is not safe for concurrent use. Bytes that were never written hold anything.
type Buffer struct {
	Data []byte // aligned to a page

	marks  []byte
	words  []uint64 // marks, a bit for each byte of Data
	dirty  int
	lo, hi int // every dirty byte lies between
}

func markBytes(size int) int { return (size + wordBits - 1) / wordBits * 8 }

// Cost returns the memory that a buffer of size bytes takes.
func Cost(size int) int64 { return int64(size + markBytes(size)) }

func mmap(size int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return b, os.NewSyscallError("mmap", err)
}

// New maps a clean buffer.
func New(size int) (*Buffer, error) {
	data, err := mmap(size)
	if err != nil {
		return nil, err
	}
	marks, err := mmap(markBytes(size))
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(data))
	}
	if size >= hugePage { // the hint keeps a mapping from merging with its neighbours, and their number is limited
		_ = unix.Madvise(data, unix.MADV_HUGEPAGE)
	}
	words := unsafe.Slice((*uint64)(unsafe.Pointer(&marks[0])), len(marks)/8)
	return &Buffer{Data: data, marks: marks, words: words, lo: size}, nil
}

// Free unmaps the buffer.
func (b *Buffer) Free() {
	_, _ = unix.Munmap(b.Data), unix.Munmap(b.marks) // these fail only for memory that New did not map
	*b = Buffer{}
}

// Dirty returns the number of dirty bytes.
func (b *Buffer) Dirty() int { return b.dirty }

// Span returns the first dirty byte and the one past the last. The buffer must have some.
func (b *Buffer) Span() (lo, hi int) { return b.lo, b.hi }

// Mark makes the bytes from lo up to hi dirty. There must be at least one.
func (b *Buffer) Mark(lo, hi int) {
	b.lo, b.hi = min(b.lo, lo), max(b.hi, hi)
	words := b.words[lo/wordBits : (hi-1)/wordBits+1]
	mask, added := ^uint64(0)<<(lo%wordBits), 0
	for i, w := range words[:len(words)-1] {
		added += bits.OnesCount64(mask &^ w)
		words[i], mask = w|mask, ^uint64(0)
	}
	mask &= ^uint64(0) >> (wordBits - 1 - (hi-1)%wordBits)
	last := &words[len(words)-1]
	b.dirty += added + bits.OnesCount64(mask&^*last)
	*last |= mask
}

// Clean makes every byte clean.
func (b *Buffer) Clean() {
	if b.dirty > 0 {
		clear(b.words[b.lo/wordBits : (b.hi-1)/wordBits+1])
	}
	b.dirty, b.lo, b.hi = 0, len(b.Data), 0
}

// Runs yields the bounds of each run of dirty bytes between lo and hi.
func (b *Buffer) Runs(lo, hi int) iter.Seq2[int, int] { return b.stretches(lo, hi, 0) }

// Holes yields the bounds of each run of clean bytes between lo and hi.
func (b *Buffer) Holes(lo, hi int) iter.Seq2[int, int] { return b.stretches(lo, hi, ^uint64(0)) }

// Covers reports whether every byte between lo and hi is dirty.
func (b *Buffer) Covers(lo, hi int) bool { return b.next(lo, hi, ^uint64(0)) == hi }

func (b *Buffer) stretches(lo, hi int, flip uint64) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for start := b.next(lo, hi, flip); start < hi; {
			end := b.next(start, hi, ^flip)
			if !yield(start, end) {
				return
			}
			start = b.next(end, hi, flip)
		}
	}
}

// next returns the first byte from at whose mark, after flip, is set; or else hi.
func (b *Buffer) next(at, hi int, flip uint64) int {
	for at < hi {
		if w := (b.words[at/wordBits] ^ flip) >> (at % wordBits); w != 0 {
			return min(at+bits.TrailingZeros64(w), hi)
		}
		at += wordBits - at%wordBits
	}
	return hi
}
