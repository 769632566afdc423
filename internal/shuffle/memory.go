package shuffle

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/shuffle/buffer"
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

	sweepEvery = time.Second
	cleanAge   = 3 * time.Second
	dirtyAge   = 30 * time.Second // as in the kernel's page cache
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
	m.mu.Lock()
	if m.waiters == 0 && (w != ifPlenty || m.held+buffer.Cost(size) <= m.limit*3/4) {
		b, err = m.take(size)
	}
	if b != nil || err != nil || w != patiently {
		m.mu.Unlock()
		return b, err
	}
	m.waiters++
	m.mu.Unlock()

	defer f.tally.add(Counters{}, time.Now(), waitingForMemory)
	m.line <- struct{}{}
	defer func() { <-m.line }()
	for began := time.Now(); ; {
		m.mu.Lock()
		if b, err = m.take(size); b != nil || err != nil {
			m.waiters--
			m.mu.Unlock()
			return b, err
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

// take returns a buffer if the budget has room. One buffer always fits, whatever its size.
func (m *memory) take(size int) (b *buffer.Buffer, err error) {
	cost := buffer.Cost(size)
	if spares := m.spares[size]; len(spares) > 0 {
		b, m.spares[size] = spares[len(spares)-1], spares[:len(spares)-1]
		m.reuses++
	} else if m.held+cost > m.limit && m.held > 0 || m.ratherReuse(size) {
		return nil, nil
	} else {
		m.reuses = 0
		m.unmap(m.limit - cost)
		if b, err = buffer.New(size); err != nil {
			return nil, err
		}
		m.mapped += cost
	}
	m.held += cost
	m.taken = time.Now()
	if !m.sweeping {
		m.sweeping = true
		m.sweepLater()
	}
	return b, nil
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

// makeRoom has an extent evicted if that is due, and returns how long to wait before looking again.
func (m *memory) makeRoom(began time.Time) time.Duration {
	var oldest, fullest *extent
	for e, leaving := range m.holders {
		switch {
		case leaving:
		case e.spent.Load():
			if oldest == nil || e.used.Load() < oldest.used.Load() {
				oldest = e
			}
		case fullest == nil || e.fill.Load() > fullest.fill.Load():
			fullest = e
		}
	}
	if oldest != nil {
		m.evict(oldest)
		return maxPatience
	}
	patience := m.patience.get()
	if fullest == nil || m.evicting >= m.waiters || m.evicting > 0 && patience > 0 {
		return maxPatience
	}
	if left := patience - min(time.Since(began), time.Since(m.progress)); left > 0 {
		return left
	}
	m.patience.wasted()
	m.evict(fullest)
	return 0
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

// completed has a full extent flushed. A late one is the rest of an extent that was flushed too early.
func (m *memory) completed(e *extent, late bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiters > 0 || late {
		m.patience.paid(e.file.extent)
	}
	m.evict(e)
}

// progressed notes that an extent was read to its end.
func (m *memory) progressed(e *extent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiters > 0 {
		m.patience.paid(e.file.extent)
	}
}

// evict queues an extent to be flushed and freed. It needs m.mu.
func (m *memory) evict(e *extent) {
	if leaving, holds := m.holders[e]; leaving || !holds {
		return
	}
	m.holders[e] = true
	m.queue = append(m.queue, e)
	m.evicting++
	if m.workers < flushesAtOnce && m.node.spawn(m.work) {
		m.workers++
	}
}

// work evicts the queued extents, a file's lowest first.
func (m *memory) work() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(m.queue) > 0 {
		first := 0
		for i, e := range m.queue {
			if e.file == m.queue[first].file && e.index < m.queue[first].index {
				first = i
			}
		}
		e := m.queue[first]
		m.queue = append(m.queue[:first], m.queue[first+1:]...)
		if m.holders[e] {
			m.mu.Unlock()
			e.evict()
			m.mu.Lock()
		}
		m.evicting--
		m.wake()
	}
	m.workers--
}

func (m *memory) sweepLater() { time.AfterFunc(sweepEvery, m.sweep) }

// sweep gives back what has not been used for a while. It stops when nothing is left to give.
func (m *memory) sweep() {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for e := range m.holders {
		if age := now.Sub(time.Unix(0, e.used.Load())); age > dirtyAge || age > cleanAge && !e.dirty.Load() {
			m.evict(e)
		}
	}
	if now.Sub(m.taken) > sweepEvery {
		m.unmap(0)
	}
	if m.sweeping = m.mapped > 0; m.sweeping {
		m.sweepLater()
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
