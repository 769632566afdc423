package wire

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"
)

// A listener accepts connections on all of the node's ports and puts them through the handshake. To gRPC it is
// a net.Listener that yields those which carry calls.
type listener struct {
	e        *Endpoint
	ports    []net.Listener
	admitted chan net.Conn
	log      zerolog.Logger

	mu      sync.Mutex
	waiting []net.Conn // in the handshake, oldest first
}

func newListener(e *Endpoint) (*listener, error) {
	l := &listener{e: e, admitted: make(chan net.Conn), log: e.cfg.Log.Sample(&zerolog.BurstSampler{Burst: 5, Period: time.Minute})}
	listen := func(addr string) (net.Listener, error) {
		return (&net.ListenConfig{Control: unpaced, KeepAlive: -1}).Listen(e.ctx, network(addr), addr)
	}
	if e.cfg.Network != nil {
		listen = e.cfg.Network.Listen
	}
	for _, addr := range splitAddrs(e.cfg.Listen) {
		port, err := listen(addr)
		if err != nil {
			l.Close()
			return nil, err
		}
		l.ports = append(l.ports, port)
	}
	return l, nil
}

func splitAddrs(list string) []string {
	if network(list) == "unix" {
		return []string{list}
	}
	return strings.Split(list, ",")
}

func (l *listener) Addr() net.Addr { return l.ports[0].Addr() }

func (l *listener) Close() error {
	for _, port := range l.ports {
		port.Close()
	}
	return nil
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.admitted:
		return c, nil
	case <-l.e.closing.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) run(port net.Listener) {
	for {
		socket, err := port.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			l.log.Warn().Err(err).Msg("cannot accept a connection")
			time.Sleep(50 * time.Millisecond) // out of descriptors, most likely
			continue
		}
		l.enter(socket)
		l.e.tasks.Go(func() { l.admit(socket) })
	}
}

// enter makes room by closing the oldest handshake, so idle strangers cannot keep a peer out.
func (l *listener) enter(socket net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting) >= l.room() {
		l.waiting[0].Close()
		l.waiting = slices.Delete(l.waiting, 0, 1)
	}
	l.waiting = append(l.waiting, socket)
}

func (l *listener) room() int { return 128 + maxConnections*l.e.cfg.Nodes }

func (l *listener) leave(socket net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.waiting, socket); i >= 0 {
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
}

func (l *listener) admit(socket net.Conn) {
	e := l.e
	ctx, cancel := context.WithTimeout(e.ctx, e.cfg.PeerTimeout)
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	secured, h, err := e.challenge(socket)
	stop()
	cancel()
	l.leave(socket)
	if err != nil {
		e.refused.Add(1)
		if _, ok := errors.AsType[*refusal](err); ok {
			l.log.Warn().Stringer("from", socket.RemoteAddr()).Err(err).Msg("refused a connection")
		}
		socket.Close()
		return
	}
	e.tune(socket)
	c := e.peer(h.From).newConnection(socket, secured, h.Number, true)
	if h.Slot.Bulk != "" {
		go c.serveBulk(h.Slot) // Close does not wait for it, since its handler may be blocked
		return
	}
	if c.peer.replaceInbound(c) {
		select {
		case l.admitted <- inbound{secured, c}:
		case <-e.closing.Done():
			c.close()
		}
	}
}

// An inbound connection carries calls. It is its own remote address, which is how gRPC shows it to a handler.
type inbound struct {
	net.Conn
	*connection
}

func (in inbound) RemoteAddr() net.Addr { return in }
func (in inbound) Network() string      { return "lexfs" }
func (in inbound) String() string       { return in.peer.String() }
func (in inbound) Close() error         { in.close(); return nil }
