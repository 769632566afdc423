package fusefs

import (
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/fusefs/internal/passthrough"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// This file decides which descriptors use the kernel's page cache. Package pages keeps that cache true.

// watchFor says how closely a descriptor follows changes to its file. One that only reads may be mapped.
func watchFor(flags int, direct bool) shuffle.Watch {
	switch {
	case flags&unix.O_ACCMODE == unix.O_WRONLY:
		return shuffle.WatchNever
	case flags&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY && !direct:
		return shuffle.WatchAlways
	}
	return shuffle.WatchIfFew
}

// choosePages chooses between direct I/O and the page cache, and returns the flags that tell the kernel.
func (fs *filesystem) choosePages(h *handle) uint32 {
	n := h.inode
	switch watch := watchFor(h.flags, h.direct); {
	case n.Kind == inodes.Passthrough && h.flags&unix.O_APPEND == 0:
		// The page cache would cut an append in two at a page's edge, and let another node's come between.
		if h.flags&unix.O_ACCMODE == unix.O_RDWR {
			h.opened = fs.Locks.Stamp(h.key)
		}
		return 0
	case n.Kind == inodes.Shuffled && watch != shuffle.WatchNever:
		_, quiet := viewed{h}.Lease()
		h.cached.Store(watch == shuffle.WatchAlways && quiet)
		h.pages = fs.pages.Open(viewed{h}, h.key.Ino, n.ID, &n.Pages, h.cached.Load())
		if watch == shuffle.WatchAlways {
			h.pages.Follow()
		}
		// Nobody told this copy of a close that came after the lookup. While the file is being written its size
		// costs a question to every writer, so most descriptors leave it to the next close.
		if _, quiet = (viewed{h}).Lease(); quiet || watch == shuffle.WatchAlways {
			h.pages.Resize()
		}
		if h.cached.Load() {
			return 0
		}
	}
	return fuse.FOPEN_DIRECT_IO
}

// viewed is a shuffled file as its descriptor reads it. The released interposer sets views on descriptors
// that use the page cache, whose pages and size are then those of the packed bytes.
type viewed struct{ *handle }

func (v viewed) Lease() (uint64, bool) { return v.content.(shuffled).Lease() }

func (v viewed) Size() (int64, error) {
	size, err := v.content.(shuffled).Size()
	return v.packedSize(size), err
}

func (v viewed) packedSize(size int64) int64 {
	if !v.cached.Load() {
		return size
	}
	return v.view.Load().Below(size)
}

func (v viewed) ReadAt(p []byte, off int64) (int, error) {
	view := layout.Identity
	if v.cached.Load() {
		view = v.view.Load()
	}
	return v.content.Read(view, off, p)
}

// takesViews reports whether a descriptor can have a view without changing what another one reads.
func (fs *filesystem) takesViews(h *handle) bool {
	_, ordinary := h.content.(shuffled)
	return ordinary && (!h.cached.Load() || fs.inodes.Private(h.inode))
}

// beforeRead answers the request for attributes that the kernel makes through a handle, before a read that
// uses the page cache or a seek from the end. stat(2) asks without a handle.
func (fs *filesystem) beforeRead(h *handle, attr *fuse.Attr) error {
	n := h.inode
	stat := func() error { return fs.describe(n, "", h, attr) }
	if h.pages != nil {
		return h.pages.Check(attr, func() error {
			err := stat()
			attr.Size = uint64(viewed{h}.packedSize(int64(attr.Size)))
			return err
		})
	}
	err := stat()
	if n.Kind == inodes.Passthrough {
		// The kernel trusts its pages if the time is unchanged, but Lustre's times are whole seconds.
		fs.pages.Retime(attr)
	}
	return err
}

// follow has a handle refreshed at every change from now on, since the kernel has begun to use its cache.
func (h *handle) follow() (began bool) {
	if h.pages == nil || !h.pages.Follow() {
		return false
	}
	_ = h.content.(shuffled).Watch() // if the home is dead, so is the file
	return true
}

// published follows a close or a sync of a handle that wrote.
func (fs *filesystem) published(h *handle) {
	if h.inode.Kind == inodes.Shuffled {
		fs.pages.Published(h.key.Ino, h.pages)
	}
}

// caching is the filesystem as the kernel calls it. It sees what the kernel does with its pages and its
// size, of which the side door knows nothing.
type caching struct{ *filesystem }

func (c caching) Init(server *fuse.Server) { c.pages.Kernel = server }

func (c caching) Read(cancel <-chan struct{}, in *fuse.ReadIn, p []byte) (fuse.ReadResult, fuse.Status) {
	if in.ReadFlags&fuse.READ_LOCKOWNER != 0 { // only a direct read has one
		return c.filesystem.Read(cancel, in, p)
	}
	h := c.handles.get(in.Fh)
	h.follow()
	h.inode.Pages.Filled(len(p))
	r, status := c.filesystem.Read(cancel, in, p)
	// Where nobody drops a file's pages, a request for one of them may be the only one that the kernel makes.
	mayRefuse := h.pages != nil || len(p) > os.Getpagesize()
	if status.Ok() && r.Size() == 0 && mayRefuse && h.inode.Pages.Refuses(int64(in.Offset), len(p)) {
		r.Done()
		return nil, fuse.EIO
	}
	return r, status
}

func (c caching) Writev(cancel <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	h := c.handles.get(in.Fh)
	h.inode.Pages.Told(int64(in.Offset) + int64(in.Size))
	if f, ok := h.content.(*passthrough.File); ok && in.WriteFlags&fuse.WRITE_CACHE != 0 {
		if err := f.Fail(c.Locks.WriteBack(h.key, h.opened)); err != nil {
			return 0, c.status(err)
		}
	}
	return c.filesystem.Writev(cancel, in, data)
}

func (c caching) Fallocate(cancel <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	c.handles.get(in.Fh).inode.Pages.Told(int64(in.Offset + in.Length))
	return c.filesystem.Fallocate(cancel, in)
}

func (c caching) Fsync(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	status := c.filesystem.Fsync(cancel, in)
	if h := c.handles.get(in.Fh); h.unflushed.Load() {
		c.published(h)
	}
	return status
}

// CopyFileRange leaves the copying to the kernel. ENOSYS would too, but the kernel would not ask again.
func (c caching) CopyFileRange(_ <-chan struct{}, in *fuse.CopyFileRangeIn) (uint32, fuse.Status) {
	if h := c.handles.get(in.FhIn); h.follow() {
		h.pages.Refresh()
	}
	return 0, fuse.ENOTSUP
}
