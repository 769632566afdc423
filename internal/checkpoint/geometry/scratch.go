package geometry

import (
	"encoding/binary"
	"math/bits"
	"sync"
)

// cacheSize is the most that is gathered, swapped and summed at a time, so that all but the first of those
// find the bytes in the processor's cache.
const cacheSize = 64 << 10

// swap reverses each word of from into to, which may be the same.
func swap(to, from []byte, word int64) {
	order := binary.LittleEndian
	switch word {
	case 2:
		for ; len(from) >= 2 && len(to) >= 2; from, to = from[2:], to[2:] {
			to[0], to[1] = from[1], from[0]
		}
	case 4:
		for ; len(from) >= 4 && len(to) >= 4; from, to = from[4:], to[4:] {
			order.PutUint32(to, bits.ReverseBytes32(order.Uint32(from)))
		}
	case 8:
		for ; len(from) >= 8 && len(to) >= 8; from, to = from[8:], to[8:] {
			order.PutUint64(to, bits.ReverseBytes64(order.Uint64(from)))
		}
	}
}

// move copies from into to, and reverses each word on the way unless word is 0.
func move(to, from []byte, word int64) {
	if word == 0 {
		copy(to, from)
	} else {
		swap(to, from, word)
	}
}

var scratchPool = sync.Pool{New: func() any { return new([]byte) }}

// scratch is a pooled buffer that is taken only if it is needed.
type scratch struct{ buf *[]byte }

// take returns the buffer's first n bytes. Its size doubles, so that writes of varying sizes soon all fit.
func (s *scratch) take(n int64) []byte {
	if s.buf == nil {
		s.buf = scratchPool.Get().(*[]byte)
	}
	if int64(len(*s.buf)) < n {
		*s.buf = make([]byte, 1<<bits.Len64(uint64(n-1)))
	}
	return (*s.buf)[:n]
}

func (s *scratch) release() {
	if s.buf != nil {
		scratchPool.Put(s.buf)
	}
}
