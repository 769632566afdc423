// Package owner holds the extents that one node owns: it applies fragments to them, flushes them when
// they are full, loads them for readers and keeps them cached, all within a fixed budget of memory.
// What does not fit may wait in a spill file.
//
// Locks are taken in this order: File.loading, File.draining, extent.mu, Owner.mu, then any one of claims.mu,
// table.mu and memory.mu. Nobody waits for memory, or for a recall, while holding an extent. A flush
// waits for no peer but the keeper.
package owner

import (
	"sync"
	"sync/atomic"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/spill"
)

// Storage is an owner's way to the backing file.
type Storage interface {
	ReadAt(p []byte, off int64) (int, error)
	WriteAt(p []byte, off int64, direct bool) (int, error)
	// Commit makes what was written visible to other nodes, and durable if asked.
	Commit(sync bool) error
}

// Record is what an owner needs of the job's view of a file.
type Record interface {
	Info() *proto.Info
	// Err returns the error that has stuck to the file. Fail makes one stick, and returns the first that did.
	Err() error
	Fail(error) error
	// Recall returns when a node has given up a claim, and has delivered what it wrote under it.
	Recall(node int, serial uint64) error
}

// Config describes one node's owner.
type Config struct {
	Node       int
	Memory     int64       // for extents
	Scratch    int         // the size of a piece of scratch memory
	Strides    int64       // how many strides all claims together may hold
	Background bool        // --drain background
	Spill      *spill.File // may be nil
	Tasks      *parallel.Tasks
}

// Owner is what a node's files share.
type Owner struct {
	cfg     Config
	memory  *memory
	scratch chan []byte // for filling holes
	claimed atomic.Int64

	mu    sync.Mutex
	cache map[version]*table // the extents of files that nobody has open
}

// ScratchPieces is how many pieces of scratch memory an owner has.
const ScratchPieces = 2

// New returns an owner that holds nothing.
func New(cfg Config) *Owner {
	o := &Owner{cfg: cfg, memory: newMemory(cfg), scratch: make(chan []byte, ScratchPieces), cache: map[version]*table{}}
	for range ScratchPieces {
		o.scratch <- nil
	}
	return o
}

// Prepare touches the first buffers while the application is still starting. They are offered to the system,
// like any that is idle. A job's first burst is often a restart, which takes all the buffers that it can.
func (o *Owner) Prepare(extent int, most int64) {
	for o.memory.addSpare(extent, min(o.cfg.Memory/8, most)) {
	}
}

// MemoryUsed returns the bytes that extents take.
func (o *Owner) MemoryUsed() int64 { return o.memory.used() }

// Close frees the cache and the spare buffers. Every File must have been forgotten.
func (o *Owner) Close() {
	o.memory.flushers.Close()
	for _, e := range o.memory.extents() {
		e.discard()
	}
	o.memory.close()
}

// File is the owner's share of one record.
type File struct {
	owner   *Owner
	record  Record
	storage Storage
	meter   *meter.Meter
	extent  int64
	claims  claims

	table    atomic.Pointer[table] // of this epoch; nil until it is needed
	modified atomic.Int64
	// Past flushedTo and the epoch's first size, the backing file has nothing of this owner's. It outlives
	// the table, since no new epoch follows a Trim for a change that the backing then refuses.
	flushedTo atomic.Int64

	loading   sync.RWMutex // shared by loads ahead, for which nobody waits
	forgotten bool
	draining  sync.Mutex
}

// NewFile returns a File that holds nothing. The home must know of it before it is read or written.
func (o *Owner) NewFile(r Record, s Storage, m *meter.Meter) *File {
	return &File{owner: o, record: r, storage: s, meter: m, extent: r.Info().Placement.Extent}
}

// Progress returns how far the writes reach that this owner has had.
func (f *File) Progress() (p proto.Progress) {
	if t := f.table.Load(); t != nil {
		p = proto.Progress{Epoch: t.epoch, Size: t.end.Load(), Modified: f.modified.Load()}
	}
	return p
}

// Trim readies the owner for a new epoch. What lies below size is flushed, and no flush can land later.
// No read or write may be in progress.
func (f *File) Trim(size int64) error {
	f.loading.Lock()
	defer f.loading.Unlock()
	if size != proto.Unchanged {
		f.Discard(size)
	}
	err := f.Drain(false)
	if f.endEpoch(size == proto.Unchanged); size != proto.Unchanged {
		f.flushedTo.Store(min(f.flushedTo.Load(), size))
	}
	return err
}

// Forget ends the File. What is dirty is dropped, and what was only read stays in the cache.
func (f *File) Forget() {
	f.loading.Lock()
	defer f.loading.Unlock()
	f.forgotten = true
	f.endEpoch(f.record.Err() == nil)
	f.dropClaims(func(*claim) bool { return true })
}

// Discard frees the extents that start at or past an offset, without flushing them.
func (f *File) Discard(from int64) {
	for _, e := range f.table.Load().sorted() {
		if e.index*f.extent >= from {
			e.discard()
		}
	}
}

// Holds reports whether the file has an extent in memory.
func (f *File) Holds() bool { return len(f.table.Load().sorted()) > 0 }
