package owner

import (
	"slices"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
)

const (
	burstPause = 100 * time.Millisecond // without a new buffer for this long, a burst is over

	sweepEvery  = time.Second
	expectedAge = 3 * time.Second  // after this, the other readers of an extent are not coming soon
	dirtyAge    = 30 * time.Second // as in the kernel's page cache
)

// makeRoom has an extent evicted if that is due, and returns how long to wait before looking again. A
// waiter that began at some time has earned some more patience. It needs m.mu.
func (m *memory) makeRoom(began time.Time, earned time.Duration) time.Duration {
	if m.evicting >= len(m.waiters) {
		return maxPatience
	}
	var oldest, fullest *extent
	for e, leaving := range m.holders {
		switch {
		case leaving:
		case e.use.Load() == idle:
			if oldest == nil || e.lastUsed.Load() < oldest.lastUsed.Load() {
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
	if fullest == nil || m.evicting > 0 && patience > 0 {
		return maxPatience
	}
	if patience > 0 {
		if left := max(patience+earned-time.Since(began), patience-time.Since(m.released)); left > 0 {
			return left
		}
	}
	m.patience.wasted()
	m.evict(fullest)
	return 0
}

// completed has a full extent flushed. A late one is the rest of an extent that was flushed too early.
func (m *memory) completed(e *extent, late bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.waiters) > 0 || late {
		m.patience.paid(e.cost)
	}
	m.evict(e)
}

// finished notes that an extent was read to its end.
func (m *memory) finished(e *extent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.waiters) > 0 {
		m.patience.paid(e.cost)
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
	if m.workers < flushesAtOnce && m.flushers.Go(m.work) {
		m.workers++
	}
}

// work evicts the queued extents.
func (m *memory) work() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(m.queue) > 0 {
		// While memory lasts, flushes leave the processors and the network to the burst.
		if m.inBurst() && len(m.waiters) == 0 && m.held < m.cfg.Memory/2 {
			m.mu.Unlock()
			time.Sleep(burstPause / 2)
			m.mu.Lock()
			continue
		}
		first := lowest(m.queue, func(e *extent) *extent { return e })
		e, short, burst := m.queue[first], len(m.waiters) > 0, m.inBurst()
		if m.queue = slices.Delete(m.queue, first, first+1); m.holders[e] {
			m.mu.Unlock()
			e.evict(short, burst)
			m.mu.Lock()
		}
		m.evicting--
		m.wakeLocked()
	}
	m.workers--
}

// inBurst reports whether writes are coming in under --drain background, where the application goes on as
// soon as its last one has returned.
func (m *memory) inBurst() bool {
	return m.cfg.Background && (len(m.waiters) > 0 || time.Since(m.taken) < burstPause)
}

// dirtied makes sure of a sweep, for an extent that was only cached until now.
func (m *memory) dirtied() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sweepLater()
}

// sweepLater needs m.mu.
func (m *memory) sweepLater() {
	if m.sweeper == nil {
		m.sweeper = time.AfterFunc(sweepEvery, m.sweep)
	}
}

// sweep flushes what has been dirty for long, and offers the spare buffers to the system. They stay
// mapped, so the next burst finds them ready unless something else has needed the memory. It stops when
// only cached extents are left.
func (m *memory) sweep() {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, again := time.Now(), false
	for e := range m.holders {
		age := now.Sub(time.Unix(0, e.lastUsed.Load()))
		if age > expectedAge {
			e.use.CompareAndSwap(expected, idle)
		}
		if age > dirtyAge && e.use.Load() == dirty {
			m.evict(e)
		}
		again = again || e.use.Load() != idle
	}
	if now.Sub(m.taken) > sweepEvery {
		for size, spares := range m.spares {
			for _, b := range spares {
				if b.Offer() {
					m.offered += buffer.Cost(size)
				}
			}
		}
	}
	if m.sweeper = nil; again || m.mapped > m.held+m.offered {
		m.sweepLater()
	}
}
