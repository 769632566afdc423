// Package frame encodes the headers on a bulk connection.
package frame

import (
	"encoding/binary"
	"errors"

	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

const (
	// Size is the length of a header.
	Size = 24
	// MaxPayload and MaxHead limit what follows one.
	MaxPayload = 2 << 20
	MaxHead    = 1 << 20
)

// ErrMalformed is for bytes that no daemon would send.
var ErrMalformed = errors.New("malformed message")

// Kind says what a header begins. A bulk connection carries one transfer at a time:
//
//	caller: Send, head, payload    callee: Reply, failure
//	caller: Fetch, head            callee: Payload and the payload, if any; Reply, failure
type Kind uint32

// The kinds.
const (
	Send Kind = iota + 1
	Fetch
	Payload
	Reply
	Goodbye
)

// A Header comes before each request, payload and reply.
type Header struct {
	Kind    Kind
	Head    int      // the length of what follows: a request's head, or a reply's failure
	Numbers [2]int64 // in a request, the first is the length of the payload
}

// Encode fills Size bytes.
func (h Header) Encode(b []byte) {
	binary.LittleEndian.PutUint32(b, uint32(h.Kind))
	binary.LittleEndian.PutUint32(b[4:], uint32(h.Head))
	binary.LittleEndian.PutUint64(b[8:], uint64(h.Numbers[0]))
	binary.LittleEndian.PutUint64(b[16:], uint64(h.Numbers[1]))
}

// Parse refuses a header that passes a limit.
func Parse(b *[Size]byte) (Header, error) {
	le := binary.LittleEndian
	h := Header{Kind(le.Uint32(b[:])), int(le.Uint32(b[4:])), [2]int64{int64(le.Uint64(b[8:])), int64(le.Uint64(b[16:]))}}
	if h.Kind < Send || h.Kind > Goodbye || h.Head < 0 || h.Head > MaxHead ||
		h.Kind <= Fetch && uint64(h.Numbers[0]) > MaxPayload {
		return Header{}, ErrMalformed
	}
	return h, nil
}

// Read puts the head that follows the header into *head, whose memory it reuses.
func Read(s *stream.Stream, head *[]byte) (h Header, err error) {
	var b [Size]byte
	if err = s.Get(b[:]); err == nil {
		h, err = Parse(&b)
	}
	if err != nil {
		return h, err
	}
	if cap(*head) < h.Head {
		*head = make([]byte, h.Head, h.Head+h.Head/4+64)
	}
	*head = (*head)[:h.Head]
	return h, s.Get(*head)
}

// Write leaves a failure to the next write or flush.
func Write(s *stream.Stream, h Header, head []byte) {
	var b [Size]byte
	h.Head = len(head)
	h.Encode(b[:])
	s.Put(b[:])
	s.Put(head)
}
