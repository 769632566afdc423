package shuffle

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
)

const (
	// A node keeps the figures of its latest maxLarge files that were at least largeFile long.
	largeFile = 1 << 20
	maxLarge  = 256
	// maxListed keeps a snapshot within one message. A file takes its path and up to listedCost bytes.
	maxListed  = wire.MaxHead / 2
	listedCost = 400
)

// activity says where some time went.
type activity int

const (
	untimed activity = iota
	busy
	exchanging
	waitingForMemory
	inBacking
)

// tally counts one node's work on one file.
type tally struct {
	sent atomic.Int64

	mu          sync.Mutex
	counters    Counters
	first, last time.Time
}

// add counts something that has just ended.
func (t *tally) add(c Counters, began time.Time, a activity) {
	now := time.Now()
	switch took := now.Sub(began); a {
	case busy:
		c.Busy = took
	case exchanging:
		c.Exchange = took
	case waitingForMemory:
		c.MemoryWait = took
	case inBacking:
		c.Backing = took
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counters.Add(c)
	if t.first.IsZero() {
		t.first = began
	}
	if c.WritesIn+c.WritesOut+c.Reads > 0 { // a sync may come long after
		t.last = now
	}
}

func (t *tally) loads() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counters.Loads
}

func (f *file) stats() FileStats {
	t := &f.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	s := FileStats{ID: f.id, Path: f.info().label(), Size: max(f.size.Load(), f.owned.high.Load()), First: t.first, Last: t.last, Counters: t.counters}
	s.BytesSent = t.sent.Load()
	return s
}

// remember keeps the figures of a file that is no longer in use. It needs n.mu.
func (n *Node) remember(s FileStats) {
	n.past.Add(s.Counters)
	if s.Size >= largeFile && s.Counters != (Counters{}) {
		n.large = append(n.large[max(len(n.large)+1-maxLarge, 0):], s)
	}
}

// Stats returns a snapshot of the node.
func (n *Node) Stats() Stats {
	s := Stats{Memory: n.cfg.Memory, MemoryUsed: n.memory.used(), OpenFiles: int(n.inUse.Load()), SentTo: map[int]int64{}}
	n.mu.Lock()
	s.Total, s.Files = n.past, slices.Clone(n.large)
	for _, f := range n.files {
		s.Files = append(s.Files, f.stats())
		s.Total.Add(s.Files[len(s.Files)-1].Counters)
	}
	n.mu.Unlock()
	slices.SortFunc(s.Files, func(a, b FileStats) int { return cmp.Or(a.First.Compare(b.First), cmp.Compare(a.ID, b.ID)) })
	room := maxListed
	for i, f := range slices.Backward(s.Files) {
		if room -= listedCost + len(f.Path); room < 0 {
			s.Files = s.Files[i+1:]
			break
		}
	}
	for node := range n.sentTo {
		if sent := n.sentTo[node].Load(); sent > 0 {
			s.SentTo[node] = sent
		}
	}
	return s
}
