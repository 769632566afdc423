package fusefs

import (
	"errors"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/control"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/layout"
)

// writeRequest is one write, through either door.
type writeRequest struct {
	thread uint32
	flags  int // the descriptor's at this moment, with any that pwritev2 adds
	mapped bool
	off    int64
	n      int
	data   []byte // nil if the bytes are in the pipe
	pipe   int
}

// Writev gets a write from /dev/fuse in one piece, which is reused on return.
func (fs *filesystem) Writev(_ <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	done, err := fs.write(fs.handles.get(in.Fh), writeRequest{
		thread: in.Pid, flags: int(in.Flags), mapped: in.WriteFlags&fuse.WRITE_CACHE != 0,
		off: int64(in.Offset), n: len(data[0]), data: data[0],
	})
	if err != nil {
		return 0, fs.status(err)
	}
	return uint32(done), fuse.OK
}

// write is the whole of a write. Only one from a pipe can be short.
func (fs *filesystem) write(h *handle, w writeRequest) (done int, err error) {
	view := h.view.Load()
	// The kernel's offset for an append is as old as its last look at the size.
	appending := w.flags&unix.O_APPEND != 0 && view == layout.Identity
	if int64(w.n) > view.Len()-w.off {
		return 0, unix.EINVAL
	}
	if h.described.Load() && (appending || w.off+int64(w.n) > view.Below(h.payload)) {
		if err := fs.undescribe(h, fs.inodes.PathOf(h.inode)); err != nil {
			return 0, err
		}
	}
	h.writtenBy(w.thread)
	switch done = w.n; {
	case len(w.data) < w.n:
		done, err = h.content.(shuffled).WriteFrom(view, w.off, w.pipe, w.n)
	case appending:
		_, err = h.content.Append(w.data)
	default:
		err = h.content.Write(view, w.off, w.data)
	}
	if appending {
		h.writes.Appended(int64(done))
	} else {
		h.writes.Wrote(view, w.off, int64(done))
	}
	if !h.unflushed.Load() { // only now, since a duplicate may have been closed during the write
		h.unflushed.Store(true)
	}
	switch {
	case err != nil:
	case w.flags&^h.flags&unix.O_DSYNC != 0: // pwritev2 asks it of one write
		err = h.content.Sync()
	case w.mapped: // a mapping's pages, which no close need follow
		err = h.content.Close()
	}
	return done, err
}

// readable returns the handle's view, and the part of a buffer that a read at off can fill within it.
func (h *handle) readable(off int64, p []byte) (*layout.View, []byte) {
	view := h.view.Load()
	return view, p[:max(min(int64(len(p)), view.Len()-off), 0)]
}

func (fs *filesystem) Read(cancel <-chan struct{}, in *fuse.ReadIn, p []byte) (fuse.ReadResult, fuse.Status) {
	h, off := fs.handles.get(in.Fh), int64(in.Offset)
	if c, ok := h.content.(*control.File); ok && !c.Await(cancel) {
		return nil, fuse.EINTR
	}
	view, p := h.readable(off, p)
	n, err := 0, error(nil)
	if len(p) > 0 {
		n, err = h.content.Read(view, off, p)
	}
	if err != nil {
		return nil, fs.status(err)
	}
	r := readResults.Get().(*readResult)
	r.data = p[:n]
	return r, fuse.OK
}

// readResult is fuse.ReadResultData without its allocation.
type readResult struct{ data []byte }

var readResults = sync.Pool{New: func() any { return new(readResult) }}

func (r *readResult) Bytes([]byte) ([]byte, fuse.Status) { return r.data, fuse.OK }
func (r *readResult) Size() int                          { return len(r.data) }

func (r *readResult) Done() {
	r.data = nil
	readResults.Put(r)
}

func (fs *filesystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	h := fs.handles.get(in.Fh)
	h.synced.Store(true)
	err := h.content.Sync()
	if h.unflushed.Load() { // a code that keeps its file open ends each dump with this
		h.writes.Report()
	}
	return fs.status(err)
}

func (fs *filesystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	h, off, n := fs.handles.get(in.Fh), int64(in.Offset), int64(in.Length)
	h.writtenBy(in.Pid)
	if h.described.Load() && in.Mode != unix.FALLOC_FL_KEEP_SIZE {
		st, err := h.content.Stat()
		if err == nil && (in.Mode != 0 || off+n > st.Size) {
			err = fs.undescribe(h, fs.inodes.PathOf(h.inode))
		}
		if err != nil {
			return fs.status(err)
		}
	}
	err := h.content.Allocate(in.Mode, off, n)
	h.unflushed.Store(true) // the next close or sync tells this node's other descriptors of the size
	return fs.status(err)
}

// truncateOpen is ftruncate(2).
func (fs *filesystem) truncateOpen(h *handle, path string, size int64) error {
	if size == 0 && fs.Rules.KeepsPrevious(path) && !errors.Is(fs.stillNamed(h, path), unix.ESTALE) {
		if err := fs.Previous.Before(previous.EmptyOpen, path); err != nil {
			return err
		}
	}
	return fs.resize(h, path, size)
}

func (fs *filesystem) resize(h *handle, path string, size int64) error {
	if h.described.Load() {
		st, err := h.content.Stat()
		if err == nil && st.Size != size {
			err = fs.undescribe(h, path)
		}
		if err != nil {
			return err
		}
	}
	return h.content.Truncate(size)
}

func (fs *filesystem) truncatePath(k inodes.Kind, path string, size int64, thread uint32) error {
	if size == 0 {
		if err := fs.keepBeforeEmptying(path); err != nil {
			return err
		}
	}
	h, err := fs.open(path, k, unix.O_WRONLY, 0, thread)
	if err != nil {
		return err
	}
	defer fs.discard(h)
	return errors.Join(fs.resize(h, path, size), h.content.Close())
}

// undescribe removes the description of a checkpoint that is about to be changed in place.
func (fs *filesystem) undescribe(h *handle, path string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.described.Load() {
		return nil
	}
	err := fs.Blocks.Removed(path)
	if h.described.Store(err != nil); err != nil {
		fs.Node.Report(path, err) // the change is refused, and applications ignore that
	}
	return err
}
