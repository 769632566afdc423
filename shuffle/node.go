// Package shuffle is the job-wide file. It sends each byte to the one node that owns its extent, and
// the owner flushes whole extents to the backing file.
//
// A node plays three roles for a file, and this package joins them. It is itself the opener, which
// holds handles, cuts reads and writes into fragments and sends them. internal/owner holds extents,
// internal/home holds the file's record, and internal/proto is what the three say to each other.
// internal/storage reaches the backing file, and internal/names serves the calls that take a path.
//
// The life of a write is in write.go: the handle enters the file's gate and, the first time, has the home
// activate this node. The write is cut into fragments, and each owner is sent its share (internal/transfer).
// A write that nobody else can see too early waits in a batch instead (batch.go, claim.go). The owner
// reads the bytes from the connection into its extents, and flushes each when it is full. The last
// close has the home drain the rest (close.go).
//
// Locks are taken in this order: Descriptors.Opening, Handle.closing, file.gate, file.activating,
// outbox.mu or readAhead.mu, file.mu, Node.mu. The last two are never held across a call. A truncate
// waits for every gate, so a call made inside the gate must be one that package home allows there.
//
// Its constructor takes internal types, so nothing here is a promise to other programs.
package shuffle

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/budget"
	"github.com/lexfs/lexfs/shuffle/internal/home"
	"github.com/lexfs/lexfs/shuffle/internal/names"
	"github.com/lexfs/lexfs/shuffle/internal/owner"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/spill"
	"github.com/lexfs/lexfs/shuffle/internal/storage"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

// Config describes one node of a job.
type Config struct {
	Node, Nodes    int
	Wire           *wire.Endpoint
	Backing        *backing.Dir
	Journal        home.Journal // may be nil
	Memory, Extent int64
	Background     bool   // --drain background
	Spill          string // --spill, or empty
	Log            zerolog.Logger
	// OnFailure, if set, is told of each failure that this node learns of. It must not block.
	OnFailure func(counters.Failure)
}

// ReceiveShare returns how much of the budget is the wire's, for its scratch buffers.
func ReceiveShare(memory int64) int64 { return budget.Receive(memory) }

// CheckBudget refuses a memory budget and an extent size that cannot work together.
func CheckBudget(memory, extent int64) error { return budget.Check(memory, extent) }

// Node is one daemon's share of the job's files. It is safe for concurrent use.
type Node struct {
	*names.Names

	cfg     Config
	shares  budget.Shares
	home    *home.Home
	owner   *owner.Owner
	storage *storage.Table
	sender  *transfer.Sender
	spill   *spill.File
	tasks   parallel.Tasks
	batches *budget.Stock // for writes on their way out
	windows *budget.Stock // for reads fetched ahead

	stage     atomic.Int32
	inUse     atomic.Int64  // files with a handle
	serials   atomic.Uint64 // for handles and claims
	attaching coalesce.Group[proto.ID, *file]
	retiring  sync.Mutex
	changed   atomic.Pointer[func(ino uint64)]

	mu        sync.Mutex
	files     map[proto.ID]*file
	byInode   map[uint64]*file
	lingering int                           // files without a handle that could not be retired when last tried
	failures  map[string][]counters.Failure // by path
	past      counters.Counters             // of files no longer in use
	large     []counters.FileStats
}

// New starts a node and registers its methods with the wire.
func New(cfg Config) (*Node, error) {
	if err := CheckBudget(cfg.Memory, cfg.Extent); err != nil {
		return nil, err
	}
	if cfg.Journal == nil {
		cfg.Journal = home.NoJournal{}
	}
	s := budget.Divide(cfg.Memory)
	n := &Node{
		cfg: cfg, shares: s, storage: storage.NewTable(cfg.Backing, cfg.Wire), batches: budget.NewStock(s.Batches), windows: budget.NewStock(s.Batches),
		sender: transfer.NewSender(cfg.Wire, cfg.Node, cfg.Nodes),
		files:  map[proto.ID]*file{}, byInode: map[uint64]*file{}, failures: map[string][]counters.Failure{},
	}
	if cfg.Spill != "" {
		warn := func(err error) {
			cfg.Log.Warn().Msgf("--spill failed, so what does not fit in memory goes to the backing: %q", err)
		}
		var err error
		if n.spill, err = spill.Create(cfg.Spill, s.Segments, warn); err != nil {
			warn(err)
		}
	}
	n.owner = owner.New(owner.Config{
		Node: cfg.Node, Memory: s.Extents, Scratch: s.Chunk, Strides: s.Strides, Background: cfg.Background, Spill: n.spill, Tasks: &n.tasks,
	})
	n.home = home.New(home.Config{Node: cfg.Node, Nodes: cfg.Nodes, Members: home.Remote{Wire: cfg.Wire}, Journal: cfg.Journal, Tasks: &n.tasks, Lost: n.lose})
	n.home.Serve(cfg.Wire)
	n.Names = names.New(names.Config{Node: cfg.Node, Nodes: cfg.Nodes, Wire: cfg.Wire, Backing: cfg.Backing, Home: n.home, Log: cfg.Log})
	n.serveMember()
	n.serveOwner()
	cfg.Wire.OnDead(n.peerDied)
	return n, nil
}

// Close frees the node's memory and descriptors. What Finish has not stored is lost. Close the wire
// first, so that nothing waits for a peer.
func (n *Node) Close() error {
	n.stage.Store(max(n.stage.Load(), finishing))
	n.tasks.Close()
	var errs []error
	for _, f := range n.allFiles() {
		errs = append(errs, f.forget())
	}
	n.owner.Close()
	n.spill.Close()
	return errors.Join(errs...)
}

func (n *Node) allFiles() []*file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.files))
}

func (n *Node) eachFile(do func(*file) error) error {
	return parallel.Each(n.allFiles(), parallel.Files, do)
}

// Prepare readies the first buffers, up to so many bytes, in the background.
func (n *Node) Prepare(most int64) { n.tasks.Go(func() { n.owner.Prepare(int(n.cfg.Extent), most) }) }
