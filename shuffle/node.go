// Package shuffle is the job-wide file. It sends each byte to the one node that owns its extent, and
// the owner flushes whole extents to the backing file.
//
// A node plays three parts for a file:
//
//   - As an opener it holds handles, cuts reads and writes into fragments and sends them to their
//     owners: handle.go, write.go, batch.go, read.go, prefetch.go.
//   - As an owner it buffers, flushes and loads extents within a fixed budget: owner.go, extent.go,
//     flush.go, load.go, memory.go, evict.go.
//   - As the home it keeps the file's record (size, members, first error) and leads whatever involves
//     every member: record.go, home_*.go. An ordinary read or write does not pass through the home.
//
// Three rules keep it free of deadlock. A flush waits for no peer, except for the keeper of a
// descriptor, on a lane of its own. Nobody waits for memory while holding an extent. A call made
// inside a file's gate never takes the record's shape lock, since a truncate holds that lock while it
// waits for the gates.
package shuffle

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire"
)

// Config describes one node of a job.
type Config struct {
	Node, Nodes    int
	Wire           *wire.Endpoint
	Backing        *backing.Dir
	Journal        Journal // may be nil
	Memory, Extent int64
	Session        bool // --consistency session
	Background     bool // --drain background
	Log            zerolog.Logger
}

// Journal keeps, for after a crash, which files may be incomplete. A file's home calls it; and a
// writer calls Fail if the home is dead.
type Journal interface {
	// Begin precedes a file's first write after each sync. It comes again if the path changes.
	Begin(id uint64, path string, ino uint64) error
	// End says that all that was written is durable.
	End(id uint64) error
	Fail(id uint64, path string, ino uint64, cause string) error
	// Interrupt says that a writer was stopped before it closed the file.
	Interrupt(id uint64, path string, ino uint64) error
	// Emptied says that nothing is left of the file's earlier contents.
	Emptied(ino uint64) error
}

// Node is one daemon's share of the job's files. It is safe for concurrent use.
type Node struct {
	cfg     Config
	shares  shares
	memory  *memory
	cache   *cache
	homes   homes
	batches *stock // for small writes on their way out
	windows *stock // for small reads fetched ahead
	scratch *stock // for filling holes

	parked     atomic.Int64 // bytes received and waiting for memory
	remembered atomic.Int64 // strides in all files' histories
	inUse      atomic.Int64 // files with a handle
	relieving  sync.Mutex
	handles    atomic.Uint32
	stage      atomic.Int32
	sentTo     []atomic.Int64
	tasks      sync.WaitGroup
	dirRenamed atomic.Pointer[func(from, to string, flags uint)]
	complete   atomic.Bool // Finish has returned, so a peer that goes takes nothing with it

	mu          sync.Mutex
	closed      bool
	files       map[uint64]*file        // by id
	descriptors map[uint64]*descriptors // by inode number
	lingering   int                     // files without a handle that the last relief could not retire
	failures    map[string][]Failure    // by path
	past        Counters                // of files no longer in use
	large       []FileStats
}

// New starts a node and registers its methods with the wire.
func New(cfg Config) (*Node, error) {
	if err := CheckBudget(cfg.Memory, cfg.Extent); err != nil {
		return nil, err
	}
	s := divide(cfg.Memory)
	n := &Node{
		cfg: cfg, shares: s,
		batches: newStock(s.chunks, s.chunk), windows: newStock(s.chunks, s.chunk), scratch: newStock(scratchChunks, s.chunk),
		sentTo: make([]atomic.Int64, cfg.Nodes),
		files:  map[uint64]*file{}, descriptors: map[uint64]*descriptors{}, failures: map[string][]Failure{},
	}
	n.memory = newMemory(n, s.extents)
	n.homes.init()
	var err error
	if n.cache, err = newCache(s.extents/4, cfg.Extent); err != nil {
		return nil, err
	}
	n.serve()
	cfg.Wire.OnDead(n.peerDied)
	return n, nil
}

// Close frees the node's memory and descriptors. What Finish has not stored is lost. Close the wire
// first, so that nothing waits for a peer.
func (n *Node) Close() error {
	n.stage.Store(finished)
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.tasks.Wait()
	var errs []error
	for _, f := range n.allFiles() {
		f.thaw()
		errs = append(errs, f.forget())
	}
	n.cache.close()
	n.memory.freeSpares()
	return errors.Join(errs...)
}

// spawn runs a task that Close waits for. It reports false if the node is closed.
func (n *Node) spawn(task func()) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.closed {
		n.tasks.Go(task)
	}
	return !n.closed
}

func (n *Node) allFiles() []*file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.files))
}

func (n *Node) everyone() []int {
	nodes := make([]int, n.cfg.Nodes)
	for i := range nodes {
		nodes[i] = i
	}
	return nodes
}

const (
	peersAtOnce = 256
	filesAtOnce = 16
)

// each calls do for every item, some at once, and returns the first error when all have ended.
func each[T any](items []T, atOnce int, do func(T) error) error {
	if len(items) == 1 {
		return do(items[0])
	}
	var g errgroup.Group
	g.SetLimit(atOnce)
	for _, item := range items {
		g.Go(func() error { return do(item) })
	}
	return g.Wait()
}
