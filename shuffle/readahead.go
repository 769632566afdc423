package shuffle

import (
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// firstWindow is how many small reads the first window is for. Each next one is twice as long.
const firstWindow = 16

// readAhead fetches what a handle is expected to read next: more of its view, or of the pattern of its
// plain reads. Small reads then share one message, and a reader need not wait for each large one. It is
// used only under a lease, and what it holds is good only for that version of the lease.
type readAhead struct {
	mu      sync.Mutex
	learner layout.Learner
	view    *layout.View // the last read ended at a packed offset of this view
	end     int64
	steady  int // reads in a row that began where the last one ended
	length  int // of the next window
	current *window
	next    *window // may still be on its way
}

// window is a packed range of the readAhead's view.
type window struct {
	from    int64
	version uint64
	chunk   *[]byte
	ready   chan struct{}
	bytes   []byte // once it is ready
}

// read reports whether it has filled p.
func (a *readAhead) read(h *Handle, version uint64, v *layout.View, packed int64, p []byte) (served bool) {
	f, flags := h.file, readFlags(v)
	if len(p) > f.node.shares.Chunk || !a.mu.TryLock() {
		return false
	}
	defer a.mu.Unlock()
	steadyAfter := 1
	if v == layout.Identity {
		a.learner.Observe(packed, int64(len(p)))
		v, packed = a.learner.Next()
		packed, steadyAfter = packed-int64(len(p)), 2
	}
	if a.steady++; v != a.view || packed != a.end {
		a.steady, a.length = 0, 0
		a.drop(f.node)
	}
	if a.view, a.end = v, packed+int64(len(p)); a.steady < steadyAfter {
		return false
	}

	// begin returns nil if there is no memory for a window, or nothing to put in it.
	begin := func(from int64) *window {
		a.length = min(max(2*a.length, firstWindow*len(p)), f.node.shares.Chunk) / len(p) * len(p)
		n := f.within(v, from, a.length)
		if n == 0 || !f.gate.TryRLock() {
			return nil
		}
		w := &window{from: from, version: version, chunk: f.node.windows.Take(n), ready: make(chan struct{})}
		if w.chunk == nil {
			f.gate.RUnlock()
			return nil
		}
		go func() { // drop waits for it
			defer close(w.ready)
			defer f.gate.RUnlock()
			n, _ := h.fetch(v, from, (*w.chunk)[:n], flags) // the read that needs these bytes will meet the error itself
			w.bytes = (*w.chunk)[:n]
		}()
		return w
	}
	if served = a.current.copyTo(p, packed, version); !served {
		a.current.free(f.node)
		if a.current, a.next = a.next, nil; a.current == nil && len(p) <= f.node.shares.Chunk/8 {
			a.current = begin(packed)
		}
		if served = a.current.copyTo(p, packed, version); !served {
			a.drop(f.node)
		}
	}
	if a.next == nil && f.hasIdleProcessors() {
		from := a.end
		if served {
			from = a.current.from + int64(len(a.current.bytes))
		}
		a.next = begin(from)
	}
	return served
}

// copyTo reports whether the window, which may be nil, has all of p.
func (w *window) copyTo(p []byte, packed int64, version uint64) bool {
	if w == nil || w.version != version || packed < w.from {
		return false
	}
	<-w.ready
	at := packed - w.from
	return at+int64(len(p)) <= int64(len(w.bytes)) && copy(p, w.bytes[at:]) > 0
}

func (w *window) free(n *Node) {
	if w != nil {
		<-w.ready
		n.windows.Give(w.chunk)
	}
}

// drop needs a.mu.
func (a *readAhead) drop(n *Node) {
	a.current.free(n)
	a.next.free(n)
	a.current, a.next = nil, nil
}

func (a *readAhead) stop(n *Node) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drop(n)
}
