// Package stream moves bytes between memory, sockets and pipes with few system calls and few copies.
// Nothing here allocates once it is in use, and nothing is safe for concurrent use but a Stock and Stream.Waiting.
package stream

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
)

const (
	// smallBuffer belongs to a connection. A transfer that fits in it takes one write and one read.
	smallBuffer = 8 << 10
	// scratchSize fits in a core's cache beside the memory that it is copied to.
	scratchSize = 128 << 10
	// trailer is the room that a small write leaves for what may follow it.
	trailer = 64
)

// ErrLost stands for every failure of a connection, whose errno must not reach an application.
var ErrLost = fmt.Errorf("the connection was lost: %w", syscall.EIO)

// A Stock lends scratch buffers up to a budget. It never makes anyone wait, since a borrower may itself be
// waiting for the next transfer: a stream that gets nothing makes do with its small buffer.
type Stock struct {
	mu     sync.Mutex
	free   [][]byte
	unmade int64
}

// NewStock returns a stock that grows to at most budget bytes.
func NewStock(budget int64) *Stock { return &Stock{unmade: budget / scratchSize} }

func (s *Stock) take() (b []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.free); n > 0 {
		b, s.free = s.free[n-1], s.free[:n-1]
	} else if s.unmade > 0 {
		b, s.unmade = make([]byte, scratchSize), s.unmade-1
	}
	return b
}

func (s *Stock) give(b []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, b)
}

// A device moves at least one byte of a cursor and a buffer, in the order of its arguments, or fails.
type device interface {
	readv(c Cursor, buffer []byte) (int, error)
	writev(buffer []byte, c Cursor) (int, error)
}

// A Stream buffers a device that is read and written by turns. Small amounts go through the buffer, and large
// ones go around it. Its methods take left, the bytes that are still to move in this direction, their own included.
type Stream struct {
	device  device
	direct  bool // the device takes cursors; otherwise it takes only buffers
	stock   *Stock
	small   []byte
	buffer  []byte // small, or one from the stock
	r, w    int    // buffer[r:w] is unread or unwritten
	err     error  // the first failure, after which nothing moves
	waiting atomic.Bool
}

// New returns a stream over a connection. It makes its own system calls if the connection has a descriptor.
func New(conn io.ReadWriter, scratch *Stock) *Stream {
	if c, ok := conn.(syscall.Conn); ok {
		if raw, err := c.SyscallConn(); err == nil {
			return over(newSocket(raw), true, scratch)
		}
	}
	return over(plain{conn}, false, scratch)
}

func over(d device, direct bool, scratch *Stock) *Stream {
	small := make([]byte, smallBuffer)
	return &Stream{device: d, direct: direct, stock: scratch, small: small, buffer: small}
}

// Err returns the stream's first failure.
func (s *Stream) Err() error { return s.err }

// Waiting reports whether the stream is in a read or a write of its connection.
func (s *Stream) Waiting() bool { return s.waiting.Load() }

// Buffered returns how many bytes have arrived and not been read.
func (s *Stream) Buffered() int { return s.w - s.r }

// grow borrows a scratch buffer if that would save system calls.
func (s *Stream) grow(left int) {
	if len(s.buffer) == smallBuffer && left > smallBuffer {
		if b := s.stock.take(); b != nil {
			s.r, s.w, s.buffer = 0, copy(b, s.buffer[s.r:s.w]), b
		}
	}
}

// Reset empties the buffer, returns it if it was borrowed, and forgets a failure.
func (s *Stream) Reset() {
	if len(s.buffer) != smallBuffer {
		s.stock.give(s.buffer)
	}
	s.r, s.w, s.buffer, s.err = 0, 0, s.small, nil
}

// readv is for when the buffer is empty. It reads up to size bytes into c, and then up to extra into the buffer.
func (s *Stream) readv(c Cursor, size, extra int) (n int) {
	if s.err == nil {
		s.waiting.Store(true)
		n, s.err = s.device.readv(c, s.buffer[:min(extra, len(s.buffer))])
		s.waiting.Store(false)
	}
	s.r, s.w = 0, max(n-size, 0)
	return min(n, size)
}

// Next returns the next 1 to n bytes, which are valid until the next call.
func (s *Stream) Next(n, left int) ([]byte, error) {
	if s.Buffered() == 0 {
		s.grow(left)
		if s.readv(Cursor{}, 0, left); s.err != nil {
			return nil, s.err
		}
	}
	n = min(n, s.Buffered())
	s.r += n
	return s.buffer[s.r-n : s.r : s.r], nil
}

// Read fills c, which has size bytes. After an error exactly the first n are filled.
func (s *Stream) Read(c Cursor, size, left int) (n int, err error) {
	extra := left - size
	if extra > smallBuffer {
		extra = 0 // the rest is large too, and should not be copied
	}
	for n < size && err == nil {
		if s.direct && s.Buffered() == 0 {
			got := s.readv(c, size-n, extra)
			c.skip(got)
			n, err = n+got, s.err
		} else {
			var b []byte
			b, err = s.Next(size-n, left-n)
			n += c.CopyFrom(b)
		}
	}
	return n, err
}

// Get reads something short through the buffer, and with it a little of what follows.
func (s *Stream) Get(p []byte) error {
	for n := 0; n < len(p); {
		b, err := s.Next(len(p)-n, max(len(p)-n, smallBuffer))
		if err != nil {
			return err
		}
		n += copy(p[n:], b)
	}
	return nil
}

// Discard reads n bytes and drops them.
func (s *Stream) Discard(n int) (err error) {
	for b := []byte(nil); n > 0 && err == nil; n -= len(b) {
		b, err = s.Next(n, n)
	}
	return err
}

// writev writes the buffer and then size bytes of c.
func (s *Stream) writev(c Cursor, size int) error {
	for s.err == nil && s.Buffered()+size > 0 {
		var n int
		s.waiting.Store(true)
		n, s.err = s.device.writev(s.buffer[s.r:s.w], c)
		s.waiting.Store(false)
		past := max(n-s.Buffered(), 0)
		c.skip(past)
		s.r, size = s.r+n-past, size-past
	}
	s.r, s.w = 0, 0
	return s.err
}

// Flush writes what is in the buffer.
func (s *Stream) Flush() error { return s.writev(Cursor{}, 0) }

// Room returns space for the next 1 to n bytes, which must be filled before the next call.
func (s *Stream) Room(n, left int) ([]byte, error) {
	if s.grow(s.w + left); s.w == len(s.buffer) {
		_ = s.Flush() // s.err keeps a failure
	}
	if s.err != nil {
		return nil, s.err
	}
	n = min(n, len(s.buffer)-s.w)
	s.w += n
	return s.buffer[s.w-n : s.w : s.w], nil
}

// Write sends c, which has size bytes, or buffers a copy of it.
func (s *Stream) Write(c Cursor, size, left int) error {
	if s.direct && size > smallBuffer-trailer-min(s.w, smallBuffer/2) {
		return s.writev(c, size)
	}
	for n := 0; n < size && s.err == nil; {
		b, _ := s.Room(size-n, left-n)
		n += c.CopyTo(b)
	}
	return s.err
}

// Put writes something short through the buffer. It leaves a failure to the next write or flush.
func (s *Stream) Put(p []byte) {
	for len(p) > 0 && s.err == nil {
		room, _ := s.Room(len(p), len(p))
		p = p[copy(room, p):]
	}
}
