package wire

import (
	"sync"
	"time"
)

// A waitGroup, unlike that of package sync, may be added to during a wait, and waited for with a limit.
type waitGroup struct {
	mu    sync.Mutex
	n     int
	empty chan struct{}
}

func (g *waitGroup) add(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.n += n; g.n == 0 && g.empty != nil {
		close(g.empty)
		g.empty = nil
	}
}

func (g *waitGroup) run(f func()) {
	g.add(1)
	go func() {
		defer g.add(-1)
		f()
	}()
}

func (g *waitGroup) zero() <-chan struct{} {
	defer g.add(0)
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.empty == nil {
		g.empty = make(chan struct{})
	}
	return g.empty
}

func (g *waitGroup) waitAtMost(d time.Duration) {
	select {
	case <-g.zero():
	case <-time.After(d):
	}
}
