package shuffle

import (
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// maxLingering bounds the closed files whose descriptors a node keeps until they are synced.
const maxLingering = 512

// OpenOptions says more about a file than the flags of open(2) can.
type OpenOptions struct {
	Rows *layout.Rows // place its extents by rows, if this is the first open
	Name string       // what to call it in reports
	// Blocks marks a checkpoint's hidden file. No two handles write the same bytes without a close between,
	// so writes may wait in batches with no claim. Its caller decides when it is drained, and whether it
	// is complete.
	Blocks bool
	Watch  Watch
}

// openKind is what an open tells the home.
type openKind uint8

const (
	canRead openKind = 1 << iota // through its descriptor
	canWrite
	forWriting
	creating
	watchingIfFew
	watching
)

// Open opens a regular file with the flags of open(2). O_APPEND is the caller's to honour, by Append.
func (n *Node) Open(path string, flags int, mode uint32, o OpenOptions) (*Handle, error) {
	h := &Handle{
		id: uint32(n.serials.Add(1)), blocks: o.Blocks, synced: flags&unix.O_DSYNC != 0,
		reads: flags&unix.O_ACCMODE != unix.O_WRONLY, writes: flags&unix.O_ACCMODE != unix.O_RDONLY,
	}
	h.out.handle = h
	if h.writes || flags&(unix.O_TRUNC|unix.O_CREAT) != 0 {
		if err := n.refuseWrites(o.Blocks); err != nil {
			return nil, err
		}
	}
	n.retireLingering()
	reply, err := n.join(h, path, flags, mode, o)
	if err != nil {
		return nil, err
	}
	// The home may have dropped the bytes of a file that was unlinked meanwhile, and cannot know the name of
	// one that was renamed. So the open counts as having come afterwards.
	if reply.MayHaveMoved && n.Lost(path, h.Ino()) {
		_ = h.Release() // it has written nothing
		return n.Open(path, flags, mode, o)
	}
	if flags&unix.O_TRUNC != 0 && !reply.Truncated {
		if err := h.reshape(proto.Change{Kind: proto.ChangeSize}); err != nil {
			_ = h.Release() // it can only repeat err
			return nil, err
		}
	}
	return h, nil
}

// join opens the backing file, and adds the handle to this node's membership of its record. The reply
// is empty if the home was not asked.
func (n *Node) join(h *Handle, path string, flags int, mode uint32, o OpenOptions) (reply proto.OpenReply, err error) {
	clocks := &n.Clocks
	moment, began := clocks.Now(), time.Now().UnixNano()
	b, access, st, err := n.storage.Open(path, flags, mode)
	if err != nil {
		return reply, err
	}
	req := proto.OpenRequest{
		Ino: st.Ino, Path: path, Name: o.Name, Seen: proto.MeasureOf(&st, began), Access: access, Writes: h.writes, Blocks: o.Blocks, Watch: o.Watch,
		Creates: flags&(unix.O_TRUNC|unix.O_CREAT) != 0 && st.Size == 0, Truncates: flags&unix.O_TRUNC != 0, Unmeasured: n.onLustre(),
	}
	req.Touched = req.Truncates && began-int64(proto.Tick) <= st.Mtim.Nano() && st.Mtim.Nano() <= time.Now().UnixNano()
	d := n.storage.Hold(st.Ino)
	defer d.Drop() //nolint:errcheck // it closes the file only if the open failed
	d.Opening.Lock()
	defer d.Opening.Unlock()
	f := n.fileOfInode(st.Ino)
	if err := d.Adopt(b, access); err != nil && f != nil {
		return reply, f.failAndWait(err) // the close may have swallowed the error of an earlier flush
	} else if err != nil {
		return reply, err
	}
	if f != nil && f.add(h, &req, moment, false) {
		return reply, nil
	}

	req.Placement = layout.Striped(n.cfg.Extent, n.cfg.Nodes, n.cfg.Node, d.Either().Components())
	if req.Placement.Rows = o.Rows; CheckBudget(n.cfg.Memory/4, req.Placement.Extent) != nil {
		req.Placement.Extent = n.cfg.Extent // whole stripes would not fit
	}
	home := n.cfg.Wire.Home("", st.Ino)
	req.Clock = clocks.Before(moment, home)
	sent := clocks.Now()
	reply, err = proto.Open.Call(n.cfg.Wire, home, req)
	if err != nil {
		return reply, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	clocks.Hear(home, reply.Clock)
	if f, err = n.learn(reply.Info); err != nil {
		return reply, err
	}
	if reply.Attached {
		f.attached.CompareAndSwap(neverAttached, attached) // a Trim may have overtaken the reply
	}
	h.changed = reply.Truncated
	f.add(h, &req, sent, true)
	return reply, nil
}

func kindOf(req *proto.OpenRequest) (k openKind) {
	for kind, is := range map[openKind]bool{
		canRead: req.Access != unix.O_WRONLY, canWrite: req.Access != unix.O_RDONLY, forWriting: req.Writes, creating: req.Creates && req.Writes,
		watchingIfFew: req.Watch == WatchIfFew, watching: req.Watch == WatchAlways,
	} {
		if is {
			k |= kind
		}
	}
	return k
}

// add gives the file a handle. If the home has not counted this open, it does so only where the home
// would learn nothing from it: the node has the file open in the same way, and nothing can have changed
// it from outside. moment is when a counted open was sent, and when any other began.
func (f *file) add(h *Handle, req *proto.OpenRequest, moment uint64, counted bool) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	i, kind := f.Info(), kindOf(req)
	// An open that was sent after this one began has had the home look for it, if there was any point.
	looked := f.openSent > moment && (req.Unmeasured || !i.Quiet || !i.Stored)
	if counted {
		f.opened, f.openSent = f.opened|kind, moment
		if f.opens.All++; req.Writes {
			f.opens.Writers++
		}
	} else if f.opens.All == 0 || kind&^f.opened != 0 || req.Path != i.Path ||
		!req.Blocks && f.state != writing && !looked && (req.Unmeasured || !i.Quiet || !i.Seen.Matches(req.Seen)) {
		return false
	}
	if len(f.handles) == 0 {
		f.node.inUse.Add(1)
	}
	f.newHandles.Store(true)
	if h.file, f.handles[h] = f, struct{}{}; h.writes {
		f.writers++
	}
	return true
}

// remove takes a handle away, and returns the opens that the home should no longer count.
func (f *file) remove(h *Handle) (ended proto.Opens) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.handles, h)
	if ended = f.endWriter(h); len(f.handles) == 0 {
		ended.All, f.opens.All, f.opened = f.opens.All, 0, 0
		f.node.inUse.Add(-1)
	}
	return ended
}

// endWriter is remove for a handle that stays, but no longer counts as a writer. It needs f.mu.
func (f *file) endWriter(h *Handle) (ended proto.Opens) {
	if h.writes && !h.finished {
		h.finished = true
		f.writers--
	}
	if f.writers == 0 {
		ended.Writers, f.opens.Writers, f.opened = f.opens.Writers, 0, f.opened&^(forWriting|creating)
	}
	return ended
}

// retireLingering retires this node's closed files now, if they come faster than their homes sync them.
func (n *Node) retireLingering() {
	n.mu.Lock()
	crowded := len(n.files)-int(n.inUse.Load()) > n.lingering+maxLingering
	n.mu.Unlock()
	if !crowded || !n.retiring.TryLock() {
		return
	}
	defer n.retiring.Unlock()
	_ = n.eachFile(func(f *file) error {
		_, _ = askHome(f, proto.Retire, none{}) // an error sticks to its file
		return nil
	})
	n.mu.Lock()
	n.lingering = len(n.files) - int(n.inUse.Load())
	n.mu.Unlock()
}
