package shuffle

import "time"

const (
	burstPause = 100 * time.Millisecond // without a new buffer for this long, a burst is over

	sweepEvery = time.Second
	cleanAge   = 3 * time.Second
	dirtyAge   = 30 * time.Second // as in the kernel's page cache
)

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
		if m.mayPutOff() {
			m.mu.Unlock()
			time.Sleep(burstPause / 2)
			m.mu.Lock()
			continue
		}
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

// mayPutOff reports whether flushes should leave the processors and the network to writers. Under
// --drain background the application goes on as soon as its burst is in memory.
func (m *memory) mayPutOff() bool {
	return m.node.cfg.Background && m.waiters == 0 && m.held < m.limit/2 && time.Since(m.taken) < burstPause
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
