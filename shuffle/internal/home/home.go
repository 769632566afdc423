// Package home keeps the records of the files whose home is this node. A record holds a file's size,
// its members, its state and its first error, and leads whatever involves every member: drains, syncs,
// truncates and appends. An ordinary read or write does not pass through it. docs/architecture.md draws
// the states.
//
// Locks are taken in this order: Record.shape, Record.journaling, Record.mu, Home.mu. The last two are
// never held across a call. A truncate holds Record.shape while it waits for the members' reads and
// writes to end, so no call that is made during a read or write may take that lock: Attach, Activate,
// Size, the appends and Fail do not.
package home

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Members is how a home reaches the members of its files. A call fails if its node is dead.
type Members interface {
	// Notify tells a member the latest.
	Notify(node int, i proto.Info) error
	// Changed is Notify for a watcher. It returns once the member has brought its copies up to date.
	Changed(node int, i proto.Info) error
	// Freeze waits for the member's reads and writes to end, and holds back new ones until Thaw.
	Freeze(node int, i proto.Info) (proto.Progress, error)
	Thaw(node int, i proto.Info) error
	// Collect has the member deliver its batches, after giving its writers some time to finish.
	Collect(node int, id proto.ID, patience time.Duration) (proto.Progress, error)
	// End asks how far the writes reach that the member has made or applied. One that has not written
	// since it was last asked pauses.
	End(node int, id proto.ID) (proto.Progress, error)
	// Drain has owners flush all that they hold, and sync if durable. The first of them leads the rest.
	Drain(owners []int, id proto.ID, durable bool) error
	// Trim readies an owner for a new epoch: it flushes what lies below size, and holds nothing afterwards.
	// If it is detached, it will attach again before it takes another read or write.
	Trim(node int, id proto.ID, size int64) (detached bool, err error)
	// Alter changes or just measures the backing file, through the member's descriptor.
	Alter(node int, c proto.Change) (proto.Measure, error)
	// Forget ends the record on a member.
	Forget(node int, id proto.ID) error
}

// Journal keeps, for after a crash, which files may be incomplete.
type Journal interface {
	// Begin precedes the first change to a file. It comes again if the path changes.
	Begin(id uint64, path string, ino uint64) error
	// End says that the file's writers have closed it, and that all they wrote is durable.
	End(id uint64) error
	Fail(id uint64, path string, ino uint64, cause string) error
	// Interrupt says that a writer was stopped before it closed the file, or only that a signal may stop it.
	Interrupt(id uint64, path string, ino uint64, stopped bool) error
	// Emptied says that nothing is left of the file's earlier contents.
	Emptied(ino uint64) error
	// Damaged reports whether a file is recorded as interrupted, or was left damaged by an older job.
	Damaged(ino uint64) bool
}

// NoJournal keeps nothing.
type NoJournal struct{}

func (NoJournal) Begin(uint64, string, uint64) error           { return nil }
func (NoJournal) End(uint64) error                             { return nil }
func (NoJournal) Fail(uint64, string, uint64, string) error    { return nil }
func (NoJournal) Interrupt(uint64, string, uint64, bool) error { return nil }
func (NoJournal) Damaged(uint64) bool                          { return false }
func (NoJournal) Emptied(uint64) error                         { return nil }

// Config describes one node's home.
type Config struct {
	Node, Nodes int
	Members     Members
	Journal     Journal
	Tasks       *parallel.Tasks
	// Lost reports a file that has failed, and records it in the journal if it may be incomplete.
	Lost func(i *proto.Info, incomplete bool)
}

// Home is safe for concurrent use.
type Home struct {
	cfg     Config
	tidying chan struct{} // bounds the syncs that nobody waits for
	ending  atomic.Bool   // the job is ending, so writers that have not closed never will

	mu      sync.Mutex
	byID    map[proto.ID]*Record
	byInode map[uint64]*Record
	issued  uint64
	clock   uint64      // ticks whenever a backing file has changed
	changed [251]uint64 // by inode number: the clock at a backing file's last change
	moved   [251]uint64 // and at the last rename or unlink that may have concerned it
}

// New returns a home with no records.
func New(cfg Config) *Home {
	return &Home{cfg: cfg, byID: map[proto.ID]*Record{}, byInode: map[uint64]*Record{}, tidying: make(chan struct{}, parallel.Files/2)}
}

// Record finds a record by its id.
func (h *Home) Record(id proto.ID) (*Record, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r := h.byID[id]; r != nil {
		return r, nil
	}
	return nil, proto.ErrRetired
}

// Len returns the number of records.
func (h *Home) Len() int { return len(h.all()) }

func (h *Home) ofInode(ino uint64) *Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.byInode[ino]
}

func (h *Home) all() []*Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.byID))
}

// noteChange follows each change to a backing file.
func (h *Home) noteChange(ino uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	h.changed[ino%uint64(len(h.changed))] = h.clock
}

// readClock returns the clock now, and a reading since which the backing file has not changed.
func (h *Home) readClock(ino uint64) (now, changed uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.clock, h.changed[ino%uint64(len(h.changed))]
}

// MemberDied fails the files that needed a node, and forgets its opens.
func (h *Home) MemberDied(node int, cause *proto.Fault) {
	_ = parallel.Each(h.all(), parallel.Files, func(r *Record) error { r.memberDied(node, cause); return nil })
}

// Finish syncs every file, for when all nodes have stopped writing. Errors stick to their files.
func (h *Home) Finish() {
	h.ending.Store(true)
	_ = parallel.Each(h.all(), parallel.Files, func(r *Record) error {
		_, _ = r.Store(true), r.endIfSynced()
		r.Retire()
		return nil
	})
}
