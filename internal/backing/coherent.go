package backing

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

// coherentTypes are the filesystems whose cached pages never outlive another node's write: local ones,
// Lustre and GPFS. Dropping their pages would only make warm reads cold.
var coherentTypes = []uint32{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
	lustre.SuperMagic, 0x47504653,
}

// typeOf returns the magic number of a descriptor's filesystem, or 0.
func typeOf(fd int) uint32 {
	var fs unix.Statfs_t
	if unix.Fstatfs(fd, &fs) != nil {
		return 0
	}
	return uint32(fs.Type)
}

// coherentDevice returns the device of a directory on such a filesystem, and otherwise 0.
func coherentDevice(dir int) uint64 {
	var st unix.Stat_t
	if unix.Fstat(dir, &st) != nil || !slices.Contains(coherentTypes, typeOf(dir)) {
		return 0
	}
	return st.Dev
}

func (f *file) DropCache() {
	var st unix.Stat_t // another filesystem may be mounted within the directory
	if f.coherent == 0 || unix.Fstat(f.fd, &st) != nil || st.Dev != f.coherent {
		_ = unix.Fadvise(f.fd, 0, 0, unix.FADV_DONTNEED) // fails only for pipes, which have no cache
		_ = statAt(0, f.fd, "", &st)                     // a read would stop at the cached size
	}
}

// statAt is lstat(2), or fstat(2) if name is empty. Where caches are not coherent it asks the server: a
// size from before another node's flush would have the next write land on that node's bytes.
func statAt(coherent uint64, dir int, name string, st *unix.Stat_t) error {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	if coherent != 0 {
		return unix.Fstatat(dir, name, st, flags)
	}
	var x unix.Statx_t
	err := unix.Statx(dir, name, flags|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &x)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // an old kernel, or a container's filter
		return unix.Fstatat(dir, name, st, flags)
	}
	when := func(t unix.StatxTimestamp) unix.Timespec { return unix.Timespec{Sec: t.Sec, Nsec: int64(t.Nsec)} }
	*st = unix.Stat_t{
		Dev: unix.Mkdev(x.Dev_major, x.Dev_minor), Rdev: unix.Mkdev(x.Rdev_major, x.Rdev_minor), Ino: x.Ino,
		Mode: uint32(x.Mode), Uid: x.Uid, Gid: x.Gid, Size: int64(x.Size), Blocks: int64(x.Blocks),
		Atim: when(x.Atime), Mtim: when(x.Mtime), Ctim: when(x.Ctime),
	}
	assign(&st.Nlink, x.Nlink)
	assign(&st.Blksize, x.Blksize)
	return err
}

// assign sets a field whose type depends on the architecture.
func assign[T int32 | uint32 | int64 | uint64](to *T, v uint32) { *to = T(v) }
