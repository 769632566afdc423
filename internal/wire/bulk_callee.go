package wire

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

// maxKeptHead bounds the memory that an idle connection keeps for its next head.
const maxKeptHead = 64 << 10

var methodFence = NewMethod[fence, outcome]("wire.fence")

// A fence names the last transfer on a connection that its caller has lost.
type fence struct {
	Slot                 slotID
	Connection, Transfer uint64
}

// An outcome is what became of a transfer.
type outcome struct {
	Final   bool // otherwise the caller should try again
	Reply   Reply
	Failure *failure
	Busy    bool // the handler, and not the network, was holding it up
}

// A servedSlot is the callee's memory of the latest connection in one of a caller's slots.
type servedSlot struct {
	number uint64
	close  func()
	ended  chan struct{}

	handling atomic.Pointer[stream.Stream] // set while the handler runs

	// These may be read once ended is closed.
	transfers uint64
	last      outcome
}

// claimSlot returns what the slot holds, after putting s there if its connection is a later one.
func (p *peer) claimSlot(id slotID, s *servedSlot) *servedSlot {
	p.mu.Lock()
	old := p.served[id]
	if old != nil && old.number >= s.number {
		p.mu.Unlock()
		return old
	}
	put(&p.served, id, s)
	p.mu.Unlock()
	if old != nil {
		old.close()
	}
	return s
}

// serveFence closes a connection, or makes sure that it is never served, and waits for its handler.
func (e *Endpoint) serveFence(from int, f fence) (outcome, error) {
	never := &servedSlot{number: f.Connection, close: func() {}, ended: make(chan struct{})}
	close(never.ended)
	s := e.peer(from).claimSlot(f.Slot, never)
	if s.number != f.Connection {
		return outcome{}, errMalformed
	}
	st := s.handling.Load()
	busy := st != nil && !st.Waiting()
	s.close()
	<-s.ended
	var out outcome
	if s.transfers == f.Transfer {
		out = s.last
	}
	out.Busy = busy
	return out, nil
}

// serveBulk runs the handlers of a connection's transfers until it is closed.
func (c *connection) serveBulk(id slotID) {
	p, e := c.peer, c.peer.e
	b, st, t := &Bulk{id.Bulk}, stream.New(c.secured, e.scratch), new(Transfer)
	s := &servedSlot{number: c.number, close: c.close, ended: make(chan struct{})}
	defer close(s.ended)
	defer c.close()
	if p.claimSlot(id, s) != s {
		return
	}
	defer context.AfterFunc(e.closing, func() { _ = c.secured.SetReadDeadline(time.Now()) })()
	defer st.Reset()
	for head := []byte(nil); ; st.Reset() {
		if cap(head) > maxKeptHead {
			head = nil
		}
		h, err := frame.Read(st, &head)
		if err == nil && (h.Kind > frame.Fetch || h.Kind == frame.Fetch && st.Buffered() > 0 || st.Buffered() > int(h.Numbers[0])) {
			err = errMalformed
		}
		if errors.Is(err, errMalformed) {
			p.declareDead(err, true)
		} else if err != nil && e.closing.Err() != nil {
			st.Reset()
			frame.Write(st, frame.Header{Kind: frame.Goodbye}, nil)
			_ = st.Flush() // without it the caller finds out more slowly
		}
		if err != nil || p.ctx.Err() != nil { // a dead peer's requests are not run, even those that have arrived
			return
		}
		size := int(h.Numbers[0])
		*t = Transfer{From: p.node, Head: head, Len: size, Fetch: h.Kind == frame.Fetch, left: size, stream: st, remote: true}
		if !s.answer(p, b, t) {
			return
		}
	}
}

// answer runs one transfer, and reports whether the connection can carry another.
func (s *servedSlot) answer(p *peer, b *Bulk, t *Transfer) bool {
	e, st := p.e, t.stream
	e.handling.Add(1)
	defer e.handling.Add(-1)
	// A handler may hold a lock while it waits for the caller, so the caller's death must be noticed.
	p.heard.Store(true)
	p.awaited.Add(1)
	defer p.awaited.Add(-1)
	received, sent := frame.Size+len(t.Head), frame.Size
	if t.Fetch {
		st.Reset()
	} else {
		received += t.Len
	}
	e.countReceived(received)

	s.transfers++
	s.handling.Store(st)
	reply, err := b.handle(e, t)
	s.handling.Store(nil)
	s.last = outcome{Final: !t.Fetch || err != nil && st.Err() == nil, Reply: reply, Failure: newFailure(err)}

	switch {
	case !t.Fetch:
		// The reply lets the caller reuse its pages, so it comes after the last of them has been read.
		if st.Discard(t.left) != nil {
			return false
		}
		st.Reset()
	case t.left < t.Len && err != nil:
		return false // the payload cannot be finished, so the fence brings the error
	case t.left < t.Len:
		sent += frame.Size + t.Len
	}
	var text []byte
	if err != nil {
		text, _ = encoder.Marshal(s.last.Failure) // its fields always encode
	}
	e.countSent(sent + len(text))
	frame.Write(st, frame.Header{Kind: frame.Reply, Numbers: reply}, text)
	return st.Flush() == nil
}
