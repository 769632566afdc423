package wire

import (
	"encoding/binary"

	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

const headerSize = 24

// A bulk connection carries one transfer at a time:
//
//	caller: kindSend, head, payload    callee: kindReply, failure
//	caller: kindFetch, head            callee: kindPayload and the payload, if any; kindReply, failure
type kind uint32

const (
	kindSend kind = iota + 1
	kindFetch
	kindPayload
	kindReply
	kindGoodbye
)

type header struct {
	kind    kind
	head    int   // the length of what follows: a request's head, or a reply's failure
	numbers Reply // in a request, the first is the length of the payload
}

func (h header) encode(b []byte) {
	binary.LittleEndian.PutUint32(b, uint32(h.kind))
	binary.LittleEndian.PutUint32(b[4:], uint32(h.head))
	binary.LittleEndian.PutUint64(b[8:], uint64(h.numbers[0]))
	binary.LittleEndian.PutUint64(b[16:], uint64(h.numbers[1]))
}

func parseHeader(b *[headerSize]byte) (header, error) {
	le := binary.LittleEndian
	h := header{kind(le.Uint32(b[:])), int(le.Uint32(b[4:])), Reply{int64(le.Uint64(b[8:])), int64(le.Uint64(b[16:]))}}
	if h.kind < kindSend || h.kind > kindGoodbye || h.head < 0 || h.head > MaxHead ||
		h.kind <= kindFetch && uint64(h.numbers[0]) > MaxPayload {
		return header{}, errMalformed
	}
	return h, nil
}

// readHeader puts the head that follows the header into *head, whose memory it reuses.
func readHeader(s *stream.Stream, head *[]byte) (h header, err error) {
	var b [headerSize]byte
	if err = s.Get(b[:]); err == nil {
		h, err = parseHeader(&b)
	}
	if err != nil {
		return h, err
	}
	if cap(*head) < h.head {
		*head = make([]byte, h.head, h.head+h.head/4+64)
	}
	*head = (*head)[:h.head]
	return h, s.Get(*head)
}

// writeHeader leaves a failure to the next write or flush.
func writeHeader(s *stream.Stream, h header, head []byte) {
	var b [headerSize]byte
	h.head = len(head)
	h.encode(b[:])
	s.Put(b[:])
	s.Put(head)
}
