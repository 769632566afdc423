package wire

import (
	"sync"
	"time"
)

// A tally is a WaitGroup that may be added to during a wait, and waited for with a limit.
type tally struct {
	mu    sync.Mutex
	n     int
	empty chan struct{}
}

func (t *tally) add(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.n += n; t.n == 0 && t.empty != nil {
		close(t.empty)
		t.empty = nil
	}
}

func (t *tally) run(f func()) {
	t.add(1)
	go func() {
		defer t.add(-1)
		f()
	}()
}

func (t *tally) zero() <-chan struct{} {
	defer t.add(0)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.empty == nil {
		t.empty = make(chan struct{})
	}
	return t.empty
}

func (t *tally) waitAtMost(d time.Duration) {
	select {
	case <-t.zero():
	case <-time.After(d):
	}
}
