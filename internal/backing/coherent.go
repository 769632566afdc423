package backing

import (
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
	if f.coherent == 0 || statAt(f.kernel, f.coherent, identity, f.fd, "", &st) != nil || st.Dev != f.coherent {
		_ = unix.Fadvise(f.fd, 0, 0, unix.FADV_DONTNEED)   // fails only for pipes, which have no cache
		_ = statAt(f.kernel, 0, everything, f.fd, "", &st) // a read would stop at the cached size
	}
}
