package wire

import (
	"cmp"
	"fmt"
	"sync"
	"syscall"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

// ErrNotSent is returned only by SendPipe. The connection was lost, the handler never ran, and the bytes
// are gone from the pipe.
var ErrNotSent = fmt.Errorf("the connection was lost before the transfer began: %w", syscall.EIO)

// A Reply is two numbers whose meaning is the method's.
type Reply [2]int64

// A Bulk is a named method that moves a payload between two nodes' memory, or a pipe, without parsing it.
// Each has its own connections, so one never queues behind another.
//
// A transfer's head is at most MaxHead bytes and its payload at most MaxPayload. Neither is changed, or
// used after the transfer has returned. The other node may be this one.
type Bulk struct{ name string }

// NewBulk names a bulk method. Keep the result in a package-level variable.
func NewBulk(name string) *Bulk {
	return &Bulk{register(name)}
}

// Serve makes handle this node's handler. Handlers run concurrently and may block for any time.
//
// The handler of a send need not read the whole payload. If its connection is lost its reads fail, and
// what it then returns still reaches the caller, so its Reply should say how far it got.
//
// The handler of a fetch writes the whole payload, or none of it, or fails. It runs again after a lost
// connection, so it must only read.
func (b *Bulk) Serve(e *Endpoint, handle func(*Transfer) (Reply, error)) {
	e.handlers.Store(b.name, handle)
}

// Send gives parts to the handler, which runs once. It returns when that has ended or its node is dead.
func (b *Bulk) Send(e *Endpoint, to int, head []byte, parts [][]byte) (Reply, error) {
	return b.run(e, to, &request{kind: frame.Send, head: head, size: stream.Length(parts), parts: parts})
}

// SendPipe is Send for n bytes that are already in a pipe. It takes them out whatever happens.
func (b *Bulk) SendPipe(e *Endpoint, to int, head []byte, fd int, n int) (Reply, error) {
	p, err := stream.Source(fd, n, e.scratch)
	if err != nil {
		return Reply{}, err
	}
	defer p.Release()
	defer p.DiscardTo(n)
	return b.run(e, to, &request{kind: frame.Send, head: head, size: n, pipe: p})
}

// Fetch fills parts with what the handler writes.
func (b *Bulk) Fetch(e *Endpoint, to int, head []byte, parts [][]byte) (Reply, error) {
	return b.run(e, to, &request{kind: frame.Fetch, head: head, size: stream.Length(parts), parts: parts})
}

// FetchPipe fetches len(overflow) bytes into a pipe, whose write end it makes non-blocking. It never waits
// for the pipe's reader: once the pipe has been full, the rest goes to overflow[piped:].
func (b *Bulk) FetchPipe(e *Endpoint, to int, head []byte, fd int, overflow []byte) (piped int, r Reply, err error) {
	p, err := stream.Sink(fd, overflow, e.scratch)
	if err != nil {
		return 0, r, err
	}
	defer p.Release()
	r, err = b.run(e, to, &request{kind: frame.Fetch, head: head, size: len(overflow), pipe: p})
	return p.Moved(), r, err
}

// A request is a transfer as its caller sees it. The payload is in parts unless there is a pipe.
type request struct {
	kind  frame.Kind
	head  []byte
	size  int
	parts [][]byte
	pipe  *stream.Pipe
}

func (b *Bulk) run(e *Endpoint, to int, r *request) (Reply, error) {
	if err := cmp.Or(e.checkNode(to), checkSize(len(r.head), MaxHead), checkSize(r.size, MaxPayload)); err != nil {
		return Reply{}, err
	}
	if to == e.cfg.Node {
		return b.runHere(e, r)
	}
	e.cfg.Trace(to, b.name)
	return e.peer(to).transfer(b, r)
}

var localTransfers = sync.Pool{New: func() any { return new(Transfer) }}

func (b *Bulk) runHere(e *Endpoint, r *request) (Reply, error) {
	t := localTransfers.Get().(*Transfer)
	*t = Transfer{From: e.cfg.Node, Head: r.head, Len: r.size, Fetch: r.kind == frame.Fetch, left: r.size, memory: stream.Start(r.parts)}
	if r.pipe != nil {
		t.stream = r.pipe.Stream()
	}
	reply, err := b.handle(e, t)
	if err == nil && t.Fetch && t.stream != nil {
		err = t.stream.Flush()
	}
	*t = Transfer{}
	localTransfers.Put(t)
	return reply, err
}

func (b *Bulk) handle(e *Endpoint, t *Transfer) (Reply, error) {
	handler, err := handlerOf[func(*Transfer) (Reply, error)](e, b.name)
	if err != nil {
		return Reply{}, err
	}
	reply, err := handler(t)
	if err == nil && t.Fetch && t.left > 0 && t.left < t.Len {
		err = fmt.Errorf("%s wrote %d of %d bytes: %w", b.name, t.Len-t.left, t.Len, syscall.EIO)
	}
	return reply, err
}

// A Transfer is a send or a fetch as its handler sees it. It and its Head are valid until the handler returns.
type Transfer struct {
	From  int
	Head  []byte
	Len   int
	Fetch bool // the handler writes Len bytes; otherwise it reads them

	left   int            // bytes of the payload that have not been read or written
	stream *stream.Stream // nil if the caller is this node and the payload is in its memory
	memory stream.Cursor
	remote bool
}

// Read fills parts with the next bytes of the payload. After an error exactly the first n are filled.
func (t *Transfer) Read(parts [][]byte) (n int, err error) {
	size := stream.Length(parts)
	if err := t.check(false, size); err != nil {
		return 0, err
	}
	if t.stream != nil {
		n, err = t.stream.Read(stream.Start(parts), size, t.left)
	} else {
		for _, p := range parts {
			n += t.memory.CopyTo(p)
		}
	}
	t.left -= n
	return n, err
}

// Next returns the next 1 to n bytes of the payload, which are valid until the next call and must not be
// changed. It is cheaper than Read for runs of less than a few hundred bytes.
func (t *Transfer) Next(n int) (b []byte, err error) {
	n = max(min(n, t.left), 1)
	if err := t.check(false, n); err != nil {
		return nil, err
	}
	if t.stream != nil {
		b, err = t.stream.Next(n, t.left)
	} else {
		b = t.memory.Next(n)
	}
	t.left -= len(b)
	return b, err
}

// Write appends a copy of parts to the payload.
func (t *Transfer) Write(parts [][]byte) (err error) {
	size := stream.Length(parts)
	if err := t.check(true, size); err != nil || size == 0 {
		return err
	}
	if t.stream != nil {
		t.announce()
		err = t.stream.Write(stream.Start(parts), size, t.left)
	} else {
		for _, p := range parts {
			t.memory.CopyFrom(p)
		}
	}
	t.left -= size
	return err
}

// Room returns space for the next 1 to n bytes of the payload, which the handler must fill before its next
// call or its return. It is cheaper than Write for runs of less than a few hundred bytes.
func (t *Transfer) Room(n int) (b []byte, err error) {
	n = max(min(n, t.left), 1)
	if err := t.check(true, n); err != nil {
		return nil, err
	}
	if t.stream != nil {
		t.announce()
		b, err = t.stream.Room(n, t.left)
	} else {
		b = t.memory.Next(n)
	}
	t.left -= len(b)
	return b, err
}

// announce tells the caller, before the first byte, that a payload follows.
func (t *Transfer) announce() {
	if t.remote && t.left == t.Len {
		frame.Write(t.stream, frame.Header{Kind: frame.Payload}, nil)
	}
}

func (t *Transfer) check(fetch bool, n int) error {
	if fetch != t.Fetch || n > t.left {
		return errMisuse
	}
	return nil
}

var errMisuse = fmt.Errorf("a handler went past the end of its payload, or in the wrong direction: %w", syscall.EINVAL)
