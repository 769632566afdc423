package wire

import (
	"context"
	"errors"
	"time"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

const (
	// maxConnections is the limit for one bulk method and one peer.
	maxConnections = 8
	// A node with more than manyConnections open keeps only one idle for each method and peer.
	manyConnections = 1024
	idleTicks       = 3 * ticksPerTimeout
)

// A pool holds one bulk method's connections to one peer.
type pool struct {
	places chan struct{} // has an element for each slot in use
	free   []*slot       // guarded by the peer's mutex; the most recently used is last
}

// A slot has at most one connection at a time. The callee remembers the latest transfer of each slot.
type slot struct {
	id   slotID
	conn *bulkConn
}

type slotID struct {
	Bulk string
	Slot int
}

// A bulkConn is the caller's end of a bulk connection.
type bulkConn struct {
	*stream.Stream
	*connection
	transfers uint64 // how many have been started
	lastUsed  int64  // a tick
	failure   []byte
}

func (p *peer) takeSlot(b *Bulk) (*pool, *slot, error) {
	p.mu.Lock()
	pl := p.pools[b]
	if pl == nil {
		pl = &pool{places: make(chan struct{}, maxConnections)}
		for i := range maxConnections {
			pl.free = append(pl.free, &slot{id: slotID{b.name, maxConnections - 1 - i}})
		}
		put(&p.pools, b, pl)
	}
	p.mu.Unlock()
	select {
	case pl.places <- struct{}{}:
	case <-p.ctx.Done():
		return nil, nil, context.Cause(p.ctx)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s := pl.free[len(pl.free)-1]
	pl.free = pl.free[:len(pl.free)-1]
	if s.conn != nil && p.failures[s.conn.link].tick > s.conn.lastUsed {
		s.disconnect() // using it would be a slow way to learn the same
	}
	return pl, s, nil
}

func (p *peer) freeSlot(pl *pool, s *slot) {
	p.mu.Lock()
	pl.free = append(pl.free, s)
	if n := len(pl.free); n > 1 && s.conn != nil && p.e.connections.Load() > manyConnections {
		pl.free[n-2].disconnect()
	}
	p.mu.Unlock()
	<-pl.places
}

func (s *slot) disconnect() {
	if s.conn != nil {
		s.conn.close()
		s.conn = nil
	}
}

func (p *peer) closeIdle(now int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pl := range p.pools {
		for _, s := range pl.free {
			if s.conn != nil && now-s.conn.lastUsed > idleTicks {
				s.disconnect()
			}
		}
	}
}

// transfer tries until the handler has answered or the peer is dead.
func (p *peer) transfer(b *Bulk, r *request) (Reply, error) {
	p.awaited.Add(1)
	defer p.awaited.Add(-1)
	pl, s, err := p.takeSlot(b)
	if err != nil {
		return Reply{}, err
	}
	defer p.freeSlot(pl, s)
	for {
		if s.conn == nil {
			c, err := p.dial(s.id)
			if err != nil {
				return Reply{}, err
			}
			s.conn = &bulkConn{Stream: stream.New(c.secured, p.e.scratch), connection: c}
		}
		c, start := s.conn, p.e.ticks.Load()
		out, err := c.exchange(r)
		reusable := err == nil && c.Buffered() == 0
		if c.Reset(); !reusable {
			s.disconnect()
		}
		if c.lastUsed = p.e.ticks.Load(); err == nil {
			return out.Reply, out.Failure.err()
		}
		if errors.Is(err, errMalformed) {
			p.declareDead(err, true)
		}

		// The old connection may still deliver the request, and with it pages that the caller is about to
		// reuse. So nothing is decided until the callee has stopped reading it.
		p.e.reconnects.Add(1)
		out, ferr := methodFence.Call(p.e, p.node, fence{s.id, c.number, c.transfers})
		if ferr != nil {
			return Reply{}, ferr
		}
		if !out.Busy {
			c.noteLoss(start, c.lastUsed)
		}
		switch {
		case out.Final:
			return out.Reply, out.Failure.err()
		case !errors.Is(err, stream.ErrLost):
			return Reply{}, err
		case r.kind == frame.Send && r.pipe != nil && r.pipe.Moved() > 0:
			return Reply{}, ErrNotSent
		}
	}
}

// exchange makes one attempt. Its error is that of the connection or the pipe, and not the handler's.
func (c *bulkConn) exchange(r *request) (out outcome, err error) {
	p, sent, received := c.peer, 0, 0
	if p.ctx.Err() != nil {
		return out, stream.ErrLost
	}
	c.transfers++
	frame.Write(c.Stream, frame.Header{Kind: r.kind, Numbers: Reply{int64(r.size)}}, r.head)
	if r.kind == frame.Send && r.pipe != nil {
		sent, err = r.size, c.WritePipe(r.pipe, r.size)
	} else if r.kind == frame.Send {
		sent, err = r.size, c.Write(stream.Start(r.parts), r.size, r.size)
	}
	if err == nil {
		err = c.Flush()
	}
	if err != nil {
		c.lookForGoodbye()
		return out, err
	}
	p.e.countSent(frame.Size + len(r.head) + sent)

	h, err := frame.Read(c.Stream, &c.failure)
	if err == nil && h.Kind == frame.Payload && r.kind == frame.Fetch {
		if received = frame.Size + r.size; r.pipe != nil {
			err = c.ReadPipe(r.pipe, r.size+frame.Size)
		} else {
			_, err = c.Read(stream.Start(r.parts), r.size, r.size+frame.Size)
		}
		if err == nil {
			h, err = frame.Read(c.Stream, &c.failure)
		}
	}
	switch {
	case err != nil:
		return out, err
	case h.Kind == frame.Goodbye:
		p.left.Store(true)
		return out, stream.ErrLost
	case h.Kind != frame.Reply:
		return out, errMalformed
	case h.Head > 0:
		out.Failure = new(failure)
		err = decode(c.failure, out.Failure)
	}
	out.Reply = h.Numbers
	p.heard.Store(true)
	p.e.countReceived(frame.Size + h.Head + received)
	return out, err
}

// lookForGoodbye reads what a callee may have said before it closed the connection that a write has just found closed.
func (c *bulkConn) lookForGoodbye() {
	c.Reset()
	_ = c.secured.SetReadDeadline(time.Now().Add(time.Millisecond)) // if it fails, so does the read
	if h, err := frame.Read(c.Stream, &c.failure); err == nil && h.Kind == frame.Goodbye {
		c.peer.left.Store(true)
	}
}
