package owner

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/buffer"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// wait says how long a caller may wait for a buffer.
type wait int

const (
	ifPlenty   wait = iota // only while that leaves room for others
	forFlushes             // only for memory that will come free whatever other senders do
	patiently              // until it has one
)

const (
	// Once shortQueue extents are on their way out, a new buffer is mapped only after reusesPerNew reuses.
	shortQueue   = 2
	reusesPerNew = 16
)

// request is for a buffer.
type request struct {
	extent *extent
	size   int
	meter  *meter.Meter
}

type waiter struct {
	request
	woken chan struct{}
}

// memory is the extents' share of the budget, and the queue of extents that are to give theirs up.
type memory struct {
	cfg      Config
	advanced atomic.Int64 // bytes that have brought extents nearer to being full, or read to their end
	// flushers outlast the node's other tasks, which may be waiting for the memory that they free.
	flushers parallel.Tasks

	mu       sync.Mutex
	mapped   int64
	held     int64 // of mapped, what is not spare
	offered  int64 // of the spares, what the system may take back
	spares   map[int][]*buffer.Buffer
	holders  map[*extent]bool // true for those that are queued or being evicted
	queue    []*extent
	evicting int // queued or being evicted
	workers  int
	reuses   int // since a buffer was last mapped
	waiters  []*waiter
	patience patience
	released time.Time // when a buffer was last given up
	taken    time.Time
	sweeper  *time.Timer // nil while there is nothing to sweep
}

func newMemory(cfg Config) *memory {
	return &memory{cfg: cfg, patience: newPatience(cfg.Memory), spares: map[int][]*buffer.Buffer{}, holders: map[*extent]bool{}}
}

// acquire returns a clean buffer, or nil if w does not allow the wait. The caller must hold no extent.
func (m *memory) acquire(r request, w wait) (b *buffer.Buffer, err error) {
	granted, cost := false, buffer.Cost(r.size)
	m.mu.Lock()
	if w == ifPlenty && !m.fits(4*cost+m.cfg.Memory/4) {
		m.mu.Unlock()
		return nil, nil
	}
	if len(m.waiters) == 0 {
		b, granted = m.take(r.size)
	}
	if !granted && (w == patiently || m.fits(int64(len(m.waiters)+1)*cost)) {
		b, granted = m.await(r), true
	}
	m.mu.Unlock()
	if b != nil || !granted {
		return b, nil
	}
	if b, err = buffer.New(r.size); err != nil {
		m.mu.Lock()
		m.mapped, m.held = m.mapped-cost, m.held-cost
		m.mu.Unlock()
		m.wake()
	}
	return b, err
}

// fits reports whether n more bytes can be had from what is free, is being flushed or is only cached.
// It needs m.mu.
func (m *memory) fits(n int64) bool {
	n -= m.cfg.Memory - m.held
	for e, leaving := range m.holders {
		if n <= 0 {
			break
		}
		if leaving || e.use.Load() == idle {
			n -= e.cost
		}
	}
	return n <= 0
}

// servesAllSoon reports whether everybody who waits for a buffer will get one without an early flush.
func (m *memory) servesAllSoon() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	n := int64(0)
	for _, w := range m.waiters {
		n += buffer.Cost(w.size)
	}
	return m.fits(n)
}

// ample reports whether senders may stop asking for room before they send.
func (m *memory) ample() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.waiters) == 0 && m.fits(m.cfg.Memory/4)
}

// lowest returns which of some extents goes first: the lowest of the file that has waited longest. So
// ranks that lag behind are served before those that ran ahead, and a file is flushed in order.
func lowest[T any](queue []T, of func(T) *extent) int {
	first := 0
	for i := range queue {
		if e, f := of(queue[i]), of(queue[first]); e.table == f.table && e.index < f.index {
			first = i
		}
	}
	return first
}

func (m *memory) firstWaiter() int {
	return lowest(m.waiters, func(w *waiter) *extent { return w.extent })
}

// await is take for a caller that may wait. It needs m.mu, and releases it meanwhile.
func (m *memory) await(r request) *buffer.Buffer {
	w, began, advanced := &waiter{r, make(chan struct{}, 1)}, time.Now(), m.advanced.Load()
	defer r.meter.Add(counters.Counters{}, began, meter.WaitingForMemory)
	m.waiters = append(m.waiters, w)
	for {
		pause := maxPatience
		if i := m.firstWaiter(); m.waiters[i] == w {
			if b, granted := m.take(r.size); granted {
				m.waiters = slices.Delete(m.waiters, i, i+1)
				m.wakeLocked()
				return b
			}
			if m.held+buffer.Cost(r.size) > m.cfg.Memory {
				// The wait is not in vain while other senders are filling the extents that hold the memory.
				pause = m.makeRoom(began, timeToMove(m.advanced.Load()-advanced))
			}
		}
		m.mu.Unlock()
		select {
		case <-w.woken:
		case <-time.After(pause):
		}
		m.mu.Lock()
	}
}

// take grants a spare buffer, or else the room to map one. One buffer always fits, whatever its size.
func (m *memory) take(size int) (spare *buffer.Buffer, granted bool) {
	cost := buffer.Cost(size)
	switch spares := m.spares[size]; {
	case len(spares) > 0:
		spare, m.spares[size] = spares[len(spares)-1], spares[:len(spares)-1]
		if m.reuses++; spare.Reclaim() {
			m.offered -= cost
		}
	case m.held+cost > m.cfg.Memory && m.held > 0 || m.ratherReuse(size):
		return nil, false
	default:
		m.unmap(m.cfg.Memory - cost)
		m.mapped, m.reuses = m.mapped+cost, 0
	}
	m.held += cost
	m.taken = time.Now()
	m.sweepLater()
	return spare, true
}

// ratherReuse reports whether a caller should wait for a flush to free a buffer. The first touch of new
// memory costs more than the rest of a write, and a longer queue for the backing ends no sooner. So
// the queue grows slowly, unless the user has asked not to wait for the backing.
func (m *memory) ratherReuse(size int) bool {
	return m.evicting >= shortQueue && m.reuses < reusesPerNew && size >= proto.MaxPayload && !m.cfg.Background
}

// addSpare maps a buffer that nobody has asked for, and reports whether that kept within a limit.
func (m *memory) addSpare(size int, limit int64) bool {
	cost := buffer.Cost(size)
	m.mu.Lock()
	fits := m.mapped+cost <= limit
	m.mu.Unlock()
	if !fits {
		return false
	}
	b, err := buffer.New(size)
	if err != nil {
		return false
	}
	b.Offer()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spares[size] = append(m.spares[size], b)
	m.mapped, m.offered = m.mapped+cost, m.offered+cost
	m.unmap(m.cfg.Memory)
	return true
}

// unmap frees spare buffers until no more than that much is mapped. It needs m.mu.
func (m *memory) unmap(target int64) {
	for size, spares := range m.spares {
		for ; len(spares) > 0 && m.mapped > target; spares = spares[:len(spares)-1] {
			b := spares[len(spares)-1]
			if m.mapped -= buffer.Cost(size); b.Reclaim() {
				m.offered -= buffer.Cost(size)
			}
			b.Free()
		}
		m.spares[size] = spares
	}
}

// lend records that an extent has the buffer that it was granted.
func (m *memory) lend(e *extent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.holders[e], e.cost = false, buffer.Cost(len(e.buf.Data))
	m.wakeLocked()
}

func (m *memory) release(e *extent, b *buffer.Buffer) {
	b.Clean()
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.holders, e)
	m.spares[len(b.Data)] = append(m.spares[len(b.Data)], b)
	m.held -= e.cost
	m.released = time.Now()
	m.sweepLater()
	m.wakeLocked()
}

func (m *memory) wake() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.wakeLocked()
}

func (m *memory) wakeLocked() {
	if len(m.waiters) > 0 {
		select {
		case m.waiters[m.firstWaiter()].woken <- struct{}{}:
		default:
		}
	}
}

func (m *memory) extents() []*extent {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.holders))
}

func (m *memory) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unmap(0)
}

func (m *memory) used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.mapped - m.offered
}
