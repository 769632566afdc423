package daemon

import (
	"maps"
	"slices"
	"sync"
)

// addressBook collects the daemons' addresses on node 0. Each daemon makes one call, which returns when all have.
type addressBook struct {
	closed chan struct{}

	mu      sync.Mutex
	addrs   []string
	missing map[int]bool
	err     error
}

func newAddressBook(nodes int) *addressBook {
	r := &addressBook{closed: make(chan struct{}), addrs: make([]string, nodes), missing: map[int]bool{}}
	for node := range nodes {
		r.missing[node] = true
	}
	return r
}

func (r *addressBook) enter(node int, addr string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.missing[node] && r.err == nil {
		r.addrs[node] = addr
		if delete(r.missing, node); len(r.missing) == 0 {
			close(r.closed)
		}
	}
}

// abandon fails the calls that wait. It has no effect once every daemon has come.
func (r *addressBook) abandon(why func(missing []int) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.missing) > 0 && r.err == nil {
		r.err = why(slices.Sorted(maps.Keys(r.missing)))
		close(r.closed)
	}
}

func (r *addressBook) wait() ([]string, error) {
	<-r.closed
	return r.addrs, r.err
}

func (r *addressBook) awaited() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Keys(r.missing))
}
