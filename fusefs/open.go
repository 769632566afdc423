package fusefs

import (
	"cmp"
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/fusefs/internal/passthrough"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// openFlags keeps the flags that mean something below. O_APPEND comes again with each write, but a
// passthrough file needs it from the start: a GlusterFS server hears of it only then.
func openFlags(flags uint32) int {
	return int(flags) & (unix.O_ACCMODE | unix.O_CREAT | unix.O_EXCL | unix.O_TRUNC | unix.O_SYNC | unix.O_APPEND | unix.O_DIRECT)
}

// open returns a handle that the kernel does not know of yet.
func (fs *filesystem) open(path string, k inodes.Kind, flags int, mode, thread uint32) (*handle, error) {
	if k == inodes.Shuffled || k == inodes.Block {
		fs.attempts.Add(1)
	}
	fh, err := fs.handles.reserve(k)
	if err != nil {
		return nil, err
	}
	h := &handle{fh: fh, flags: flags &^ unix.O_DIRECT, direct: flags&unix.O_DIRECT != 0}
	h.view.Store(layout.Identity)
	switch k {
	case inodes.Control:
		h.content = fs.controls.Open(fs.Control)
	case inodes.Block:
		var b block
		b.Block, err = fs.Blocks.Open(path, h.flags, mode, thread)
		h.content, h.key.Name = b, path
	default:
		err = fs.openOrdinary(h, path, k, mode, thread)
	}
	if err != nil {
		_ = h.header.Release(false) // its home reports what matters
		fs.handles.drop(fh)
		return nil, err
	}
	return h, nil
}

func (fs *filesystem) openOrdinary(h *handle, path string, k inodes.Kind, mode, thread uint32) (err error) {
	if err := fs.Blocks.Await(path); err != nil {
		return err
	}
	flags, described := h.flags, false
	if flags&(unix.O_ACCMODE|unix.O_TRUNC) != unix.O_RDONLY {
		if h.header, err = fs.Blocks.OpenHeader(path, thread); err != nil {
			return err
		}
		// O_CREAT comes only for a name that was just found absent, but a checkpoint may have been published since.
		if flags&unix.O_CREAT == 0 || h.header != nil {
			h.payload, described = fs.Blocks.Described(path)
		}
	}
	if flags&(unix.O_TRUNC|unix.O_EXCL) == unix.O_TRUNC {
		if err := fs.keepBeforeEmptying(path); err != nil {
			return err
		}
	}
	if described && flags&unix.O_TRUNC != 0 {
		// An open that is going to be refused must not cost the file its description.
		if err := fs.mayWrite(path); err != nil {
			return err
		}
		if err := fs.Blocks.Removed(path); err != nil {
			return err
		}
		described = false
	}
	h.described.Store(described)
	if k == inodes.Shuffled {
		var s shuffled
		if s.Handle, h.writes, err = fs.Previous.Open(path, flags, mode, shuffle.OpenOptions{Watch: watchFor(flags, h.direct)}); err == nil {
			h.content, h.key.Ino = s, s.Ino()
		}
		return err
	}
	f, err := fs.Backing.Open(path, flags, mode)
	if err != nil {
		return err
	}
	st, err := f.Stat()
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		err = unix.ESTALE
	}
	if err != nil {
		return errors.Join(err, f.Close())
	}
	h.content = passthrough.New(f, flags, func(err error) { fs.Node.Report(path, err) })
	h.key.Ino = st.Ino
	return nil
}

// keepBeforeEmptying applies keep_previous, unless the caller is going to be refused.
func (fs *filesystem) keepBeforeEmptying(path string) error {
	if !fs.Rules.KeepsPrevious(path) {
		return nil
	}
	if err := fs.mayWrite(path); err != nil {
		return err
	}
	return fs.Previous.Before(previous.Empty, path)
}

func (fs *filesystem) mayWrite(path string) error {
	f, err := fs.Backing.Open(path, unix.O_WRONLY, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil
	} else if err != nil {
		return err
	}
	return f.Close()
}

// discard closes a handle that no inode has. Its errors have stuck to the file and failed the job.
func (fs *filesystem) discard(h *handle) {
	if err := errors.Join(h.header.Release(h.writer.Load() != 0), h.content.Release()); err != nil {
		fs.Log.Debug().Err(err).Msg("releasing a file")
	}
	fs.handles.drop(h.fh)
}

// adopt gives a handle to the kernel, or discards it.
func (fs *filesystem) adopt(n *inode, h *handle, thread, flags uint32, out *fuse.OpenOut) error {
	h.inode = n
	if err := fs.inodes.Attach(n, h); err != nil {
		fs.discard(h)
		return err
	}
	if flags&unix.O_TRUNC != 0 {
		h.writer.Store(thread)
	}
	out.Fh, out.OpenFlags = h.fh, fs.choosePages(h)
	fs.handles.put(h)
	return nil
}

func (fs *filesystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	n, path, other := fs.inodes.Borrow(in.NodeId)
	flags, second := openFlags(in.Flags), fs.isSecondTry(in.Pid)
	h, err := fs.openedAhead(in.Pid, path, flags, other)
	if h == nil && err == nil && flags&unix.O_TRUNC != 0 {
		err = fs.stillNamed(other, path)
	}
	other.giveBack()
	if h == nil && err == nil {
		h, err = fs.open(path, n.Kind, flags, 0, in.Pid)
	}
	if err == nil {
		err = fs.adopt(n, h, in.Pid, in.Flags, out)
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) && !second || errors.Is(err, unix.ESTALE) {
		fs.expectRetry(in.Pid, path, n.Kind, flags)
		err = unix.ESTALE
	}
	return fs.status(err)
}

func (fs *filesystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	fs.endRetry(in.Pid)
	path, err := fs.child(in.NodeId, name, unix.EPERM)
	if err != nil {
		return fs.status(err)
	}
	k := fs.kindOf(path)
	defer fs.delayLayout(path, in.Flags)()
	h, err := fs.create(path, k, in)
	if errors.Is(err, unix.ELOOP) { // a link has appeared since the lookup, for the kernel to follow
		err = unix.ESTALE
	}
	if err != nil {
		return fs.status(err)
	}
	st, err := h.content.Stat()
	if err != nil {
		fs.discard(h)
		return fs.status(err)
	}
	n := fs.entry(path, k, &st, in.Pid, &out.EntryOut)
	if err = fs.adopt(n, h, in.Pid, in.Flags, &out.OpenOut); err != nil {
		fs.inodes.Forget(n.ID, 1)
	}
	return fs.status(err)
}

func (fs *filesystem) create(path string, k inodes.Kind, in *fuse.CreateIn) (*handle, error) {
	flags := openFlags(in.Flags) | unix.O_CREAT
	if k == inodes.Block {
		return fs.open(path, k, flags, in.Mode&0o7777&^in.Umask, in.Pid)
	}
	mode, lost := fs.creationMode(in.Mode&0o7777, in.Umask)
	if lost == 0 {
		return fs.open(path, k, flags, mode, in.Pid)
	}
	// Only the call that makes the file may set its mode.
	h, err := fs.open(path, k, flags|unix.O_EXCL, mode, in.Pid)
	if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
		return fs.open(path, k, flags, mode, in.Pid)
	} else if err != nil {
		return nil, err
	}
	if err := restoreMode(h.content.Inode(), lost); err != nil {
		fs.discard(h)
		return nil, err
	}
	return h, nil
}

// Flush comes at each close of each duplicate, and the caller waits for it.
func (fs *filesystem) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	h := fs.handles.get(in.Fh)
	h.admission.revoke()
	wrote := h.unflushed.Swap(false)
	var err error
	writer := h.writer.Load()
	killed := writer != 0 && writerKilled(in.Pid, writer)
	if b, ok := h.content.(block); ok {
		err = b.Block.Close(in.Pid, killed)
	} else if killed {
		err = h.content.Abandon()
	} else {
		err = h.content.Close()
	}
	// A header that belongs to another dump is taken back before the file leaves flight.
	err = cmp.Or(err, h.header.Close(in.Pid, writer != 0))
	// Only Release would say that no duplicate is left, and a crash before it would blame a file that is whole.
	if s, ok := h.content.(shuffled); ok && !killed && h.synced.Load() && h.header.Settled() && fs.writerIsDone(h, in.Pid) {
		s.Finish()
	}
	if wrote {
		fs.published(h)
		h.writes.Report()
	}
	fs.deliverIfLocked(h)
	_ = fs.Locks.Flush(h.key, h.fh, in.LockOwner) // a dead home has dropped them already
	return fs.status(err)
}

// Release comes once, some time after the last close, and nobody waits for it.
func (fs *filesystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fs.release(fs.handles.get(in.Fh))
}

func (fs *filesystem) release(h *handle) {
	h.admission.revoke()
	fs.deliverIfLocked(h)
	_ = fs.Locks.Release(h.key, h.fh) // as in Flush
	fs.inodes.Detach(h.inode, h)
	h.borrowed.Wait()
	if h.pages != nil {
		h.pages.Close()
	}
	fs.discard(h)
}

// OnUnmount releases what the kernel did not: it drops releases that are still queued when the mount goes,
// and an aborted mount has writers that never closed.
func (fs *filesystem) OnUnmount() {
	fs.closeDoor()
	for fh := range fs.handles.slots {
		if h := fs.handles.get(uint64(fh)); h != nil && h.content != nil {
			if h.unflushed.Swap(false) {
				_ = h.content.Abandon() // as in discard
			}
			fs.release(h)
		}
	}
}
