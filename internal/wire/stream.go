package wire

import (
	"encoding/binary"
	"fmt"
	"sync"
	"syscall"
)

const (
	// smallBuffer belongs to a connection. A transfer that fits in it takes one write and one read.
	smallBuffer = 8 << 10
	// scratchSize fits in a core's cache beside the memory that it is copied to.
	scratchSize = 128 << 10
	headerSize  = 24
)

// errLost stands for every failure of a bulk connection, whose errno must not reach an application.
var errLost = fmt.Errorf("the connection was lost: %w", syscall.EIO)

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

// A cursor is a position in a list of slices, which it does not change.
type cursor struct {
	parts [][]byte
	off   int
}

func length(parts [][]byte) (n int) {
	for _, p := range parts {
		n += len(p)
	}
	return n
}

// next passes over up to n contiguous bytes. It returns none only at the end.
func (c *cursor) next(n int) []byte {
	for ; len(c.parts) > 0; c.parts, c.off = c.parts[1:], 0 {
		if rest := c.parts[0][c.off:]; len(rest) > 0 {
			n = min(n, len(rest))
			c.off += n
			return rest[:n:n]
		}
	}
	return nil
}

func (c *cursor) skip(n int) {
	for n > 0 {
		n -= len(c.next(n))
	}
}

func (c *cursor) copyTo(b []byte) (n int) {
	for n < len(b) && len(c.parts) > 0 {
		n += copy(b[n:], c.next(len(b)-n))
	}
	return n
}

func (c *cursor) copyFrom(b []byte) (n int) {
	for n < len(b) && len(c.parts) > 0 {
		n += copy(c.next(len(b)-n), b[n:])
	}
	return n
}

// A stock lends scratch buffers up to a budget. It never makes anyone wait, since a borrower may itself be
// waiting for the next transfer: a stream that gets nothing makes do with its small buffer.
type stock struct {
	mu     sync.Mutex
	free   [][]byte
	unmade int64
}

func (s *stock) take() (b []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.free); n > 0 {
		b, s.free = s.free[n-1], s.free[:n-1]
	} else if s.unmade > 0 {
		b, s.unmade = make([]byte, scratchSize), s.unmade-1
	}
	return b
}

func (s *stock) give(b []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, b)
}

// A device moves at least one byte of a cursor and a buffer, in the order of its arguments, or fails.
type device interface {
	readv(c cursor, buffer []byte) (int, error)
	writev(buffer []byte, c cursor) (int, error)
}

// A stream buffers a device that is read and written by turns. Small amounts go through the buffer, and large
// ones go around it. Its methods take left, the bytes that are still to move in this direction, their own included.
type stream struct {
	device device
	direct bool // the device takes cursors; otherwise it takes only buffers
	stock  *stock
	small  []byte
	buffer []byte // small, or one from the stock
	r, w   int    // buffer[r:w] is unread or unwritten
	err    error  // the first failure, which is final
}

func newStream(d device, direct bool, s *stock) stream {
	small := make([]byte, smallBuffer)
	return stream{device: d, direct: direct, stock: s, small: small, buffer: small}
}

func (s *stream) buffered() int { return s.w - s.r }

// grow borrows a scratch buffer if that would save system calls.
func (s *stream) grow(left int) {
	if len(s.buffer) == smallBuffer && left > smallBuffer {
		if b := s.stock.take(); b != nil {
			s.r, s.w, s.buffer = 0, copy(b, s.buffer[s.r:s.w]), b
		}
	}
}

// reset empties the buffer, and returns it if it was borrowed.
func (s *stream) reset() {
	if len(s.buffer) != smallBuffer {
		s.stock.give(s.buffer)
	}
	s.r, s.w, s.buffer = 0, 0, s.small
}

// readv is for when the buffer is empty. It reads up to size bytes into c, and then up to extra into the buffer.
func (s *stream) readv(c cursor, size, extra int) (n int) {
	if s.err == nil {
		n, s.err = s.device.readv(c, s.buffer[:min(extra, len(s.buffer))])
	}
	s.r, s.w = 0, max(n-size, 0)
	return min(n, size)
}

func (s *stream) next(n, left int) ([]byte, error) {
	if s.buffered() == 0 {
		s.grow(left)
		if s.readv(cursor{}, 0, left); s.err != nil {
			return nil, s.err
		}
	}
	n = min(n, s.buffered())
	s.r += n
	return s.buffer[s.r-n : s.r : s.r], nil
}

func (s *stream) read(c cursor, size, left int) (n int, err error) {
	extra := left - size
	if extra > smallBuffer {
		extra = 0 // the rest is large too, and should not be copied
	}
	for n < size && err == nil {
		if s.direct && s.buffered() == 0 {
			got := s.readv(c, size-n, extra)
			c.skip(got)
			n, err = n+got, s.err
		} else {
			var b []byte
			b, err = s.next(size-n, left-n)
			n += c.copyFrom(b)
		}
	}
	return n, err
}

// readFull reads something short through the buffer.
func (s *stream) readFull(p []byte, left int) error {
	for n := 0; n < len(p); {
		b, err := s.next(len(p)-n, left)
		if err != nil {
			return err
		}
		n += copy(p[n:], b)
	}
	return nil
}

func (s *stream) discard(n int) (err error) {
	for b := []byte(nil); n > 0 && err == nil; n -= len(b) {
		b, err = s.next(n, n)
	}
	return err
}

// readHeader puts the head that follows the header into *head, whose memory it reuses.
func (s *stream) readHeader(head *[]byte) (h header, err error) {
	var b [headerSize]byte
	if err = s.readFull(b[:], smallBuffer); err == nil {
		h, err = parseHeader(&b)
	}
	if err != nil {
		return h, err
	}
	if cap(*head) < h.head {
		*head = make([]byte, h.head, h.head+h.head/4+64)
	}
	*head = (*head)[:h.head]
	return h, s.readFull(*head, h.head)
}

// writev writes the buffer and then size bytes of c.
func (s *stream) writev(c cursor, size int) error {
	for s.err == nil && s.buffered()+size > 0 {
		var n int
		n, s.err = s.device.writev(s.buffer[s.r:s.w], c)
		past := max(n-s.buffered(), 0)
		c.skip(past)
		s.r, size = s.r+n-past, size-past
	}
	s.r, s.w = 0, 0
	return s.err
}

func (s *stream) flush() error { return s.writev(cursor{}, 0) }

func (s *stream) room(n, left int) ([]byte, error) {
	if s.grow(s.w + left); s.w == len(s.buffer) {
		_ = s.flush() // s.err keeps a failure
	}
	if s.err != nil {
		return nil, s.err
	}
	n = min(n, len(s.buffer)-s.w)
	s.w += n
	return s.buffer[s.w-n : s.w : s.w], nil
}

func (s *stream) write(c cursor, size, left int) error {
	if s.direct && size > smallBuffer-2*headerSize-min(s.w, smallBuffer/2) {
		return s.writev(c, size)
	}
	for n := 0; n < size && s.err == nil; {
		b, _ := s.room(size-n, left-n)
		n += c.copyTo(b)
	}
	return s.err
}

// writeHeader leaves a failure to the next write or flush.
func (s *stream) writeHeader(h header, head []byte) {
	var b [headerSize]byte
	h.head = len(head)
	h.encode(b[:])
	for _, p := range [...][]byte{b[:], head} {
		for len(p) > 0 && s.err == nil {
			room, _ := s.room(len(p), len(p))
			p = p[copy(room, p):]
		}
	}
}
