package shuffle

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
)

// file is this node's state for one record, as an opener and as an owner. It lasts until the home
// retires the record.
type file struct {
	node    *Node
	id      uint64
	extent  int64
	fds     *descriptors
	latest  atomic.Pointer[info]
	fault   atomic.Pointer[fault]
	size    atomic.Int64  // the file is at least this long
	freshAt atomic.Uint64 // the version for which the backing's cache was last dropped
	owned   owned
	tally   tally

	// gate is shared by every read and write that begins here. The home closes it to truncate.
	gate sync.RWMutex
	// talk keeps this node's reports to the home in order.
	talk sync.Mutex
	// sending keeps batches in order. It is held while one is on its way.
	sending sync.Mutex
	// ending is held while a session ends, so that a second close waits for the first.
	ending sync.Mutex

	orphaned sync.Once // records the file as incomplete, in place of a dead home

	mu        sync.Mutex
	frozen    bool // the home holds the gate
	forgotten bool
	handles   map[*Handle]struct{}
	dirty     int           // handles that wrote since their last flush
	cleaned   chan struct{} // closed when one is flushed; nil unless somebody waits
	writing   int           // calls in progress
	active    bool          // the home knows that this node may be writing
	announced bool          // the home knows that it has dirty handles
	modified  time.Time
	session   uint32
	unended   bool // something was written in this session
	batch     *batch
	inTransit int // batches taken and not yet delivered
}

func (f *file) info() *info { return f.latest.Load() }

func (n *Node) homeOfID(id uint64) int { return int(id % uint64(n.cfg.Nodes)) }

// homeOfInode spreads inode numbers, which often come at a fixed step, evenly over the nodes.
func (n *Node) homeOfInode(ino uint64) int {
	home, _ := bits.Mul64(ino*0x9E3779B97F4A7C15, uint64(n.cfg.Nodes))
	return int(home)
}

func (n *Node) file(id uint64) *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.files[id]
}

// learn takes in what a home said, and returns the file that it is about.
func (n *Node) learn(i info) (*file, error) {
	if !backing.Confined(i.Path) || i.Placement.Nodes != n.cfg.Nodes || i.Placement.Check() != nil {
		return nil, errMalformed
	}
	n.mu.Lock()
	f := n.files[i.ID]
	if f == nil {
		f = &file{node: n, id: i.ID, extent: i.Placement.Extent, fds: n.holdLocked(i.Ino), handles: map[*Handle]struct{}{}, session: 1}
		f.latest.Store(&i)
		f.owned.reset(i.Epoch)
		n.files[i.ID], f.fds.file = f, f
	}
	n.mu.Unlock()
	f.learn(i)
	return f, nil
}

func (f *file) learn(i info) {
	f.mu.Lock()
	if i.Epoch > f.info().Epoch {
		f.size.Store(0)
		f.owned.reset(i.Epoch)
	}
	if i.Epoch >= f.info().Epoch {
		raise(&f.size, i.Size)
	}
	if i.Version > f.info().Version {
		f.latest.Store(&i)
	}
	f.mu.Unlock()
	if i.Fault != nil && f.stick(i.Fault) {
		f.node.Report(i.label(), i.Fault)
	}
}

func raise(v *atomic.Int64, to int64) {
	for old := v.Load(); old < to && !v.CompareAndSwap(old, to); {
		old = v.Load()
	}
}

func (n *Node) notice(_ int, i info) (none, error) {
	f, err := n.learn(i)
	if err == nil && i.Unbatched && i.Fault == nil {
		err = f.deliver()
	}
	if err == nil && i.Unchecked {
		f.forgive(nil)
	}
	return none{}, err
}

// freeze waits for the reads and writes that began on this node, and holds back new ones until thaw.
func (n *Node) freeze(home int, i info) (progress, error) {
	f, err := n.learn(i)
	if err != nil {
		return progress{}, err
	}
	f.gate.Lock()
	f.mu.Lock()
	f.frozen = true
	f.mu.Unlock()
	if n.cfg.Wire.Dead(home) {
		f.thaw()
	}
	return f.collect(0)
}

func (f *file) thaw() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.frozen {
		f.frozen = false
		f.gate.Unlock()
	}
}

// unsynced reports whether this node has seen writes that it does not know to be durable.
func (f *file) unsynced() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.active || f.owned.unsynced.Load() || !f.info().Stored
}

// forget ends the file's life on this node.
func (f *file) forget() error {
	f.gate.Lock() // waits for read-ahead
	f.mu.Lock()
	again := f.forgotten
	f.forgotten = true
	f.mu.Unlock()
	f.gate.Unlock()
	if again {
		return nil
	}
	f.discard(0)
	f.forgive(nil)
	n := f.node
	n.mu.Lock()
	delete(n.files, f.id)
	if f.fds.file == f {
		f.fds.file = nil
	}
	n.remember(f.stats())
	n.mu.Unlock()

	f.owned.storing.Lock()
	defer f.owned.storing.Unlock()
	f.owned.closed = true
	err := n.drop(f.fds)
	if err != nil && f.owned.flushed.Load() {
		n.Report(f.info().label(), err)
		return err
	}
	return nil
}
