package shuffle

import (
	"errors"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/layout"
)

// maxLingering bounds the closed files whose descriptors a node keeps until they are synced.
const maxLingering = 512

// OpenOptions says more about a file than the flags of open(2) can.
type OpenOptions struct {
	Rows *layout.Rows // place its extents by rows, if this is the first open
	Name string       // what to call it in reports
	// Blocks marks a checkpoint's hidden file. Its writers never overlap, so small writes may wait in
	// batches until Flush; its caller decides when it is drained, and whether it is complete.
	Blocks bool
}

// Handle is one open of a file. It is safe for concurrent use until Release.
type Handle struct {
	file           *file
	id             uint32
	reads, writes  bool
	blocks, synced bool
	released       atomic.Bool
	ahead          prefetch
	// closing is held by a close or a sync, so that a second one does not return before the first's work is done.
	closing sync.Mutex

	// These are guarded by file.mu.
	dirty     bool // it wrote since its last flush
	wrote     bool
	flushed   bool // its last call was Flush, so its release may be on the way
	writing   int
	lastWrite time.Time
}

// Open opens a regular file with the flags of open(2). O_APPEND is the caller's to honour, by Append.
func (n *Node) Open(path string, flags int, mode uint32, o OpenOptions) (*Handle, error) {
	h := &Handle{
		id: n.handles.Add(1), blocks: o.Blocks, synced: flags&unix.O_DSYNC != 0,
		reads: flags&unix.O_ACCMODE != unix.O_WRONLY, writes: flags&unix.O_ACCMODE != unix.O_RDONLY,
	}
	if h.writes || flags&(unix.O_TRUNC|unix.O_CREAT) != 0 {
		if err := n.refuseWrites(o.Blocks); err != nil {
			return nil, err
		}
	}
	n.relieve()
	f, err := n.join(path, flags, mode, o, h.writes)
	if err != nil {
		return nil, err
	}
	h.file = f
	f.countHandle(h, true)
	if flags&unix.O_TRUNC != 0 {
		if err := h.resize(0); err != nil {
			_ = h.Release() // it can only repeat err
			return nil, err
		}
	}
	return h, nil
}

// join opens the backing file and makes this node a member of its record.
func (n *Node) join(path string, flags int, mode uint32, o OpenOptions, writes bool) (*file, error) {
	b, access, st, err := n.openBacking(path, flags, mode)
	if err != nil {
		return nil, err
	}
	placement := layout.Striped(n.cfg.Extent, n.cfg.Nodes, n.cfg.Node, b.Components())
	if placement.Rows = o.Rows; CheckBudget(n.cfg.Memory/4, placement.Extent) != nil {
		placement.Extent = n.cfg.Extent // whole stripes would not fit
	}
	fds := n.hold(st.Ino)
	defer n.drop(fds) //nolint:errcheck // it closes the file only if the open failed
	if err := fds.adopt(b, access); err != nil {
		if f := n.fileOfInode(st.Ino); f != nil {
			return nil, f.failNow(err) // the close may have swallowed the error of an earlier flush
		}
		return nil, err
	}
	i, err := callOpen.ask(n, n.homeOfInode(st.Ino), openRequest{
		Ino: st.Ino, Path: path, Name: o.Name, Placement: placement, Seen: measureOf(&st),
		Access: access, Writes: writes, Blocks: o.Blocks,
		Anew: flags&unix.O_TRUNC != 0 || flags&unix.O_CREAT != 0 && st.Size == 0,
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return n.learn(i)
}

func (n *Node) fileOfInode(ino uint64) *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	if d := n.descriptors[ino]; d != nil {
		return d.file
	}
	return nil
}

func (f *file) countHandle(h *Handle, open bool) {
	f.mu.Lock()
	before := min(len(f.handles), 1)
	if open {
		f.handles[h] = struct{}{}
	} else {
		delete(f.handles, h)
	}
	f.node.inUse.Add(int64(min(len(f.handles), 1) - before))
	f.mu.Unlock()
}

// relieve retires this node's closed files now, if they come faster than their homes sync them.
func (n *Node) relieve() {
	n.mu.Lock()
	crowded := len(n.files)-int(n.inUse.Load()) > n.lingering+maxLingering
	n.mu.Unlock()
	if !crowded || !n.relieving.TryLock() {
		return
	}
	defer n.relieving.Unlock()
	_ = each(n.allFiles(), filesAtOnce, func(f *file) error {
		_, _ = homeRetire.ask(n, f.id, none{}) // an error sticks to its file
		return nil
	})
	n.mu.Lock()
	n.lingering = len(n.files) - int(n.inUse.Load())
	n.mu.Unlock()
}

// Ino returns the backing file's inode number.
func (h *Handle) Ino() uint64 { return h.file.fds.ino }

// Inode reaches the backing file's attributes.
func (h *Handle) Inode() backing.Inode { return h.file.fds.either().Inode() }

// Size returns the size of the file, with every write that has returned on any node.
func (h *Handle) Size() (int64, error) {
	f := h.file
	f.gate.RLock()
	defer f.gate.RUnlock()
	_, err := f.refreshSize()
	return f.size.Load(), err
}

// refreshSize brings f.size up to date. It returns the time of the last write if some are not stored.
func (f *file) refreshSize() (modified int64, err error) {
	if i := f.info(); i.Quiet && i.Stored || f.err() != nil {
		return 0, nil
	}
	reply, err := homeSize.ask(f.node, f.id, none{})
	if err != nil {
		return 0, err
	}
	if f.learn(reply.Info); reply.Info.Stored {
		return 0, nil
	}
	return reply.Modified, nil
}

// Stat is fstat(2), with the current size.
func (h *Handle) Stat() (unix.Stat_t, error) {
	f := h.file
	f.gate.RLock()
	defer f.gate.RUnlock()
	modified, err := f.refreshSize()
	if err != nil {
		return unix.Stat_t{}, err
	}
	st, err := f.fds.either().Stat()
	if st.Size = f.size.Load(); modified != 0 {
		showBuffered(&st, modified)
	}
	return st, err
}

// Truncate is ftruncate(2).
func (h *Handle) Truncate(size int64) error {
	if !h.writes || size < 0 {
		return unix.EINVAL
	}
	return h.resize(size)
}

func (h *Handle) resize(size int64) error { return h.reshape(change{Kind: changeSize, Size: size}) }

func (h *Handle) reshape(c change) error {
	f := h.file
	if err := errors.Join(f.err(), f.node.refuseWrites(h.blocks)); err != nil {
		return f.refused(err)
	}
	_, err := homeReshape.ask(f.node, f.id, c)
	if sticks(err) {
		return f.refused(f.failNow(err))
	}
	return err
}

// Allocate is fallocate(2).
func (h *Handle) Allocate(mode uint32, off, n int64) error {
	if !h.writes {
		return unix.EBADF
	}
	if mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
		return h.reshape(change{Kind: changeRange, Mode: mode, Off: off, Size: n})
	}
	// Allocating changes no byte and never shrinks the file, so other nodes can go on.
	if err := h.beginWrite(); err != nil {
		return err
	}
	defer h.endWrite()
	f := h.file
	_, writer := f.fds.get()
	if err := writer.Allocate(mode, off, n); sticks(err) {
		return f.failNow(err)
	} else if err != nil || mode != 0 {
		return err
	}
	raise(&f.size, off+n)
	f.owned.touch()
	if _, err := homeGrew.ask(f.node, f.id, progress{Epoch: f.info().Epoch, Size: off + n}); err != nil {
		return f.failNow(err)
	}
	return nil
}

// Fail makes an error stick to the file.
func (h *Handle) Fail(cause error) { _ = h.file.failNow(cause) }

// Interrupt records that the handle's writer was killed.
func (h *Handle) Interrupt() { _ = h.file.interrupt() } // an error has failed the file instead

func (f *file) interrupt() error {
	if _, err := homeInterrupt.ask(f.node, f.id, none{}); err != nil && !errors.Is(err, unix.EIDRM) {
		return f.failNow(err)
	}
	return nil
}
