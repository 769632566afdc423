package backing

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

// What a stat asks for. On Lustre a size or a modification time costs a request, called a glimpse, to each
// of the file's objects, and leaves a lock there that the object's writer must have revoked.
const (
	identity   = unix.STATX_TYPE | unix.STATX_MODE | unix.STATX_NLINK | unix.STATX_UID | unix.STATX_GID | unix.STATX_INO | unix.STATX_ATIME | unix.STATX_CTIME
	everything = unix.STATX_BASIC_STATS
)

// Stat is lstat(2).
func (d *Dir) Stat(name string) (unix.Stat_t, error) { return d.stat(name, everything) }

// Identify is Stat without a regular file's size, block count and modification time.
func (d *Dir) Identify(name string) (unix.Stat_t, error) { return d.stat(name, identity) }

func (d *Dir) stat(name string, mask int) (st unix.Stat_t, err error) {
	stat := func(parent int, rest string) error { return statAt(d.opts.Kernel, d.coherent, mask, parent, rest, &st) }
	if !d.walked.hasParentOf(name) {
		err = d.at(OpStat, "stat", name, stat)
		return st, err
	}
	if err = d.opts.Fault.at(OpStat, name); err == nil {
		err = retry(func() error { return stat(d.fd, name) })
	}
	return st, wrap("stat", name, err)
}

func (f *file) Stat() (unix.Stat_t, error) { return f.stat(everything) }

func (f *file) Identify() (unix.Stat_t, error) { return f.stat(identity) }

func (f *file) stat(mask int) (st unix.Stat_t, err error) {
	err = f.do(OpStat, func() error { return statAt(f.kernel, f.coherent, mask, f.fd, "", &st) })
	return st, err
}

// statAt is lstat(2), or fstat(2) if name is empty. Where caches are not coherent it asks the server: a
// size from before another node's flush would have the next write land on that node's bytes.
func statAt(k lustre.Kernel, coherent uint64, mask, dir int, name string, st *unix.Stat_t) error {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	sync := unix.AT_STATX_SYNC_AS_STAT
	if coherent == 0 {
		sync = unix.AT_STATX_FORCE_SYNC
	}
	x, err := k.Statx(dir, name, flags|unix.AT_NO_AUTOMOUNT|sync, mask)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // an old kernel, or a container's filter
		return unix.Fstatat(dir, name, st, flags)
	}
	when := func(t unix.StatxTimestamp) unix.Timespec { return unix.Timespec{Sec: t.Sec, Nsec: int64(t.Nsec)} }
	*st = unix.Stat_t{
		Dev: unix.Mkdev(x.Dev_major, x.Dev_minor), Rdev: unix.Mkdev(x.Rdev_major, x.Rdev_minor), Ino: x.Ino,
		Mode: uint32(x.Mode), Uid: x.Uid, Gid: x.Gid, Atim: when(x.Atime), Ctim: when(x.Ctime),
	}
	// Local filesystems give these unasked. Dropping them makes a caller that relies on them fail everywhere.
	if mask == everything || x.Mode&unix.S_IFMT != unix.S_IFREG {
		st.Size, st.Blocks, st.Mtim = int64(x.Size), int64(x.Blocks), when(x.Mtime)
	}
	assign(&st.Nlink, x.Nlink)
	assign(&st.Blksize, x.Blksize)
	return err
}

// assign sets a field whose type depends on the architecture.
func assign[T int32 | uint32 | int64 | uint64](to *T, v uint32) { *to = T(v) }
