package buffer

import (
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// Source is packed bytes on their way into a buffer.
type Source interface {
	// Read fills parts, and may change the list. After an error exactly the first n bytes were filled.
	Read(parts [][]byte) (n int, err error)
	// Next returns from 1 to n bytes, which are valid until the next call.
	Next(n int) ([]byte, error)
}

// Sink takes packed bytes out of a buffer.
type Sink interface {
	// Write copies parts, and may change the list.
	Write(parts [][]byte) error
	// Room returns from 1 to n bytes, which the caller must fill.
	Room(n int) ([]byte, error)
}

// Below shortRun bytes for each run, the kernel takes longer to walk a list than to copy once more.
const shortRun = 384

var lists = sync.Pool{New: func() any { return new([][]byte) }}

func short(runs []layout.Stride, n int) bool {
	count := int64(0)
	for _, s := range runs {
		count += s.Count
	}
	return count*shortRun > int64(n)
}

// list returns the bytes of each run. The caller puts the list back in the pool.
func (b *Buffer) list(runs []layout.Stride) *[][]byte {
	list := lists.Get().(*[][]byte)
	parts := (*list)[:0]
	for _, s := range runs {
		for off, i := s.Off, int64(0); i < s.Count; off, i = off+s.Step, i+1 {
			parts = append(parts, b.Data[off:off+s.Len])
		}
	}
	*list = parts
	return list
}

// Scatter fills runs that hold n bytes, and marks dirty exactly what it has filled. That is less than n
// if the source fails. It also returns the offset just past the last byte filled.
func (b *Buffer) Scatter(runs []layout.Stride, n int, from Source) (filled, end int) {
	if short(runs, n) {
		for c := (cursor{runs: runs}); filled < n; {
			p, err := from.Next(n - filled)
			if err != nil {
				break
			}
			c.copy(b.Data, p, true)
			filled += len(p)
		}
	} else {
		list := b.list(runs)
		filled, _ = from.Read(*list) // the caller sees that some are missing
		lists.Put(list)
	}
	for left := int64(filled); left > 0; runs = runs[1:] {
		s := runs[0]
		if left < s.Bytes() {
			if s.Count = left / s.Len; left%s.Len > 0 {
				lo := int(s.Off + s.Count*s.Step)
				end = lo + int(left%s.Len)
				b.Mark(lo, end)
			}
		}
		if s.Count > 0 {
			b.markStride(int(s.Off), int(s.Len), int(s.Step), int(s.Count))
			end = max(end, int(s.End()))
		}
		left -= runs[0].Bytes()
	}
	return filled, end
}

// Gather sends runs that hold n bytes.
func (b *Buffer) Gather(runs []layout.Stride, n int, to Sink) error {
	if !short(runs, n) {
		list := b.list(runs)
		defer lists.Put(list)
		return to.Write(*list)
	}
	for c := (cursor{runs: runs}); n > 0; {
		p, err := to.Room(n)
		if err != nil {
			return err
		}
		c.copy(b.Data, p, false)
		n -= len(p)
	}
	return nil
}

// cursor is a place in some runs.
type cursor struct {
	runs        []layout.Stride
	run, within int // in the first stride
}

// copy moves all of packed into the next runs of data, or out of them.
func (c *cursor) copy(data, packed []byte, in bool) {
	for len(packed) > 0 {
		s := &c.runs[0]
		size, step := int(s.Len), int(s.Step)
		runs := data[int(s.Off)+c.run*step:]
		if whole := min(len(packed)/size, int(s.Count)-c.run); whole > 0 && c.within == 0 {
			if in {
				copyRuns(runs, step, packed, size, size, whole)
			} else {
				copyRuns(packed, size, runs, step, size, whole)
			}
			c.run, packed = c.run+whole, packed[whole*size:]
		} else {
			to, from := runs[c.within:size], packed
			if !in {
				to, from = from, to
			}
			n := copy(to, from)
			if c.within, packed = c.within+n, packed[n:]; c.within == size {
				c.run, c.within = c.run+1, 0
			}
		}
		if c.run == int(s.Count) {
			c.runs, c.run = c.runs[1:], 0
		}
	}
}

// copyRuns copies count runs of one size, each a step after the last. Single numbers are moved without a call.
func copyRuns(to []byte, toStep int, from []byte, fromStep, size, count int) {
	switch size {
	case 4:
		for i := range count {
			*(*[4]byte)(to[i*toStep:]) = [4]byte(from[i*fromStep:])
		}
	case 8:
		for i := range count {
			*(*[8]byte)(to[i*toStep:]) = [8]byte(from[i*fromStep:])
		}
	case 16:
		for i := range count {
			*(*[16]byte)(to[i*toStep:]) = [16]byte(from[i*fromStep:])
		}
	default:
		for i := range count {
			copy(to[i*toStep:][:size], from[i*fromStep:])
		}
	}
}
