package shuffle

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/owner"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/storage"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

// writeState is the member's state as this node knows it. The home's may lag behind.
type writeState int

const (
	reading writeState = iota // it has not written
	writing                   // the home has activated it
	paused                    // it has told the home that it is idle, and has unclosed writes
	closed                    // it has closed all that it wrote
)

// Whether the home knows of this node as an owner.
const (
	neverAttached = iota
	attached
	detached // by a Trim
)

// file is this node's membership of one record. It lasts until the home retires the record.
type file struct {
	node    *Node
	id      proto.ID
	extent  int64
	owned   *owner.File
	storage *storage.File
	route   *transfer.Route
	meter   meter.Meter

	latest    atomic.Pointer[proto.Info]
	fault     atomic.Pointer[proto.Fault]
	size      atomic.Int64 // the file is at least this long
	batches   atomic.Int32 // filling, or on their way
	claimed   atomic.Int64 // writes that joined a batch under a claim
	attached  atomic.Int32
	freshAt   atomic.Uint64 // the version for which this node's own descriptor last dropped its cache
	forgotten atomic.Bool

	newHandles atomic.Bool // since the last sync of this node's own descriptor
	exposed    atomic.Bool // by Inode, so its attributes may change at any time

	// gate is shared by every read and write that begins here. The home closes it to truncate.
	gate       sync.RWMutex
	activating sync.Mutex
	// The ranks of a node that ask the same thing of the home together share one call.
	sizes   coalesce.Group[none, proto.SizeReply]
	syncs   coalesce.Group[bool, none] // true for those of the node's own descriptor
	changes coalesce.Group[proto.Change, none]
	// orphaned records the file as incomplete, in place of a dead home.
	orphaned sync.Once

	mu         sync.Mutex
	frozen     bool // the home holds the gate
	handles    map[*Handle]struct{}
	writers    int         // handles that are open for writing
	opens      proto.Opens // that the home has counted for this node
	opened     openKind    // what those opens have told it
	state      writeState
	activation uint64
	unclosed   int           // handles that wrote since their last close
	closes     chan struct{} // closed when one of them is; nil unless somebody waits
	calls      int           // writes in progress
	modified   time.Time
	reported   time.Time // modified, when the home last asked for the end
	openSent   uint64    // the moment at which the node last sent an open
}

// Info returns the latest that the home has said.
func (f *file) Info() *proto.Info { return f.latest.Load() }

// Attach asks the home for the latest.
func (f *file) Attach() (proto.Info, error) { return askHome(f, proto.Attach, none{}) }

func (n *Node) file(id proto.ID) *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.files[id]
}

func (n *Node) fileOfInode(ino uint64) *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.byInode[ino]
}

// learn takes in what a home said, and returns the file that it is about.
func (n *Node) learn(i proto.Info) (*file, error) {
	if !proto.Valid(i.Path, i.Placement, n.cfg.Nodes) {
		return nil, proto.ErrMalformed
	}
	n.mu.Lock()
	f := n.files[i.ID]
	if f == nil {
		f = &file{node: n, id: i.ID, extent: i.Placement.Extent, handles: map[*Handle]struct{}{}}
		f.latest.Store(&i)
		f.storage, f.route = n.storage.NewFile(f), n.sender.NewRoute(f.Info, &f.meter)
		f.owned = n.owner.NewFile(f, f.storage, &f.meter)
		n.files[i.ID], n.byInode[i.Ino] = f, f
	}
	n.mu.Unlock()
	f.learn(i)
	return f, nil
}

func (f *file) learn(i proto.Info) {
	f.mu.Lock()
	if i.Epoch > f.Info().Epoch {
		f.size.Store(0)
	}
	if i.Epoch >= f.Info().Epoch {
		parallel.Raise(&f.size, i.Size)
	}
	if i.Version > f.Info().Version {
		f.latest.Store(&i)
	}
	f.mu.Unlock()
	if i.Fault != nil && f.stick(i.Fault) {
		f.node.Report(i.Label(), i.Fault)
	}
}

func (n *Node) notified(i proto.Info, thaw bool) error {
	f, err := n.learn(i)
	if err != nil {
		return err
	}
	if thaw {
		f.thaw()
	}
	return nil
}

// freeze waits for the reads and writes that began on this node, and holds back new ones until thaw.
func (n *Node) freeze(home int, i proto.Info) (proto.Progress, error) {
	f, err := n.learn(i)
	if err != nil {
		return proto.Progress{}, err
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

func (n *Node) alter(_ int, c proto.Change) (proto.Measure, error) {
	d := n.storage.Hold(c.Ino)
	defer d.Drop() //nolint:errcheck // the caller's own hold outlasts this one
	if c.Kind == proto.ChangeSize || c.Kind == proto.ChangeRange {
		f := n.file(c.ID)
		if f == nil {
			return proto.Measure{}, proto.ErrRetired
		}
		defer f.storage.Changed()
	}
	return d.Alter(c)
}

// progress is what this node reports to the home. It needs f.mu.
func (f *file) progress(idle bool) proto.Progress {
	p := proto.Progress{Epoch: f.Info().Epoch, Size: f.size.Load(), Activation: f.activation, Idle: idle, Owners: f.route.WrittenTo()}
	if f.state != reading {
		p.Modified = f.modified.UnixNano()
	}
	return p
}

// end returns how far the writes reach that this node has made, or has applied as an owner. A writer that has
// not written since the last time pauses, so that the home can stop asking it.
func (f *file) end() proto.Progress {
	f.mu.Lock()
	defer f.mu.Unlock()
	idle := f.calls == 0 && f.batches.Load() == 0
	if idle && f.state == writing && f.reported.Equal(f.modified) {
		f.state = paused
	}
	f.reported = f.modified
	p := proto.Progress{Epoch: f.Info().Epoch, Size: f.size.Load(), Busy: f.calls > 0}
	if idle && f.state == paused {
		p = f.progress(true)
	}
	if f.state != reading {
		p.Modified = f.modified.UnixNano()
	}
	for h := range f.handles {
		p.Unfinished = p.Unfinished || h.changed
	}
	if o := f.owned.Progress(); o.Epoch == p.Epoch {
		p.Size, p.Modified = max(p.Size, o.Size), max(p.Modified, o.Modified)
	}
	return p
}

// forget ends the file's life on this node.
func (f *file) forget() error {
	if f.forgotten.Swap(true) {
		return nil
	}
	f.thaw()
	parallel.Raise(&f.size, f.owned.Progress().Size) // for the figures
	f.owned.Forget()
	n, ino := f.node, f.Info().Ino
	n.mu.Lock()
	delete(n.files, f.id)
	if n.byInode[ino] == f {
		delete(n.byInode, ino)
	}
	n.remember(f.stats())
	n.mu.Unlock()
	err := f.storage.Close()
	if err != nil {
		n.Report(f.Info().Label(), err)
	}
	return err
}
