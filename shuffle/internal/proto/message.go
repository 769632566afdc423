package proto

import (
	"encoding/binary"
	"math"

	"github.com/lexfs/lexfs/layout"
)

const (
	// MaxPayload is the most bytes that one message moves.
	MaxPayload = 1 << 20
	// MaxClaim is the most bytes in one claim. Each costs two calls to each of its owners.
	MaxClaim = 8 << 20
	// MaxStrides keeps the head of a message well within the wire's limit.
	MaxStrides = 16 << 10
)

// Flags say how a message is to be applied.
type Flags byte

// The flags.
const (
	AtEnd   Flags = 1 << iota // an append: apply it only if the owner has nothing past its start
	MayWait                   // it may wait for memory for any time
	OfBlock                   // a read through a view, whose neighbours will want the rest of each extent
	Batched                   // nobody else can have claimed its bytes
)

// Message is the head of a write, a read or a claim: fragments of one file, all for one owner. The
// packed bytes travel after it. The owner replies with how many of them it has applied, and with the end
// of the furthest write that it has had.
type Message struct {
	ID        ID
	Flags     Flags
	Handle    uint32 // tells a writer's own claims from those of other handles on its node
	Fragments []layout.Fragment
	runs      []layout.Stride // holds the fragments' runs after Decode
}

const (
	messageHead  = 8 + 1 + 4
	fragmentHead = 8 + 4
	strideBytes  = 4 * 4
)

// Encode appends the message to b.
func (m *Message) Encode(b []byte) []byte {
	le := binary.LittleEndian
	b = le.AppendUint32(append(le.AppendUint64(b, uint64(m.ID)), byte(m.Flags)), m.Handle)
	for i := range m.Fragments {
		f := &m.Fragments[i]
		b = le.AppendUint32(le.AppendUint64(b, uint64(f.Extent)), uint32(len(f.Runs)))
		for _, s := range f.Runs {
			b = le.AppendUint32(le.AppendUint32(b, uint32(s.Off)), uint32(s.Len))
			b = le.AppendUint32(le.AppendUint32(b, uint32(s.Step)), uint32(s.Count))
		}
	}
	return b
}

// IDOf returns the record that an encoded message concerns.
func IDOf(b []byte) (ID, error) {
	if len(b) < messageHead {
		return 0, ErrMalformed
	}
	return ID(binary.LittleEndian.Uint64(b)), nil
}

// Decode fills m from b, for a file with extents of that size, and returns the number of packed bytes.
// It refuses runs that are empty, out of order or outside their extent.
func (m *Message) Decode(b []byte, extent int64) (packed int, err error) {
	le := binary.LittleEndian
	if m.ID, err = IDOf(b); err != nil {
		return 0, err
	}
	m.Flags, m.Handle, m.Fragments, m.runs = Flags(b[8]), le.Uint32(b[9:]), m.Fragments[:0], m.runs[:0]
	for b = b[messageHead:]; len(b) > 0; {
		if len(b) < fragmentHead {
			return 0, ErrMalformed
		}
		f := layout.Fragment{Extent: int64(le.Uint64(b)), At: packed}
		count, first, end := int64(le.Uint32(b[8:])), len(m.runs), int64(0)
		if b = b[fragmentHead:]; count == 0 || count*strideBytes > int64(len(b)) {
			return 0, ErrMalformed
		}
		for ; count > 0; count, b = count-1, b[strideBytes:] {
			s := layout.Stride{Off: int64(le.Uint32(b)), Len: int64(le.Uint32(b[4:])), Step: int64(le.Uint32(b[8:])), Count: int64(le.Uint32(b[12:]))}
			if s.Off < end || s.Len == 0 || s.Step < s.Len || s.Step > extent || s.Count == 0 || s.End() > extent {
				return 0, ErrMalformed
			}
			m.runs, end, packed = append(m.runs, s), s.End(), packed+int(s.Bytes())
		}
		if f.Extent < 0 || f.Extent > (math.MaxInt64-end)/extent || packed > MaxClaim {
			return 0, ErrMalformed
		}
		f.Runs, f.Len = m.runs[first:], packed-f.At
		m.Fragments = append(m.Fragments, f)
	}
	return packed, nil
}

// After returns what is left of a fragment without its first n bytes. Some must be left.
func After(f layout.Fragment, n int) layout.Fragment {
	f.At, f.Len = f.At+n, f.Len-n
	skip := int64(n)
	for skip >= f.Runs[0].Bytes() {
		skip, f.Runs = skip-f.Runs[0].Bytes(), f.Runs[1:]
	}
	s := f.Runs[0]
	run, within := skip/s.Len, skip%s.Len
	rest := []layout.Stride{{Off: s.Off + run*s.Step + within, Len: s.Len - within, Step: s.Len - within, Count: 1}}
	if s.Off, s.Count = s.Off+(run+1)*s.Step, s.Count-run-1; s.Count > 0 {
		rest = append(rest, s)
	}
	f.Runs = append(rest, f.Runs[1:]...)
	return f
}
