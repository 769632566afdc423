package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"google.golang.org/grpc/mem"
)

// A frame is a header and a body: the head, then the payload. It is one gRPC message, except that a
// large request sends its body as a second one, which the callee reads only once it has the credit.
const (
	maxInline = 16 << 10
	maxFrame  = headerSize + MaxHead + MaxPayload
	maxSlots  = 1 << 16
	maxError  = 16 << 10
)

const (
	kindRequest uint8 = iota + 1
	frameReply
	kindError     // the head is the error's text
	kindDeadError // the same, wrapping ErrDead
	frameGoodbye
)

var errMalformed = errors.New("malformed message")

type frameHeader struct {
	kind          uint8
	method        ID
	errno         uint16
	slot          uint32
	seq           uint64
	head, payload int
}

func (h frameHeader) body() int { return h.head + h.payload }

func (h frameHeader) split() bool { return h.kind == kindRequest && h.body() > maxInline }

// encode returns the header followed by the head.
func (h frameHeader) encode(head []byte) []byte {
	b := append(make([]byte, 0, headerSize+len(head)), h.kind, byte(h.method))
	b = binary.LittleEndian.AppendUint16(b, h.errno)
	b = binary.LittleEndian.AppendUint32(b, h.slot)
	b = binary.LittleEndian.AppendUint64(b, h.seq)
	b = binary.LittleEndian.AppendUint32(b, uint32(h.head))
	b = binary.LittleEndian.AppendUint32(b, uint32(h.payload))
	return append(b, head...)
}

// A message is one gRPC message, in the pieces in which it arrived, less what has been read of it.
type message struct {
	buffers mem.BufferSlice
	pieces  [][]byte
	size    int

	// Room for a small message's lists.
	firstBuffers [2]mem.Buffer
	firstPieces  [2][]byte
}

func (m *message) hold(data mem.BufferSlice) {
	data.Ref()
	m.buffers, m.pieces, m.size = append(m.firstBuffers[:0], data...), m.firstPieces[:0], data.Len()
	if len(data) > len(m.firstPieces) {
		m.pieces = make([][]byte, 0, len(data))
	}
	for _, b := range data {
		if b.Len() > 0 {
			m.pieces = append(m.pieces, b.ReadOnlyData())
		}
	}
}

func (m *message) free() {
	m.buffers.Free()
	*m = message{}
}

// read fills as much of p as the message can.
func (m *message) read(p []byte) {
	for len(p) > 0 && len(m.pieces) > 0 {
		n := copy(p, m.pieces[0])
		p, m.pieces[0], m.size = p[n:], m.pieces[0][n:], m.size-n
		if len(m.pieces[0]) == 0 {
			m.pieces = m.pieces[1:]
		}
	}
}

func (m *message) readHead(n int) []byte {
	if n == 0 {
		return nil
	}
	head := make([]byte, n)
	m.read(head)
	return head
}

// readHeader checks that what remains is exactly the body that the header announces.
func (m *message) readHeader() (frameHeader, error) {
	if m.size < headerSize {
		return frameHeader{}, errMalformed
	}
	var b [headerSize]byte
	m.read(b[:])
	le := binary.LittleEndian
	h := frameHeader{b[0], ID(b[1]), le.Uint16(b[2:]), le.Uint32(b[4:]), le.Uint64(b[8:]),
		int(le.Uint32(b[16:])), int(le.Uint32(b[20:]))}
	rest := h.body()
	if h.split() {
		rest = 0
	}
	if h.kind < kindRequest || h.kind > frameGoodbye || h.slot >= maxSlots ||
		h.head > MaxHead || h.payload > MaxPayload || m.size != rest {
		return frameHeader{}, errMalformed
	}
	return h, nil
}

func checkSize(head, payload int) error {
	if head > MaxHead || payload > MaxPayload {
		return fmt.Errorf("a message of %d+%d bytes is over the limit of %d+%d: %w",
			head, payload, MaxHead, MaxPayload, syscall.EMSGSIZE)
	}
	return nil
}

// encodeError keeps an error's text, its errno and whether it is ErrDead.
func encodeError(h frameHeader, err error) []byte {
	text := err.Error()
	text = text[:min(len(text), maxError)]
	errno, _ := errors.AsType[syscall.Errno](err)
	h.kind, h.errno, h.head, h.payload = kindError, uint16(errno), len(text), 0
	if errors.Is(err, ErrDead) {
		h.kind = kindDeadError
	}
	return h.encode([]byte(text))
}

type remoteError struct {
	text  string
	errno syscall.Errno
	dead  bool
}

func (e *remoteError) Error() string { return e.text }

func (e *remoteError) Is(target error) bool { return e.dead && target == ErrDead }

func (e *remoteError) Unwrap() error {
	if e.errno == 0 {
		return nil
	}
	return e.errno
}
