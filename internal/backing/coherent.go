package backing

import (
	"slices"

	"golang.org/x/sys/unix"
)

// coherentTypes are the filesystems whose cached pages never outlive another node's write: local ones,
// Lustre and GPFS. Dropping their pages would only make warm reads cold.
var coherentTypes = []uint32{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
	0x0BD00BD0, 0x47504653,
}

// coherentDevice returns the device of a directory on such a filesystem, and otherwise 0.
func coherentDevice(dir int) uint64 {
	var fs unix.Statfs_t
	var st unix.Stat_t
	if unix.Fstatfs(dir, &fs) != nil || unix.Fstat(dir, &st) != nil || !slices.Contains(coherentTypes, uint32(fs.Type)) {
		return 0
	}
	return st.Dev
}

func (f *file) DropCache() {
	var st unix.Stat_t // another filesystem may be mounted within the directory
	if f.coherent == 0 || unix.Fstat(f.fd, &st) != nil || st.Dev != f.coherent {
		_ = unix.Fadvise(f.fd, 0, 0, unix.FADV_DONTNEED) // fails only for pipes, which have no cache
	}
}
