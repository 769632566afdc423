package fusefs

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/fusefs/internal/pages"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/layout"
)

const (
	// maxOpen is how many files and directories may be open on one node.
	maxOpen = 16384

	// spareHandles lets lexfs status and unmount reach a daemon that is at its limit.
	spareHandles = 64
)

// handle is an open file or directory. Duplicates of a descriptor share one.
type handle struct {
	fh      uint64
	flags   int
	header  *checkpoint.Header // nil unless the file is a checkpoint whose header may be written
	content content            // nil for a directory
	key     locks.Key
	inode   *inode

	direct bool        // opened with O_DIRECT
	cached atomic.Bool // reads a shuffled file through the page cache
	pages  *pages.Copy // nil unless it can read a shuffled file
	opened locks.Stamp // of a passthrough file that may be mapped for writing
	writes *previous.WriteCounter

	borrowed  sync.WaitGroup // calls on the inode that are using it
	admission admission

	view      atomic.Pointer[layout.View]
	writer    atomic.Uint32 // the thread that changed the file last, or 0
	unflushed atomic.Bool
	synced    atomic.Bool // it has had an fsync
	described atomic.Bool // the file has a description that a change at or past payload makes false
	payload   int64

	mu       sync.Mutex
	incoming []byte // the chunks so far of a view
	expected uint32
	listing  *listing
}

type inode = inodes.Inode[*handle]

func (h *handle) Key() locks.Key { return h.key }
func (h *handle) Writable() bool { return h.flags&unix.O_ACCMODE != unix.O_RDONLY }
func (h *handle) Cached() bool   { return h.cached.Load() }
func (h *handle) Lend()          { h.borrowed.Add(1) }

// giveBack ends a loan from the inode table, which may have had no handle to lend.
func (h *handle) giveBack() {
	if h != nil {
		h.borrowed.Done()
	}
}

// handles numbers the open handles. Reads and writes find theirs without a lock.
type handles struct {
	slots []atomic.Pointer[handle]

	mu   sync.Mutex
	free []uint64
	next uint64
}

// openLimit leaves half of the daemon's descriptors for peers and for the files that it owns extents of.
// Running out of those would lose data, where a refused open loses none.
func openLimit() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return maxOpen
	}
	return int(min(maxOpen, limit.Cur/2))
}

func newHandles(limit int) *handles {
	return &handles{slots: make([]atomic.Pointer[handle], limit+spareHandles)}
}

// reserve takes a number before anything is opened, so that a refused open creates and truncates nothing.
func (t *handles) reserve(k inodes.Kind) (uint64, error) {
	limit := len(t.slots)
	if k != inodes.Control {
		limit -= spareHandles
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if int(t.next)-len(t.free) >= limit {
		return 0, unix.ENFILE
	}
	if last := len(t.free) - 1; last >= 0 {
		fh := t.free[last]
		t.free = t.free[:last]
		return fh, nil
	}
	t.next++
	return t.next - 1, nil
}

func (t *handles) put(h *handle) { t.slots[h.fh].Store(h) }

func (t *handles) get(fh uint64) *handle { return t.slots[fh].Load() }

func (t *handles) drop(fh uint64) {
	t.slots[fh].Store(nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free = append(t.free, fh)
}
