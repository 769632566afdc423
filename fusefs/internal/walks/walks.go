// Package walks recognises the lookups that continue one walk along a path.
//
// The kernel caches no names, so it looks up each element of a path in turn. Each lookup can build on the
// one before it, and need not check again that all the directories above it are not links.
package walks

import (
	"sync"
	"time"
)

// pause is the longest that a thread takes between two lookups of one walk, unless it is descheduled.
const pause = 20 * time.Millisecond

// Table holds where each thread's latest lookup led. Threads that collide in it lose only speed. The zero
// value is ready to use.
type Table struct{ slots [512]slot }

type slot struct {
	mu     sync.Mutex
	thread uint32
	dir    uint64
	when   time.Time
}

// Arrive notes that a thread's lookup has found a directory.
func (t *Table) Arrive(thread uint32, dir uint64) {
	s := &t.slots[int(thread)%len(t.slots)]
	s.mu.Lock()
	defer s.mu.Unlock()
	s.thread, s.dir, s.when = thread, dir, time.Now()
}

// Leave reports whether the thread has just arrived at this directory. It does so once for each arrival.
func (t *Table) Leave(thread uint32, dir uint64) bool {
	s := &t.slots[int(thread)%len(t.slots)]
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.thread != thread || s.dir != dir {
		return false
	}
	s.dir = 0
	return time.Since(s.when) < pause
}
