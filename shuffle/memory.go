package shuffle

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
)

// wait says how long a caller may wait for a buffer.
type wait int

const (
	ifPlenty  wait = iota // only if that leaves room for others
	atOnce                // not at all
	patiently             // until it has one
)

const (
	// Once shortQueue extents are on their way out, a new buffer is mapped only after reusesPerNew reuses.
	shortQueue   = 2
	reusesPerNew = 16
)

// memory is the extents' share of the budget, and the queue of extents that are to give theirs up.
type memory struct {
	node  *Node
	limit int64
	line  chan struct{} // held by the first of the callers that wait; the others queue for it in order

	mu       sync.Mutex
	mapped   int64
	held     int64 // of mapped, what is not spare
	spares   map[int][]*buffer.Buffer
	holders  map[*extent]bool // true for those that are queued or being evicted
	queue    []*extent
	evicting int // queued or being evicted
	workers  int
	reuses   int // since a buffer was last mapped
	waiters  int
	changed  chan struct{}
	patience patience
	progress time.Time // when a buffer was last given up
	taken    time.Time
	sweeping bool
}

func newMemory(n *Node, limit int64) *memory {
	return &memory{
		node: n, limit: limit, line: make(chan struct{}, 1), changed: make(chan struct{}, 1), patience: newPatience(limit),
		spares: map[int][]*buffer.Buffer{}, holders: map[*extent]bool{},
	}
}

// acquire returns a clean buffer, or nil if w does not allow the wait. The caller must hold no extent.
func (m *memory) acquire(f *file, size int, w wait) (b *buffer.Buffer, err error) {
	granted := false
	m.mu.Lock()
	if m.waiters == 0 && (w != ifPlenty || m.held+buffer.Cost(size) <= m.limit*3/4) {
		b, granted = m.take(size)
	}
	waits := !granted && w == patiently
	if waits {
		m.waiters++
	}
	m.mu.Unlock()
	if waits {
		b, granted = m.await(f, size), true
	}
	if b != nil || !granted {
		return b, nil
	}
	if b, err = buffer.New(size); err != nil {
		m.mu.Lock()
		m.mapped, m.held = m.mapped-buffer.Cost(size), m.held-buffer.Cost(size)
		m.mu.Unlock()
		m.wake()
	}
	return b, err
}

// await is take for a caller that counts among the waiters.
func (m *memory) await(f *file, size int) *buffer.Buffer {
	defer f.tally.add(Counters{}, time.Now(), waitingForMemory)
	m.line <- struct{}{}
	defer func() { <-m.line }()
	for began := time.Now(); ; {
		m.mu.Lock()
		if b, granted := m.take(size); granted {
			m.waiters--
			m.mu.Unlock()
			return b
		}
		pause := maxPatience
		if m.held+buffer.Cost(size) > m.limit {
			pause = m.makeRoom(began)
		}
		m.mu.Unlock()
		select {
		case <-m.changed:
		case <-time.After(pause):
		}
	}
}

// take grants a spare buffer, or else the room to map one. One buffer always fits, whatever its size.
func (m *memory) take(size int) (spare *buffer.Buffer, granted bool) {
	cost := buffer.Cost(size)
	switch spares := m.spares[size]; {
	case len(spares) > 0:
		spare, m.spares[size] = spares[len(spares)-1], spares[:len(spares)-1]
		m.reuses++
	case m.held+cost > m.limit && m.held > 0 || m.ratherReuse(size):
		return nil, false
	default:
		m.unmap(m.limit - cost)
		m.mapped, m.reuses = m.mapped+cost, 0
	}
	m.held += cost
	m.taken = time.Now()
	if !m.sweeping {
		m.sweeping = true
		m.sweepLater()
	}
	return spare, true
}

// ratherReuse reports whether a caller should wait for a flush to free a buffer. The first touch of new
// memory costs more than the rest of a write, and a longer queue for the backing ends no sooner. So
// the queue grows slowly, unless the user has asked not to wait for the backing.
func (m *memory) ratherReuse(size int) bool {
	return m.evicting >= shortQueue && m.reuses < reusesPerNew && size >= maxChunk && !m.node.cfg.Background
}

// unmap frees spare buffers until no more than that much is mapped.
func (m *memory) unmap(target int64) {
	for size, spares := range m.spares {
		for ; len(spares) > 0 && m.mapped > target; spares = spares[:len(spares)-1] {
			spares[len(spares)-1].Free()
			m.mapped -= buffer.Cost(size)
		}
		m.spares[size] = spares
	}
}

func (m *memory) lend(e *extent) {
	m.mu.Lock()
	m.holders[e] = false
	m.mu.Unlock()
	m.wake()
}

func (m *memory) release(e *extent, b *buffer.Buffer) {
	b.Clean()
	m.mu.Lock()
	delete(m.holders, e)
	m.spares[len(b.Data)] = append(m.spares[len(b.Data)], b)
	m.held -= buffer.Cost(len(b.Data))
	m.progress = time.Now()
	m.mu.Unlock()
	m.wake()
}

func (m *memory) wake() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

func (m *memory) freeSpares() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unmap(0)
}

func (m *memory) used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.mapped
}
