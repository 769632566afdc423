// Package fusefs turns FUSE operations into calls on shuffle, checkpoint and backing.
//
// Names and attributes have no lifetime in the kernel, and files use direct I/O. Only descriptors that may be
// mapped go through the page cache: those of passthrough files, and read-only ones of files that nobody writes.
//
// Each calling thread has its own inode for a regular file; package inodes says why. An inode is reached through
// one of its open handles if it has any, which works whatever has become of its name, and otherwise by its path.
//
// A signal to the caller cancels its request. Only waits for a lock or a control reply heed that: a write
// is never left half done.
//
// A process must not use the mount that it serves. The package exports only what mountctl needs, and none of
// it is meant for other programs.
package fusefs

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/door"
	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/fusefs/internal/pages"
	"github.com/lexfs/lexfs/fusefs/internal/walks"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/control"
	"github.com/lexfs/lexfs/internal/wire"
)

// filesystem serves one mount. What it leaves to the embedded default, the kernel either emulates
// (lseek, statx, copy_file_range) or refuses (O_TMPFILE).
type filesystem struct {
	fuse.RawFileSystem
	Config

	umask  uint32 // the daemon's own
	device uint64 // the backing directory's
	self   string // the mount point's path in the backing, if it lies inside

	inodes  *inodes.Table[*handle]
	handles *handles
	retries retries
	pages   pages.Cache
	walks   walks.Table
	space   space
	lookups coalesce.Group[string, found]

	door     *door.Door // nil if there is none
	attempts atomic.Int64
	views    atomic.Int64
	controls control.Files
	crossing sync.Once
}

// status is the one place where an error becomes an errno.
func (fs *filesystem) status(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	errno, ok := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, wire.ErrDead):
		return fuse.EIO
	case !ok || errno == 0 || errno > unix.EHWPOISON: // the kernel drops a reply with a private errno
		fs.Log.Warn().Err(err).Msg("a call fails with EIO")
		return fuse.EIO
	case errno == syscall.ENOSYS: // the kernel would stop sending the operation, and fake success for some
		return fuse.ENOTSUP
	}
	return fuse.Status(errno)
}
