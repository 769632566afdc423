package wire

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

const (
	firstRedial = time.Millisecond
	lastRedial  = 250 * time.Millisecond
	maxStalls   = 3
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
	slots   []*slot
	free    []*slot
	current *outbound
	running bool
}

// An outbound is one connection of a link.
type outbound struct {
	socket net.Conn
	client *grpc.ClientConn
	stream grpc.ClientStream

	mu      sync.Mutex
	sending mem.BufferSlice
}

// drop closes the socket and not the stream. gRPC then stops its writer before it fails the stream, so
// a call that has been told of the loss knows that its payload is no longer being read.
func (o *outbound) drop() { o.socket.Close() }

func (l *link) takeSlot(into [][]byte) (*slot, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var s *slot
	if n := len(l.free); n > 0 {
		s, l.free = l.free[n-1], l.free[:n-1]
	} else if len(l.slots) < maxSlots {
		s = &slot{index: uint32(len(l.slots)), done: make(chan outcome, 1)}
		l.slots = append(l.slots, s)
	} else {
		return nil, fmt.Errorf("%d calls to %s are already waiting: %w", maxSlots, l.peer, syscall.ENOBUFS)
	}
	s.seq++
	s.into = into
	return s, nil
}

func (l *link) freeSlot(s *slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s.into = nil
	l.free = append(l.free, s)
}

// connect waits for a connection and ties the slot to it: exactly one outcome will follow.
func (l *link) connect(s *slot) (*outbound, error) {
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
		e.connections.Add(1)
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
		e.connections.Add(-1)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.slots {
		if s.sentOn != nil {
			s.sentOn = nil
			s.done <- outcome{lost: true}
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
		l.peer.bury(errors.New("it accepts connections but data does not get through; check that the MTU is the same on all nodes"), true)
	}
}

func (l *link) receive(o *outbound) error {
	p := l.peer
	for m := new(message); ; m.free() {
		if err := o.stream.RecvMsg(m); err != nil {
			return err
		}
		h, err := m.readHeader()
		if err == nil && h.kind == kindGoodbye {
			p.left.Store(true)
			o.drop()
			continue
		}
		if err == nil {
			l.stalls = -1
			p.heard.Store(true)
			p.e.countReceived(h)
			err = l.deliver(o, h, m)
		}
		if err != nil {
			p.bury(err, true)
		}
	}
}

// dial tries until it succeeds or the peer is dead. One lane that cannot connect is a death even while
// another still answers, or its calls would wait for ever.
func (l *link) dial() *outbound {
	p, start := l.peer, l.peer.e.ticks.Load()
	if l.dials > 0 {
		p.e.reconnects.Add(1)
	}
	for pause := firstRedial; ; pause = min(2*pause, lastRedial, p.e.tick()) {
		o, err := l.dialOnce()
		if err == nil {
			p.trouble.Store(nil)
			return o
		}
		p.trouble.Store(&err)
		if r, ok := errors.AsType[*refusal](err); ok {
			p.refusedUs(r)
		} else if p.e.ticks.Load()-start >= deadTicks {
			p.bury(err, true)
		}
		select {
		case <-p.ctx.Done():
			return nil
		case <-time.After(pause):
		}
	}
}

func (l *link) dialOnce() (*outbound, error) {
	p, e := l.peer, l.peer.e
	addr := p.addr.Load()
	if addr == nil {
		return nil, errors.New("its address is not known")
	}
	ctx, cancel := context.WithTimeout(p.ctx, e.cfg.PeerTimeout)
	defer cancel()
	// Short attempts, since the kernel's own retries soon grow further apart than the timeout.
	socket, err := (&net.Dialer{Timeout: e.cfg.PeerTimeout / 4}).DialContext(ctx, network(*addr), *addr)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	e.tune(socket)
	l.dials++
	o := &outbound{socket: socket}
	conn, err := e.introduce(socket, p, l.lane, l.dials)
	if err == nil {
		o.client, o.stream, err = e.openStream(ctx, conn)
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return o, nil
}
