package wire

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstRedial = time.Millisecond
	lastRedial  = 250 * time.Millisecond
	// avoidTicks is how long new connections keep off a link that has failed.
	avoidTicks = 6 * ticksPerTimeout
	// stallTicks is a little less than the time after which the kernel gives up on a connection: see tune.
	stallTicks = ticksPerTimeout/2 - 1
	maxStalls  = 3
)

// A Network stands in for the machine's own, in tests. Package wiretest has some.
type Network interface {
	Listen(addr string) (net.Listener, error)
	Dial(ctx context.Context, addr string) (net.Conn, error)
}

// A connection has passed the handshake. It is closed when its peer dies.
type connection struct {
	peer    *peer
	socket  net.Conn
	secured net.Conn // the socket, or TLS over it
	number  uint64   // higher on the caller's later connections
	link    int      // which of the peer's addresses was dialled
	close   func()
}

func (p *peer) newConnection(socket, secured net.Conn, number uint64, inbound bool) *connection {
	e, c := p.e, &connection{peer: p, socket: socket, secured: secured, number: number}
	e.connections.Add(1)
	if inbound {
		e.inbound.Add(1)
	}
	shut := sync.OnceFunc(func() {
		socket.Close()
		e.connections.Add(-1)
		if inbound {
			e.inbound.Add(-1)
		}
	})
	stop := context.AfterFunc(p.ctx, shut)
	c.close = func() { stop(); shut() }
	return c
}

// dial tries until it succeeds or the peer is dead. Failing for a whole timeout is a death even while older
// connections still work, or the caller would wait for ever.
func (p *peer) dial(id slotID) (*connection, error) {
	e, start, refused := p.e, p.e.ticks.Load(), map[int]bool{}
	for pause := firstRedial; p.ctx.Err() == nil; pause = min(2*pause, lastRedial, e.tick()) {
		err, addrs := errors.New("its address is not known"), e.addrsOf(p.node)
		if len(addrs) > 0 {
			var c *connection
			link := p.chooseLink(id.Slot, len(addrs))
			if c, err = p.dialOnce(id, addrs, link); err == nil {
				p.trouble.Store(nil)
				p.left.Store(false)
				return c, nil
			}
			p.avoid(link)
			if r, ok := errors.AsType[*refusal](err); ok {
				// One of several addresses may lead somewhere else, as a container bridge's does.
				if refused[link] = true; r.fenced || len(refused) == len(addrs) {
					p.refusedUs(r)
				}
			}
		} else if e.knows(p.node) {
			e.find(p.node, e.ticks.Load()-start)
		}
		if p.trouble.Store(&err); e.ticks.Load()-start >= deadTicks {
			p.declareDead(err, true)
		}
		select {
		case <-p.ctx.Done():
		case <-time.After(pause):
		}
	}
	return nil, context.Cause(p.ctx)
}

func (p *peer) dialOnce(id slotID, addrs []string, link int) (*connection, error) {
	e := p.e
	// The attempt is short, since the kernel's own retries soon grow further apart than the timeout.
	ctx, cancel := context.WithTimeout(p.ctx, e.cfg.PeerTimeout/time.Duration(max(4, 2*len(addrs))))
	defer cancel()
	socket, err := e.dialSocket(ctx, addrs[link], link)
	if err != nil {
		return nil, err
	}
	ctx, cancel = context.WithTimeout(p.ctx, e.cfg.PeerTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	e.tune(socket)
	if tcp, ok := socket.(*net.TCPConn); ok {
		// Closing then throws away what has not been sent, which may be pages that the caller is about to reuse.
		_ = tcp.SetLinger(0) // it fails only on a closed socket
	}
	number := p.dials.Add(1)
	secured, err := e.introduce(socket, p, id, number)
	if err != nil {
		socket.Close()
		return nil, err
	}
	c := p.newConnection(socket, secured, number, false)
	c.link = link
	return c, nil
}

func (e *Endpoint) dialSocket(ctx context.Context, addr string, link int) (net.Conn, error) {
	if e.cfg.Network != nil {
		return e.cfg.Network.Dial(ctx, addr)
	}
	// When several of this node's links share a subnet, the source address decides which of them is used.
	d := net.Dialer{Control: unpaced, KeepAlive: -1} // tune sets its own
	to, _ := netip.ParseAddrPort(addr)
	if from := slices.DeleteFunc(slices.Clone(e.subnets), func(s netip.Prefix) bool { return !s.Contains(to.Addr()) }); len(from) > 1 {
		d.LocalAddr = &net.TCPAddr{IP: from[link%len(from)].Addr().AsSlice()}
	}
	return d.DialContext(ctx, network(addr), addr)
}

func network(addr string) string {
	if strings.HasPrefix(addr, "@") {
		return "unix"
	}
	return "tcp"
}

// subnetsOf returns the ports' addresses, each with the length of its subnet's prefix.
func subnetsOf(ports []net.Listener) (subnets []netip.Prefix) {
	if len(ports) < 2 {
		return nil
	}
	all, _ := net.InterfaceAddrs() // without them the kernel chooses every source
	for _, port := range ports {
		own, _ := netip.ParseAddrPort(port.Addr().String())
		for _, a := range all {
			if subnet, err := netip.ParsePrefix(a.String()); err == nil && subnet.Addr() == own.Addr() {
				subnets = append(subnets, subnet)
			}
		}
	}
	return subnets
}

// tune has the kernel give up on a connection that delivers nothing, or whose link has failed while it was
// quiet. Heartbeats would not notice, since they may travel on another.
func (e *Endpoint) tune(socket net.Conn) {
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		return
	}
	// Without these options the kernel gives up too, only later.
	_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: e.cfg.PeerTimeout / 2, Interval: e.cfg.PeerTimeout / 8})
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(e.cfg.PeerTimeout.Milliseconds()/2))
		})
	}
}

// chooseLink gives each slot its own link. If that has failed lately it takes the next that has not, or else the
// one that failed longest ago.
func (p *peer) chooseLink(slot, links int) (best int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	first := (slot + p.e.cfg.Node + p.node - 2*Supervisor) % links
	best = first
	for i := range links {
		link := (first + i) % links
		failure, failed := p.failures[link]
		if !failed || p.e.ticks.Load()-failure.tick > avoidTicks {
			return link
		}
		if failure.order < p.failures[best].order {
			best = link
		}
	}
	return best
}

// A linkFailure says when one of a peer's addresses last failed.
type linkFailure struct {
	tick  int64
	order uint64
}

func (p *peer) avoid(link int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	put(&p.failures, link, linkFailure{p.e.ticks.Load(), p.dials.Add(1)})
}

// noteLoss is told of a connection that was lost after delivering nothing between two ticks. It ends what would
// be an endless round of resending on a network that passes small packets, and so heartbeats, but not large ones.
func (c *connection) noteLoss(from, to int64) {
	p := c.peer
	if to-from < stallTicks {
		return
	}
	p.avoid(c.link)
	p.mu.Lock()
	switch {
	case from < p.lastStall: // connections that stall together count once
	case from-p.lastStall > ticksPerTimeout/4:
		p.stalls, p.lastStall = 1, to
	default:
		p.stalls, p.lastStall = p.stalls+1, to
	}
	stalls := p.stalls
	p.mu.Unlock()
	if stalls >= maxStalls+len(p.e.addrsOf(p.node))-1 {
		p.declareDead(errors.New("it accepts connections but data does not get through; check that the MTU is the same on all nodes"), true)
	}
}
