package mountctl

import (
	"maps"
	"slices"
	"sync"
)

// roster is node 0's list of the daemons that have come. Each makes one call, which returns when it is full.
type roster struct {
	closed chan struct{}

	mu      sync.Mutex
	addrs   []string
	missing map[int]bool
	err     error
}

func newRoster(nodes int) *roster {
	r := &roster{closed: make(chan struct{}), addrs: make([]string, nodes), missing: map[int]bool{}}
	for node := range nodes {
		r.missing[node] = true
	}
	return r
}

func (r *roster) enter(node int, addr string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.missing[node] && r.err == nil {
		r.addrs[node] = addr
		if delete(r.missing, node); len(r.missing) == 0 {
			close(r.closed)
		}
	}
}

// abandon has no effect on a roster that is full.
func (r *roster) abandon(why func(missing []int) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.missing) > 0 && r.err == nil {
		r.err = why(slices.Sorted(maps.Keys(r.missing)))
		close(r.closed)
	}
}

func (r *roster) wait() ([]string, error) {
	<-r.closed
	return r.addrs, r.err
}

func (r *roster) awaited() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Keys(r.missing))
}
