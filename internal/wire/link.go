package wire

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

// A link is the calling side of one lane to one peer. It outlives its connections.
type link struct {
	peer *peer
	lane Lane

	// These belong to run.
	dials  uint64
	stalls int // connections in a row that timed out without a reply

	mu      sync.Mutex
	changed sync.Cond
	slots   []*callSlot
	free    []*callSlot
	current *outbound
	running bool
}

// An outbound is one connection of a link.
type outbound struct {
	conn   *connection
	client *grpc.ClientConn
	stream grpc.ClientStream

	mu      sync.Mutex
	sending mem.BufferSlice
}

// drop closes the socket and not the stream. gRPC then stops its writer before it fails the stream, so
// a call that has been told of the loss knows that its payload is no longer being read.
func (o *outbound) drop() { o.conn.close() }

func (l *link) takeSlot(into [][]byte) (*callSlot, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var s *callSlot
	if n := len(l.free); n > 0 {
		s, l.free = l.free[n-1], l.free[:n-1]
	} else if len(l.slots) < maxSlots {
		s = &callSlot{index: uint32(len(l.slots)), done: make(chan callOutcome, 1)}
		l.slots = append(l.slots, s)
	} else {
		return nil, fmt.Errorf("%d calls to %s are already waiting: %w", maxSlots, l.peer, syscall.ENOBUFS)
	}
	s.seq++
	s.into = into
	return s, nil
}

func (l *link) freeSlot(s *callSlot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s.into = nil
	l.free = append(l.free, s)
}

// connect waits for a connection and ties the slot to it: exactly one outcome will follow.
func (l *link) connect(s *callSlot) (*outbound, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.peer.ctx.Err() == nil {
		if s.sentOn = l.current; s.sentOn != nil {
			return s.sentOn, nil
		}
		if !l.running {
			l.running = true
			l.peer.e.tasks.run(l.run)
		}
		l.changed.Wait()
	}
	return nil, context.Cause(l.peer.ctx)
}

// run is the life of one connection: it dials, delivers replies, and tells the calls that got none.
func (l *link) run() {
	e := l.peer.e
	o := l.dial()
	if o != nil {
		stop := context.AfterFunc(l.peer.ctx, o.drop)
		l.mu.Lock()
		l.current = o
		l.changed.Broadcast()
		l.mu.Unlock()

		start := e.ticks.Load()
		err := l.receive(o)
		l.noteLoss(e.ticks.Load() - start)
		e.cfg.Log.Debug().Err(err).Int("peer", l.peer.node).Int("lane", int(l.lane)).Msg("connection closed")
		stop()
		o.drop()
		o.client.Close()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.slots {
		if s.sentOn != nil {
			s.sentOn = nil
			s.done <- callOutcome{lost: true}
		}
	}
	l.current, l.running = nil, false
	l.changed.Broadcast()
}

// noteLoss ends what would be an endless round of resending on a network that passes small packets, and so
// heartbeats, but not large ones. There each connection lasts until the kernel gives up on it: see tune.
func (l *link) noteLoss(ticks int64) {
	if l.stalls++; ticks < ticksPerTimeout/2-1 {
		l.stalls = 0
	}
	if l.stalls >= maxStalls {
		l.peer.declareDead(errors.New("it accepts connections but data does not get through; check that the MTU is the same on all nodes"), true)
	}
}

func (l *link) receive(o *outbound) error {
	p := l.peer
	for m := new(message); ; m.free() {
		if err := o.stream.RecvMsg(m); err != nil {
			return err
		}
		h, err := m.readHeader()
		if err == nil && h.kind == frameGoodbye {
			p.left.Store(true)
			o.drop()
			continue
		}
		if err == nil {
			l.stalls = -1
			p.heard.Store(true)
			p.e.countReceived(headerSize + h.body())
			err = l.deliver(o, h, m)
		}
		if err != nil {
			p.declareDead(err, true)
		}
	}
}

func (l *link) dial() *outbound {
	if l.dials++; l.dials > 1 {
		l.peer.e.reconnects.Add(1)
	}
	for l.peer.ctx.Err() == nil {
		if o, err := l.dialOnce(); err == nil {
			return o
		}
	}
	return nil
}

func (l *link) dialOnce() (*outbound, error) {
	c, err := l.peer.dial(slotID{Slot: int(l.lane)})
	if err != nil {
		return nil, err
	}
	o := &outbound{conn: c}
	if o.client, o.stream, err = l.peer.e.openStream(l.peer.ctx, c.secured); err != nil {
		c.close()
	}
	return o, err
}
