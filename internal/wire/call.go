package wire

import (
	"fmt"
	"syscall"
	"time"

	"google.golang.org/grpc/mem"
)

// A Call is one request.
type Call struct {
	To      int
	Method  ID
	Head    []byte
	Payload [][]byte // not copied, and not used after the call returns
	Into    [][]byte // the reply's payload is scattered here
}

// Call runs the method's handler on node c.To and returns its head and the size of its payload. The
// handler's error keeps its text and errno. A peer's death ends the call with ErrDead.
func (e *Endpoint) Call(c Call) (head []byte, n int, err error) {
	r, p := e.routes[c.Method].Load(), e.peer(c.To)
	switch {
	case r == nil:
		return nil, 0, fmt.Errorf("method %d is not registered: %w", c.Method, syscall.ENOSYS)
	case p == nil:
		return nil, 0, fmt.Errorf("node %d is not one of %d nodes: %w", c.To, e.cfg.Nodes, syscall.EINVAL)
	case r.lane == Control && len(c.Payload) > 0:
		return nil, 0, fmt.Errorf("method %d takes no payload: %w", c.Method, syscall.EINVAL)
	}
	if err := checkSize(len(c.Head), length(c.Payload)); err != nil {
		return nil, 0, err
	}
	if c.To == e.cfg.Node {
		return e.callSelf(r, c)
	}
	if e.cfg.Trace != nil {
		e.cfg.Trace(c.To, methodNames[c.Method])
	}
	return p.links[r.lane].call(c)
}

func (e *Endpoint) callSelf(to *route, c Call) ([]byte, int, error) {
	r := &Request{From: c.To, Head: c.Head, Payload: c.Payload, e: e, lane: to.lane}
	head, err := r.run(to.handler)
	defer r.dropReply()
	if err != nil {
		return nil, 0, err
	}
	r.body.pieces, r.body.size = append(r.body.firstPieces[:0], r.reply), len(r.reply)
	n, err := scatter(&r.body, c.Into)
	return head, n, err
}

func scatter(m *message, into [][]byte) (int, error) {
	n := m.size
	for _, p := range into {
		m.read(p)
	}
	if m.size > 0 {
		return 0, fmt.Errorf("a reply of %d bytes does not fit in %d: %w", n, n-m.size, syscall.EMSGSIZE)
	}
	return n, nil
}

// A slot carries one call at a time, each with a higher seq than the last. That is how the callee tells
// a new call from a repeat, or from a straggler on an old connection.
type callSlot struct {
	index uint32
	done  chan callOutcome

	// Guarded by the link's mutex.
	seq    uint64
	into   [][]byte
	sentOn *outbound // nil unless a reply is awaited
}

type callOutcome struct {
	lost bool // the connection dropped first
	head []byte
	n    int
	err  error
}

func (l *link) call(c Call) ([]byte, int, error) {
	l.peer.awaited.Add(1)
	defer l.peer.awaited.Add(-1)
	s, err := l.takeSlot(c.Into)
	if err != nil {
		return nil, 0, err
	}
	defer l.freeSlot(s)
	h := frameHeader{kind: kindRequest, method: c.Method, slot: s.index, seq: s.seq, head: len(c.Head), payload: length(c.Payload)}
	for {
		o, err := l.connect(s)
		if err != nil {
			return nil, 0, err
		}
		if l.faulty(c.Method) || l.send(o, h, c) != nil {
			o.drop()
		} else if l.faulty(c.Method) {
			time.Sleep(100 * time.Microsecond) // so that the request sometimes gets through
			o.drop()
		}
		if out := <-s.done; !out.lost {
			return out.head, out.n, out.err
		}
	}
}

func (l *link) faulty(m ID) bool {
	fault := l.peer.e.cfg.Fault
	return fault != nil && fault(l.peer.node, m) != nil
}

func (l *link) send(o *outbound, h frameHeader, c Call) error {
	start := h.encode(c.Head)
	frame := make(mem.BufferSlice, 0, 1+len(c.Payload))
	if !h.split() {
		frame = append(frame, mem.SliceBuffer(start))
	} else if h.head > 0 {
		frame = append(frame, mem.SliceBuffer(start[headerSize:]))
	}
	pieces := make([]mem.SliceBuffer, len(c.Payload))
	for i, p := range c.Payload {
		if pieces[i] = p; len(p) > 0 {
			frame = append(frame, &pieces[i]) // a pointer needs no allocation to become an interface
		}
	}
	l.peer.e.countSent(headerSize + h.body())
	o.mu.Lock()
	defer o.mu.Unlock()
	if h.split() {
		o.sending = mem.BufferSlice{mem.SliceBuffer(start[:headerSize])}
		if err := o.stream.SendMsg(&o.sending); err != nil {
			return err
		}
	}
	o.sending = frame
	err := o.stream.SendMsg(&o.sending)
	o.sending = nil
	return err
}

// deliver hands a reply to the call that waits for it.
func (l *link) deliver(o *outbound, h frameHeader, m *message) error {
	l.mu.Lock()
	if h.kind == kindRequest || int(h.slot) >= len(l.slots) || l.slots[h.slot].sentOn != o || l.slots[h.slot].seq != h.seq {
		l.mu.Unlock()
		return errMalformed
	}
	s := l.slots[h.slot]
	into := s.into
	s.sentOn = nil
	l.mu.Unlock()

	var out callOutcome
	if head := m.readHead(h.head); h.kind == frameReply {
		out.head = head
		out.n, out.err = scatter(m, into)
	} else {
		out.err = &remoteError{string(head), syscall.Errno(h.errno), h.kind == kindDeadError}
	}
	s.done <- out
	return nil
}

func (e *Endpoint) countSent(bytes int) {
	e.messagesSent.Add(1)
	e.bytesSent.Add(int64(bytes))
}

func (e *Endpoint) countReceived(bytes int) {
	e.messagesReceived.Add(1)
	e.bytesReceived.Add(int64(bytes))
}
