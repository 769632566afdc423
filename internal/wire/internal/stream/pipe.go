package stream

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Pipe is one end of a pipe, for the length of one payload.
type Pipe struct {
	fd       int
	moved    int    // bytes taken from it, or put into it
	overflow []byte // of the whole payload's length
	spilled  int    // bytes put into overflow, which follow those in the pipe
	vectors  vectors
	parts    [1][]byte
	stream   *Stream
}

var sparePipes = make(chan *Pipe, 128)

// Source returns the read end of a pipe that must already hold n bytes, since nothing here waits for a pipe.
func Source(fd, n int, scratch *Stock) (*Pipe, error) {
	if held, err := unix.IoctlGetUint32(fd, unix.TIOCINQ); err != nil || n < 0 || int(held) < n {
		return nil, fmt.Errorf("the pipe holds %d bytes and not %d: %w", held, n, syscall.EINVAL)
	}
	return openPipe(fd, nil, scratch), nil
}

// Sink returns the write end of a pipe, which it makes non-blocking. Once the pipe has been full, the rest of the
// payload goes to its own place in overflow.
func Sink(fd int, overflow []byte, scratch *Stock) (*Pipe, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("cannot write to the pipe: %w", err)
	}
	return openPipe(fd, overflow, scratch), nil
}

func openPipe(fd int, overflow []byte, scratch *Stock) (p *Pipe) {
	select {
	case p = <-sparePipes:
	default:
		p = new(Pipe)
		p.stream = over(p, true, nil)
	}
	p.fd, p.overflow, p.moved, p.spilled, p.stream.stock = fd, overflow, 0, 0, scratch
	return p
}

// Release ends the use of p. It leaves the descriptor open.
func (p *Pipe) Release() {
	p.stream.Reset()
	p.overflow, p.stream.stock = nil, nil
	select {
	case sparePipes <- p:
	default:
	}
}

// Stream reads or writes the pipe itself.
func (p *Pipe) Stream() *Stream { return p.stream }

// Moved returns how many bytes have been taken from the pipe or put into it.
func (p *Pipe) Moved() int { return p.moved }

// DiscardTo reads until total bytes have been taken.
func (p *Pipe) DiscardTo(total int) {
	p.stream.Reset()
	_ = p.stream.Discard(total - p.moved) // a pipe that cannot be read holds nothing to take
}

func (p *Pipe) readv(c Cursor, buffer []byte) (int, error) {
	p.vectors.set(nil, c, buffer)
	n, err := p.vectors.call(unix.SYS_READV, p.fd)
	p.vectors.reset()
	if p.moved += n; n == 0 {
		return 0, fmt.Errorf("cannot read the pipe (%v): %w", err, syscall.EIO) //nolint:errorlint // its errno must not reach an application
	}
	return n, nil
}

func (p *Pipe) writev(buffer []byte, c Cursor) (n int, _ error) {
	if p.spilled == 0 {
		p.vectors.set(buffer, c, nil)
		n, _ = p.vectors.call(unix.SYS_WRITEV, p.fd) // the overflow takes what the pipe will not
		p.vectors.reset()
		p.moved += n
	}
	if n == 0 {
		rest := p.overflow[p.moved+p.spilled:]
		n = copy(rest, buffer)
		n += c.CopyTo(rest[n:])
		p.spilled += n
	}
	return n, nil
}

// WritePipe sends size bytes from a source. A socket is lent the pipe's pages, unless they are few.
func (s *Stream) WritePipe(p *Pipe, size int) error {
	if to, ok := s.device.(*socket); ok && s.err == nil && s.w+size > smallBuffer {
		if s.err = to.sendMore(s.buffer[:s.w]); s.err != nil {
			return s.err
		}
		s.w = 0
		to.splice(opSpliceOut, p, size)
	}
	for p.moved < size {
		room, err := s.Room(size-p.moved, size-p.moved)
		if err != nil {
			return err
		}
		n, err := p.readv(Cursor{}, room)
		if s.w -= len(room) - n; err != nil {
			return err
		}
	}
	return nil
}

// ReadPipe passes a payload to a sink, less the bytes that the sink already has from an earlier attempt.
func (s *Stream) ReadPipe(p *Pipe, left int) error {
	size := len(p.overflow)
	if err := s.Discard(p.moved + p.spilled); err != nil {
		return err
	}
	from, _ := s.device.(*socket)
	for done := p.moved + p.spilled; done < size; done = p.moved + p.spilled {
		switch {
		case p.spilled > 0:
			p.parts[0] = p.overflow[done:]
			n, err := s.Read(Start(p.parts[:]), size-done, left-done)
			p.parts[0], p.spilled = nil, p.spilled+n
			return err
		case from != nil && s.Buffered() == 0:
			from.splice(opSpliceIn, p, size)
			from = nil
		default:
			b, err := s.Next(size-done, left-done)
			if err != nil {
				return err
			}
			for len(b) > 0 {
				n, _ := p.writev(b, Cursor{})
				b = b[n:]
			}
		}
	}
	return nil
}
