package wire

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// A relay is the network on the way to one node.
type relay struct {
	net.Listener
	to     string
	tasks  sync.WaitGroup
	silent atomic.Bool  // everything vanishes
	budget atomic.Int64 // if positive, a connection is cut after about this many bytes one way
	linger atomic.Int64 // the time for which it first hangs

	mu      sync.Mutex
	sockets []net.Conn
	seen    *bytes.Buffer
}

func newRelay(t *testing.T, to string) *relay {
	t.Helper()
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &relay{Listener: port, to: to}
	var accepting sync.WaitGroup
	accepting.Go(r.run)
	t.Cleanup(func() {
		port.Close()
		accepting.Wait()
		r.cut()
		r.tasks.Wait()
	})
	return r
}

func (r *relay) run() {
	for {
		a, err := r.Accept()
		if err != nil {
			return
		}
		b, err := net.Dial("tcp", r.to)
		if err != nil {
			a.Close()
			continue
		}
		r.mu.Lock()
		r.sockets = append(r.sockets, a, b)
		r.mu.Unlock()
		r.tasks.Go(func() { r.copy(a, b); a.Close() }) // the callee, in contrast, is not always told
		r.tasks.Go(func() { r.copy(b, a) })
	}
}

func (r *relay) copy(to, from net.Conn) {
	defer from.Close()
	buf := make([]byte, 32<<10)
	for passed := int64(0); ; {
		n, err := from.Read(buf)
		if err != nil {
			to.Close()
			return
		}
		r.mu.Lock()
		if r.seen != nil {
			r.seen.Write(buf[:n])
		}
		r.mu.Unlock()
		if budget := r.budget.Load(); budget > 0 && passed > budget {
			time.Sleep(time.Duration(r.linger.Load()))
			return
		}
		if passed += int64(n); !r.silent.Load() {
			_, _ = to.Write(buf[:n]) // the other direction notices a failure
		}
	}
}

func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.sockets {
		s.Close()
	}
	r.sockets = nil
}

// through sends everything that from says to node to by way of a relay.
func (j job) through(t *testing.T, from, to int) *relay {
	t.Helper()
	r := newRelay(t, j[to].Addr())
	j[from].SetPeer(to, r.Addr().String())
	return r
}
