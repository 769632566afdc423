package daemon

import "sync"

// An event happens once, and carries a value to all who wait for it.
type event[T any] struct {
	made, fired sync.Once
	ch          chan struct{}
	value       T
}

func (e *event[T]) done() <-chan struct{} {
	e.made.Do(func() { e.ch = make(chan struct{}) })
	return e.ch
}

func (e *event[T]) fire(value T) {
	e.done()
	e.fired.Do(func() { e.value = value; close(e.ch) })
}

func (e *event[T]) wait() T {
	<-e.done()
	return e.value
}

func (e *event[T]) happened() bool {
	select {
	case <-e.done():
		return true
	default:
		return false
	}
}
