// Package meter counts one node's work on one file.
package meter

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
)

// Activity says where some time went.
type Activity int

// The activities.
const (
	Untimed Activity = iota
	Busy
	Exchanging
	WaitingForMemory
	InBacking
)

// Meter is safe for concurrent use. The zero value is ready for use.
type Meter struct {
	mu          sync.Mutex
	total       counters.Counters
	first, last time.Time
}

// Add counts something that has just ended.
func (m *Meter) Add(c counters.Counters, began time.Time, a Activity) {
	now := time.Now()
	switch took := now.Sub(began); a {
	case Busy:
		c.Busy = took
	case Exchanging:
		c.Exchange = took
	case WaitingForMemory:
		c.MemoryWait = took
	case InBacking:
		c.Backing = took
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.total.Add(c)
	if m.first.IsZero() {
		m.first = began
	}
	if c.WritesIn+c.WritesOut+c.Reads > 0 { // a sync may come long after
		m.last = now
	}
}

// Read returns the totals, and the times of the first and the last read or write.
func (m *Meter) Read() (total counters.Counters, first, last time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.total, m.first, m.last
}
