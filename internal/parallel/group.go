package parallel

import (
	"sync"
	"time"
)

// A Group, unlike a sync.WaitGroup, may be added to during a wait, and waited for with a limit.
type Group struct {
	mu    sync.Mutex
	n     int
	empty chan struct{}
}

// Add adds to the count.
func (g *Group) Add(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.n += n; g.n == 0 && g.empty != nil {
		close(g.empty)
		g.empty = nil
	}
}

// Go counts f while it runs.
func (g *Group) Go(f func()) {
	g.Add(1)
	go func() {
		defer g.Add(-1)
		f()
	}()
}

// Zero returns a channel that is closed when the count is next zero.
func (g *Group) Zero() <-chan struct{} {
	defer g.Add(0)
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.empty == nil {
		g.empty = make(chan struct{})
	}
	return g.empty
}

// WaitAtMost waits for that, or for d.
func (g *Group) WaitAtMost(d time.Duration) {
	select {
	case <-g.Zero():
	case <-time.After(d):
	}
}
