package wire

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"
)

// A gate is the listener that gRPC sees: it yields only connections that have passed the handshake.
type gate struct {
	net.Listener
	e        *Endpoint
	admitted chan net.Conn
	log      zerolog.Logger

	mu      sync.Mutex
	waiting []net.Conn // in the handshake, oldest first
}

func newGate(e *Endpoint, port net.Listener) *gate {
	return &gate{Listener: port, e: e, admitted: make(chan net.Conn),
		log: e.cfg.Log.Sample(&zerolog.BurstSampler{Burst: 5, Period: time.Minute})}
}

func (g *gate) Accept() (net.Conn, error) {
	select {
	case c := <-g.admitted:
		return c, nil
	case <-g.e.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (g *gate) run() {
	for {
		socket, err := g.Listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			g.log.Warn().Err(err).Msg("cannot accept a connection")
			time.Sleep(50 * time.Millisecond) // out of descriptors, most likely
			continue
		}
		g.enter(socket)
		g.e.tasks.run(func() { g.admit(socket) })
	}
}

// enter makes room by closing the oldest handshake, so idle strangers cannot keep a peer out.
func (g *gate) enter(socket net.Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) >= g.room() {
		g.waiting[0].Close()
		g.waiting = slices.Delete(g.waiting, 0, 1)
	}
	g.waiting = append(g.waiting, socket)
}

func (g *gate) room() int { return 128 + 2*g.e.cfg.Nodes }

func (g *gate) leave(socket net.Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := slices.Index(g.waiting, socket); i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
	}
}

func (g *gate) admit(socket net.Conn) {
	e := g.e
	ctx, cancel := context.WithTimeout(e.ctx, e.cfg.PeerTimeout)
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	conn, h, err := e.challenge(socket)
	stop()
	cancel()
	g.leave(socket)
	if err != nil {
		e.refused.Add(1)
		if _, ok := errors.AsType[*refusal](err); ok {
			g.log.Warn().Stringer("from", socket.RemoteAddr()).Err(err).Msg("refused a connection")
		}
		socket.Close()
		return
	}
	e.tune(socket)
	in := &inbound{Addr: socket.RemoteAddr(), socket: socket, peer: e.peer(h.From), lane: h.Lane, dial: h.Dial}
	in.ctx, in.drop = context.WithCancel(in.peer.ctx)
	e.connections.Add(1)
	e.streams.add(1)
	context.AfterFunc(in.ctx, func() {
		socket.Close()
		e.connections.Add(-1)
		e.streams.add(-1)
	})
	in.peer.sessions[in.lane].attach(in)
	select {
	case g.admitted <- admitted{conn, in}:
	case <-in.ctx.Done():
	}
}

type admitted struct {
	net.Conn
	in *inbound
}

func (a admitted) RemoteAddr() net.Addr { return a.in }

func (a admitted) Close() error {
	a.in.drop()
	return a.in.socket.Close()
}

// tune has the kernel give up on a connection that delivers nothing, so that it is dialled afresh.
// Heartbeats would not notice if only one lane's packets were being lost.
func (e *Endpoint) tune(socket net.Conn) {
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // without it the kernel gives up too, later
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(e.cfg.PeerTimeout.Milliseconds()/2))
		})
	}
}
