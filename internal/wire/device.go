package wire

import (
	"fmt"
	"io"
	"math"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxVectors = 1024 // IOV_MAX

// vectors is the argument of readv and writev. Those of x/sys/unix would allocate it each time.
type vectors []unix.Iovec

func (v *vectors) add(b []byte) {
	if len(b) > 0 && len(*v) < maxVectors {
		*v = append(*v, unix.Iovec{Base: &b[0]})
		(*v)[len(*v)-1].SetLen(len(b))
	}
}

func (v *vectors) set(before []byte, c cursor, after []byte) {
	v.add(before)
	for len(c.parts) > 0 && len(*v) < maxVectors {
		v.add(c.next(math.MaxInt))
	}
	v.add(after)
}

func (v *vectors) reset() {
	clear(*v)
	*v = (*v)[:0]
}

// ioOrder shows the race detector that a write comes before the read of its bytes, as package syscall does.
var ioOrder atomic.Uint32

func (v vectors) call(trap uintptr, fd int) (int, error) {
	ioOrder.Add(1)
	defer ioOrder.Load()
	for {
		n, _, errno := unix.Syscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&v[0])), uintptr(len(v)))
		if errno == 0 {
			return int(n), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// progress is the result of one read or write of a connection.
func progress(n int) (int, error) {
	if n <= 0 {
		return 0, errLost
	}
	return n, nil
}

// A plain device has no descriptor that can be used: it is TLS, or a test's connection.
type plain struct{ conn io.ReadWriter }

func (p plain) readv(_ cursor, buffer []byte) (int, error) {
	n, _ := io.ReadAtLeast(p.conn, buffer, 1)
	return progress(n)
}

func (p plain) writev(buffer []byte, _ cursor) (int, error) {
	n, err := p.conn.Write(buffer)
	if err != nil {
		return 0, errLost
	}
	return n, nil
}

type operation int

const (
	opReadv operation = iota
	opWritev
	opSendMore
	opSpliceOut
	opSpliceIn
)

// A socket makes its own system calls, and waits in the runtime's poller. The arguments of a call are fields,
// because a closure over them would be allocated each time.
type socket struct {
	raw     syscall.RawConn
	attempt func(fd uintptr) (done bool)

	op      operation
	vectors vectors
	bytes   []byte
	pipe    int
	size    int
	result  int
}

func newSocket(raw syscall.RawConn) *socket {
	s := &socket{raw: raw}
	s.attempt = s.try
	return s
}

func (s *socket) try(socket uintptr) (done bool) {
	for fd := int(socket); ; {
		var n int
		var err error
		switch s.op {
		case opReadv:
			n, err = s.vectors.call(unix.SYS_READV, fd)
		case opWritev:
			n, err = s.vectors.call(unix.SYS_WRITEV, fd)
		case opSendMore:
			ioOrder.Add(1)
			n, err = unix.SendmsgN(fd, s.bytes, nil, nil, unix.MSG_MORE|unix.MSG_NOSIGNAL)
		case opSpliceOut:
			n, err = splice(s.pipe, fd, s.size)
		case opSpliceIn:
			if n, err = splice(fd, s.pipe, s.size); err == unix.EAGAIN { //nolint:errorlint // a bare errno
				err = whyBlocked(fd, s.pipe)
			}
		}
		if s.result = max(n, 0); err != unix.EINTR { //nolint:errorlint // a bare errno
			return err != unix.EAGAIN //nolint:errorlint // a bare errno
		}
	}
}

func splice(from, to, size int) (int, error) {
	n, err := unix.Splice(from, nil, to, nil, size, unix.SPLICE_F_NONBLOCK)
	return int(n), err
}

// whyBlocked tells a full pipe (ENOSPC) from an empty socket (EAGAIN). EINTR means that it is neither by now.
func whyBlocked(socket, pipe int) error {
	ends := [...]unix.PollFd{{Fd: int32(socket), Events: unix.POLLIN}, {Fd: int32(pipe), Events: unix.POLLOUT}}
	switch _, err := unix.Poll(ends[:], 0); {
	case err != nil:
		return err
	case ends[1].Revents != unix.POLLOUT:
		return unix.ENOSPC
	case ends[0].Revents == 0:
		return unix.EAGAIN
	}
	return unix.EINTR
}

// do returns how many bytes the operation moved, which is 0 if it failed.
func (s *socket) do(op operation) int {
	s.op, s.result = op, 0
	if op == opReadv || op == opSpliceIn {
		_ = s.raw.Read(s.attempt)
	} else {
		_ = s.raw.Write(s.attempt)
	}
	s.vectors.reset()
	return s.result
}

func (s *socket) readv(c cursor, buffer []byte) (int, error) {
	s.vectors.set(nil, c, buffer)
	return progress(s.do(opReadv))
}

func (s *socket) writev(buffer []byte, c cursor) (int, error) {
	s.vectors.set(buffer, c, nil)
	return progress(s.do(opWritev))
}

// sendMore writes bytes that should share a packet with what comes next.
func (s *socket) sendMore(b []byte) (err error) {
	var n int
	for s.bytes = b; len(s.bytes) > 0 && err == nil; s.bytes = s.bytes[n:] {
		n, err = progress(s.do(opSendMore))
	}
	s.bytes = nil
	return err
}

// splice moves bytes until the pipe has moved total, or until it cannot. The caller copies whatever is left, and
// so learns whether the connection has failed.
func (s *socket) splice(op operation, p *pipe, total int) {
	for n := 1; n > 0 && p.moved < total; p.moved += n {
		s.pipe, s.size = p.fd, total-p.moved
		n = s.do(op)
	}
}

// A pipe is the caller's end of SendPipe or FetchPipe.
type pipe struct {
	fd       int
	moved    int    // bytes taken from it, or put into it
	overflow []byte // of the whole payload's length
	spilled  int    // bytes put into overflow, which follow those in the pipe
	vectors  vectors
	stream   stream // through which a handler on this node uses it
}

var sparePipes = make(chan *pipe, 128)

func openPipe(fd int, overflow []byte) (p *pipe) {
	select {
	case p = <-sparePipes:
	default:
		p = new(pipe)
		p.stream = newStream(p, true, new(stock))
	}
	p.fd, p.overflow, p.moved, p.spilled, p.stream.err = fd, overflow, 0, 0, nil
	return p
}

func (p *pipe) release() {
	p.stream.reset()
	p.overflow = nil
	select {
	case sparePipes <- p:
	default:
	}
}

// discard reads until total bytes have been taken.
func (p *pipe) discard(total int) {
	p.stream.reset()
	_ = p.stream.discard(total - p.moved) // a pipe that cannot be read holds nothing to take
}

func (p *pipe) readv(c cursor, buffer []byte) (int, error) {
	p.vectors.set(nil, c, buffer)
	n, err := p.vectors.call(unix.SYS_READV, p.fd)
	p.vectors.reset()
	if p.moved += n; n == 0 {
		return 0, fmt.Errorf("cannot read the pipe (%v): %w", err, syscall.EIO) //nolint:errorlint // its errno must not reach an application
	}
	return n, nil
}

func (p *pipe) writev(buffer []byte, c cursor) (n int, _ error) {
	if p.spilled == 0 {
		p.vectors.set(buffer, c, nil)
		n, _ = p.vectors.call(unix.SYS_WRITEV, p.fd) // the overflow takes what the pipe will not
		p.vectors.reset()
		p.moved += n
	}
	if n == 0 {
		rest := p.overflow[p.moved+p.spilled:]
		n = copy(rest, buffer)
		n += c.copyTo(rest[n:])
		p.spilled += n
	}
	return n, nil
}
