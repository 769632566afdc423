package shuffle

import (
	"encoding/binary"
	"math"

	"github.com/lexfs/lexfs/layout"
)

// maxStrides keeps the head of a message well within the wire's limit.
const maxStrides = 16 << 10

// Flags of a message.
const (
	flagAtEnd  = 1 << iota // an append: apply it only if the owner has nothing past its start
	flagInsist             // sent before, and turned away for want of memory
	flagView               // a read of a block, whose neighbours will want the rest of each extent
)

// fragment is a layout.Fragment with, under session consistency, who wrote it and when.
type fragment struct {
	layout.Fragment
	handle, session uint32
}

// message is the head of a write or a read: fragments of one file, all for one owner. The packed bytes
// travel beside it.
type message struct {
	id        uint64
	flags     byte
	fragments []fragment
	runs      []layout.Stride // holds the fragments' runs after decode
}

const (
	messageHead  = 8 + 1
	fragmentHead = 8 + 3*4
	strideBytes  = 4 * 4
)

func (m *message) encode(b []byte) []byte {
	le := binary.LittleEndian
	b = append(le.AppendUint64(b, m.id), m.flags)
	for i := range m.fragments {
		f := &m.fragments[i]
		b = le.AppendUint64(b, uint64(f.Extent))
		b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, f.handle), f.session), uint32(len(f.Runs)))
		for _, s := range f.Runs {
			b = le.AppendUint32(le.AppendUint32(b, uint32(s.Off)), uint32(s.Len))
			b = le.AppendUint32(le.AppendUint32(b, uint32(s.Step)), uint32(s.Count))
		}
	}
	return b
}

// decode fills m from b, for a file with extents of that size, and returns the number of packed bytes.
// It refuses runs that are empty, out of order or outside their extent.
func (m *message) decode(b []byte, extent int64) (packed int, err error) {
	le := binary.LittleEndian
	if len(b) < messageHead {
		return 0, errMalformed
	}
	m.id, m.flags, m.fragments, m.runs = le.Uint64(b), b[8], m.fragments[:0], m.runs[:0]
	for b = b[messageHead:]; len(b) > 0; {
		if len(b) < fragmentHead {
			return 0, errMalformed
		}
		f := fragment{layout.Fragment{Extent: int64(le.Uint64(b)), At: packed}, le.Uint32(b[8:]), le.Uint32(b[12:])}
		count, first, end := int64(le.Uint32(b[16:])), len(m.runs), int64(0)
		if b = b[fragmentHead:]; count == 0 || count*strideBytes > int64(len(b)) {
			return 0, errMalformed
		}
		for ; count > 0; count, b = count-1, b[strideBytes:] {
			s := layout.Stride{Off: int64(le.Uint32(b)), Len: int64(le.Uint32(b[4:])), Step: int64(le.Uint32(b[8:])), Count: int64(le.Uint32(b[12:]))}
			if s.Off < end || s.Len == 0 || s.Step < s.Len || s.Step > extent || s.Count == 0 || s.End() > extent {
				return 0, errMalformed
			}
			m.runs, end, packed = append(m.runs, s), s.End(), packed+int(s.Bytes())
		}
		if f.Extent < 0 || f.Extent > (math.MaxInt64-end)/extent || packed > maxChunk {
			return 0, errMalformed
		}
		f.Runs, f.Len = m.runs[first:], packed-f.At
		m.fragments = append(m.fragments, f)
	}
	return packed, nil
}

// outcome is an owner's answer to a message.
type outcome struct {
	done int   // fragments applied; the sender sends the rest again
	high int64 // the end of the furthest write that the owner has had
}

func (o outcome) encode() []byte {
	le := binary.LittleEndian
	return le.AppendUint64(le.AppendUint32(make([]byte, 0, 12), uint32(o.done)), uint64(o.high))
}

func decodeOutcome(b []byte, sent int) (outcome, error) {
	le := binary.LittleEndian
	if len(b) != 12 || int(le.Uint32(b)) > sent {
		return outcome{}, errMalformed
	}
	return outcome{int(le.Uint32(b)), int64(le.Uint64(b[4:]))}, nil
}

// payload reads packed bytes that lie in several parts.
type payload struct {
	part  []byte
	parts [][]byte
}

func (p *payload) len() int {
	n := len(p.part)
	for _, part := range p.parts {
		n += len(part)
	}
	return n
}

// read fills into. That many bytes must be left.
func (p *payload) read(into []byte) {
	for {
		n := copy(into, p.part)
		if p.part, into = p.part[n:], into[n:]; len(into) == 0 {
			return
		}
		p.part, p.parts = p.parts[0], p.parts[1:]
	}
}
