// Package parallel runs work on several goroutines, and waits for it.
package parallel

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// How many calls are made at once to other nodes, and for different files.
const (
	Peers = 256
	Files = 16
)

// Each calls do for every item, up to limit at once, and returns the first error when all have ended.
func Each[T any](items []T, limit int, do func(T) error) error {
	if len(items) == 1 {
		return do(items[0])
	}
	var g errgroup.Group
	g.SetLimit(limit)
	for _, item := range items {
		g.Go(func() error { return do(item) })
	}
	return g.Wait()
}

// Tasks owns background goroutines. The zero value is ready for use.
type Tasks struct {
	mu      sync.Mutex
	closed  bool
	running sync.WaitGroup
}

// Go starts a task. After Close it does nothing, and returns false.
func (t *Tasks) Go(task func()) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closed {
		t.running.Go(task)
	}
	return !t.closed
}

// Close waits for the tasks that have started.
func (t *Tasks) Close() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.running.Wait()
}

// Raise sets v to a value, unless another goroutine has set it higher.
func Raise(v *atomic.Int64, to int64) {
	for old := v.Load(); old < to && !v.CompareAndSwap(old, to); {
		old = v.Load()
	}
}
