package locks

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/lexfs/lexfs/internal/wire"
)

const (
	// maxRanges is how many separate ranges of one file may be locked at once.
	maxRanges = 16384

	// releaseLag is how long after a close its handle's release may still be on its way. The kernel sends
	// the release, which drops flock locks, without waiting for it, and does not say which close is the last.
	releaseLag = time.Second

	probeEvery = 250 * time.Millisecond
)

// home holds the locks of the files whose keys hash to this node.
type home struct {
	wire   *wire.Endpoint
	probes singleflight.Group

	mu      sync.Mutex
	files   map[Key]*file
	tickets map[ticket]*waiter // from queueing until the outcome has been collected
	last    ticket
}

type file struct {
	locks []held
	queue []*waiter // oldest first
}

type waiter struct {
	held
	key     Key
	giveUp  time.Time // zero for a request that waits for ever
	outcome chan error
}

func newHome(e *wire.Endpoint) *home {
	return &home{wire: e, files: map[Key]*file{}, tickets: map[ticket]*waiter{}}
}

// change runs do on a file's locks, then serves the queue.
func (h *home) change(k Key, do func(*file)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := h.files[k]
	if f == nil {
		f = &file{}
		h.files[k] = f
	}
	do(f)
	h.grant(k, f)
}

// grant gives their locks to the waiters that nothing blocks any more.
func (h *home) grant(k Key, f *file) {
	for i := 0; i < len(f.queue); i++ {
		if w := f.queue[i]; !slices.ContainsFunc(f.locks, func(l held) bool { return l.blocks(w.held) }) {
			f.locks = apply(f.locks, w.held)
			f.answer(w, nil)
			i = -1 // the grant may have weakened a lock that an older waiter needs
		}
	}
	if len(f.locks) == 0 {
		delete(h.files, k)
	}
}

// answer ends a wait, unless it has ended already.
func (f *file) answer(w *waiter, err error) {
	if i := slices.Index(f.queue, w); i >= 0 {
		f.queue = slices.Delete(f.queue, i, i+1)
		w.outcome <- err
	}
}

func (h *home) set(from int, r request) (queued ticket, err error) {
	want := held{Lock: r.Lock, node: from}
	if want.Mode > Exclusive || want.Start > want.End || want.End > math.MaxInt64 {
		return 0, syscall.EINVAL
	}
	h.change(r.Key, func(f *file) {
		if h.wire.Dead(from) { // nothing would ever drop this lock
			err = wire.ErrDead
			return
		}
		if want.Mode != Unlock && !want.Flock && len(f.locks) >= maxRanges {
			err = syscall.ENOLCK
			return
		}
		if want.Flock {
			// As in Linux, a conversion lets go first, so that two readers can both upgrade.
			f.locks = slices.DeleteFunc(f.locks, func(l held) bool { return l.sameOwner(want) })
		}
		holders, giveUp := f.obstacles(want)
		if len(holders) == 0 {
			f.locks = apply(f.locks, want)
			return
		}
		if r.Wait {
			giveUp = time.Time{}
		} else if time.Now().After(giveUp) {
			err = syscall.EAGAIN
			return
		}
		w := &waiter{held: want, key: r.Key, giveUp: giveUp, outcome: make(chan error, 1)}
		f.queue = append(f.queue, w)
		h.last++
		queued, h.tickets[h.last] = h.last, w
	})
	return queued, err
}

// probe keeps a call pending on each node that w waits for, so that the wire notices a death at once.
func (h *home) probe(w *waiter) {
	h.change(w.key, func(f *file) {
		holders, _ := f.obstacles(w.held)
		for _, node := range holders {
			h.probes.DoChan(strconv.Itoa(node), func() (any, error) { return nil, h.wire.Ping(node) })
		}
	})
}

// obstacles returns the nodes whose locks stand in the way of want, and until when all of those locks
// may yet be dropped by a close that has already returned.
func (f *file) obstacles(want held) (nodes []int, until time.Time) {
	for _, l := range f.locks {
		if !l.blocks(want) {
			continue
		}
		if end := l.flushed.Add(releaseLag); len(nodes) == 0 || end.Before(until) {
			until = end
		}
		nodes = append(nodes, l.node)
	}
	return nodes, until
}

func (h *home) waiter(from int, t ticket) *waiter {
	h.mu.Lock()
	defer h.mu.Unlock()
	if w := h.tickets[t]; w != nil && w.node == from {
		return w
	}
	return nil
}

func (h *home) end(w *waiter, err error) { h.change(w.key, func(f *file) { f.answer(w, err) }) }

func (h *home) await(from int, t ticket) (wire.None, error) {
	w := h.waiter(from, t)
	if w == nil {
		return wire.None{}, syscall.EINVAL
	}
	if !w.giveUp.IsZero() {
		defer time.AfterFunc(time.Until(w.giveUp), func() { h.end(w, syscall.EAGAIN) }).Stop()
	}
	tick := time.NewTicker(probeEvery)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			h.probe(w)
		case err := <-w.outcome:
			h.mu.Lock()
			delete(h.tickets, t)
			h.mu.Unlock()
			return wire.None{}, err
		}
	}
}

func (h *home) cancel(from int, t ticket) (wire.None, error) {
	if w := h.waiter(from, t); w != nil {
		h.end(w, syscall.EINTR)
	}
	return wire.None{}, nil
}

func (h *home) test(from int, r request) (found Lock, _ error) {
	want, holder := held{Lock: r.Lock, node: from}, from
	h.change(r.Key, func(f *file) {
		if i := slices.IndexFunc(f.locks, func(l held) bool { return l.blocks(want) }); i >= 0 {
			found, holder = f.locks[i].Lock, f.locks[i].node
		}
	})
	if holder != from {
		found.Pid = 0
	}
	return found, nil
}

func (h *home) close(from int, c closing) (wire.None, error) {
	h.change(c.Key, func(f *file) {
		f.locks = slices.DeleteFunc(f.locks, func(l held) bool { return l.node == from && c.drops(taker{l.Owner, l.Handle}) })
		for i, l := range f.locks {
			if l.node == from && l.Handle == c.Handle {
				f.locks[i].flushed = time.Now()
			}
		}
	})
	return wire.None{}, nil
}

// peerDied drops a dead node's locks. Those who waited for them fail, since what the locks guarded may have
// died with the node.
func (h *home) peerDied(node int) {
	err := fmt.Errorf("waiting for a lock held on node %d: %w", node, wire.ErrDead)
	h.mu.Lock()
	defer h.mu.Unlock()
	for k, f := range h.files {
		for _, w := range slices.Clone(f.queue) {
			if holders, _ := f.obstacles(w.held); w.node == node || slices.Contains(holders, node) {
				f.answer(w, err)
			}
		}
		f.locks = slices.DeleteFunc(f.locks, func(l held) bool { return l.node == node })
		h.grant(k, f)
	}
	for t, w := range h.tickets {
		if w.node == node {
			delete(h.tickets, t)
		}
	}
}
