package daemon

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// A joinRequest is what a daemon tells node 0 of itself.
type joinRequest struct {
	Addr       string
	Host       string
	MountTable string // tells one machine's or container's mounts from another's
	Mountpoint string
	Objection  string // why the job must not start, if this daemon knows a reason
}

// addressBook counts on node 0 the daemons that have given their addresses. Each daemon makes one call, which returns when all have.
type addressBook struct {
	closed chan struct{}

	mu        sync.Mutex
	missing   map[int]bool
	err       error
	mounts    map[[2]string]int // the node of each mount table and mount point
	objection error             // the first; it is held back until all have come, so that all hear it
}

func newAddressBook(nodes int) *addressBook {
	r := &addressBook{closed: make(chan struct{}), missing: map[int]bool{}, mounts: map[[2]string]int{}}
	for node := range nodes {
		r.missing[node] = true
	}
	return r
}

func (r *addressBook) enter(node int, req joinRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.missing[node] || r.err != nil {
		return
	}
	mount := [2]string{req.MountTable, req.Mountpoint}
	if other, taken := r.mounts[mount]; taken {
		req.Objection = fmt.Sprintf("nodes %d and %d would both mount at %s on %s, and some other host would have no mount; "+
			"have the launcher start one daemon on each host, or put {node} in the mount point", min(node, other), max(node, other), req.Mountpoint, req.Host)
	}
	r.mounts[mount] = node
	if req.Objection != "" && r.objection == nil {
		r.objection = errors.New(req.Objection)
	}
	if delete(r.missing, node); len(r.missing) == 0 {
		r.err = r.objection
		close(r.closed)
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

func (r *addressBook) wait() error {
	<-r.closed
	return r.err
}

func (r *addressBook) awaited() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Keys(r.missing))
}
