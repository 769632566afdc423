package stream

import (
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

func (v *vectors) set(before []byte, c Cursor, after []byte) {
	v.add(before)
	for len(c.parts) > 0 && len(*v) < maxVectors {
		v.add(c.Next(math.MaxInt))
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
		return 0, ErrLost
	}
	return n, nil
}

// A plain device has no descriptor that can be used: it is TLS, or a test's connection.
type plain struct{ conn io.ReadWriter }

func (p plain) readv(_ Cursor, buffer []byte) (int, error) {
	n, _ := io.ReadAtLeast(p.conn, buffer, 1)
	return progress(n)
}

func (p plain) writev(buffer []byte, _ Cursor) (int, error) {
	n, err := p.conn.Write(buffer)
	if err != nil {
		return 0, ErrLost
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

func (s *socket) readv(c Cursor, buffer []byte) (int, error) {
	s.vectors.set(nil, c, buffer)
	return progress(s.do(opReadv))
}

func (s *socket) writev(buffer []byte, c Cursor) (int, error) {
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
func (s *socket) splice(op operation, p *Pipe, total int) {
	for n := 1; n > 0 && p.moved < total; p.moved += n {
		s.pipe, s.size = p.fd, total-p.moved
		n = s.do(op)
	}
}
