// Package coalesce lets many callers share one run of a costly operation, such as a stat or a sync.
//
// It differs from singleflight in which run a caller shares: always one that began after it called. A
// run that was already under way could miss a change that the caller knows of.
package coalesce

import "sync"

// A Group coalesces the calls that have the same key. The zero value is ready for use.
type Group[K comparable, V any] struct {
	mu     sync.Mutex
	latest map[K]*run[V]
}

type run[V any] struct {
	begun bool // guarded by Group.mu
	done  chan struct{}
	value V
	err   error
}

// Do returns the result of a run of f, or of another caller's f, that began after Do was called. Runs
// with the same key never overlap.
func (g *Group[K, V]) Do(key K, f func() (V, error)) (V, error) {
	g.mu.Lock()
	previous := g.latest[key]
	if previous != nil && !previous.begun {
		g.mu.Unlock()
		<-previous.done
		return previous.value, previous.err
	}
	if g.latest == nil {
		g.latest = map[K]*run[V]{}
	}
	r := &run[V]{done: make(chan struct{})}
	g.latest[key] = r
	if previous != nil {
		g.mu.Unlock()
		<-previous.done
		g.mu.Lock()
	}
	r.begun = true
	g.mu.Unlock()

	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.latest[key] == r {
			delete(g.latest, key)
		}
		close(r.done)
	}()
	r.value, r.err = f()
	return r.value, r.err
}
