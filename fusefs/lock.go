package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/locks"
)

var lockTypes = [...]uint32{locks.Unlock: unix.F_UNLCK, locks.Shared: unix.F_RDLCK, locks.Exclusive: unix.F_WRLCK}

func lockOf(in *fuse.LkIn) locks.Lock {
	l := locks.Lock{Start: in.Lk.Start, End: in.Lk.End, Flock: in.LkFlags&fuse.LK_FLOCK != 0,
		Owner: in.Owner, Handle: in.Fh, Pid: in.Lk.Pid}
	for mode, typ := range lockTypes {
		if typ == in.Lk.Typ {
			l.Mode = locks.Mode(mode)
		}
	}
	return l
}

func (fs *filesystem) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	l, err := fs.Locks.Test(fs.handles.get(in.Fh).key, lockOf(in))
	out.Lk = fuse.FileLock{Start: l.Start, End: l.End, Typ: lockTypes[l.Mode], Pid: l.Pid}
	return fs.status(err)
}

func (fs *filesystem) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	return fs.setLock(in, fs.Locks.Try)
}

func (fs *filesystem) SetLkw(cancel <-chan struct{}, in *fuse.LkIn) fuse.Status {
	return fs.setLock(in, func(k locks.Key, l locks.Lock) error { return fs.Locks.Wait(k, l, cancel) })
}

func (fs *filesystem) setLock(in *fuse.LkIn, set func(locks.Key, locks.Lock) error) fuse.Status {
	h, l := fs.handles.get(in.Fh), lockOf(in)
	exchangeCache(h)
	err := set(h.key, l)
	if err == nil && l.Mode != locks.Unlock {
		exchangeCache(h)
	}
	return fs.status(err)
}

// exchangeCache makes the locks of a passthrough file carry data, as those of other files do by themselves:
// it writes back this node's cache and drops it. An error comes back from the file's writes and its close.
// It does not stop a lock from changing hands, or the other ranks would wait for ever.
func exchangeCache(h *handle) {
	if p, ok := h.content.(interface{ Deliver() error }); ok {
		_ = p.Deliver()
	}
}

// deliverIfLocked precedes a close's dropping of locks, which may guard what another descriptor wrote.
func (fs *filesystem) deliverIfLocked(h *handle) {
	if fs.Locks.Taken(h.key) {
		exchangeCache(h)
	}
}
