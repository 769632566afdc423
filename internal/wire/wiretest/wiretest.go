// Package wiretest has networks for tests of what is built on package wire.
package wiretest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc/test/bufconn"
)

// Flaky is TCP whose connections are cut after random numbers of bytes, in the middle of a message as often as
// between two.
type Flaky struct {
	longest int
	cuts    atomic.Int64
	mu      sync.Mutex
	random  *rand.Rand
}

// NewFlaky returns a network that any number of nodes may share. No connection carries more than longest bytes,
// which must be a few times the size of the largest message, and than the handshake: 4 KiB with TLS, 1 without.
func NewFlaky(seed uint64, longest int) *Flaky {
	return &Flaky{longest: longest, random: rand.New(rand.NewPCG(seed, 0))}
}

// Cuts returns how many connections have been cut.
func (f *Flaky) Cuts() int64 { return f.cuts.Load() }

// Listen is that of package net.
func (f *Flaky) Listen(addr string) (net.Listener, error) { return net.Listen("tcp", addr) }

// Dial returns a connection that will be cut.
func (f *Flaky) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := &flakyConn{Conn: conn, network: f}
	f.mu.Lock()
	defer f.mu.Unlock()
	c.left.Store(int64(f.random.IntN(f.longest) >> f.random.IntN(4)))
	return c, nil
}

type flakyConn struct {
	net.Conn
	network *Flaky
	left    atomic.Int64
	cut     atomic.Bool
}

// pass returns how many of n bytes get through.
func (c *flakyConn) pass(n int) int {
	return n + int(max(min(c.left.Add(-int64(n)), 0), -int64(n)))
}

func (c *flakyConn) fail() error {
	if !c.cut.Swap(true) {
		c.network.cuts.Add(1)
	}
	c.Close()
	return syscall.ECONNRESET
}

func (c *flakyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if passed := c.pass(n); passed < n {
		return passed, c.fail()
	}
	return n, err
}

func (c *flakyConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p[:c.pass(len(p))])
	if err == nil && n < len(p) {
		err = c.fail()
	}
	return n, err
}

// Memory is a network inside the process, which needs no descriptors. Its zero value is ready for use.
type Memory struct {
	ports sync.Map
	made  atomic.Int64
}

// Listen makes up an address of its own.
func (m *Memory) Listen(string) (net.Listener, error) {
	p := port{bufconn.Listen(8 << 10), fmt.Sprint("memory:", m.made.Add(1))}
	m.ports.Store(p.name, p)
	return p, nil
}

// Dial connects to an address that Listen made.
func (m *Memory) Dial(ctx context.Context, addr string) (net.Conn, error) {
	found, ok := m.ports.Load(addr)
	if !ok {
		return nil, syscall.ECONNREFUSED
	}
	return found.(port).DialContext(ctx)
}

type port struct {
	*bufconn.Listener
	name string
}

func (p port) Network() string { return "memory" }
func (p port) String() string  { return p.name }
func (p port) Addr() net.Addr  { return p }

func (p port) Accept() (net.Conn, error) {
	c, err := p.Listener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return c, nil
}
