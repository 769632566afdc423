package backing

import (
	"strconv"

	"golang.org/x/sys/unix"
)

// Inode reaches the attributes of one backing object, whatever becomes of its name. It is the object's
// magic link in /proc, which is the only way to use a descriptor that was opened without access rights.
type Inode string

func inodeOf(fd int) Inode { return Inode("/proc/self/fd/" + strconv.Itoa(fd)) }

// WithInode calls do with the object of that name, which may be a symbolic link.
func (d *Dir) WithInode(name string, do func(Inode) error) error {
	fd, err := d.open(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer d.leave(fd)
	return do(inodeOf(fd))
}

// Stat is stat(2).
func (i Inode) Stat() (st unix.Stat_t, err error) {
	err = retry(func() error { return unix.Stat(string(i), &st) })
	return st, err
}

// Access is access(2).
func (i Inode) Access(mask uint32) error { return unix.Access(string(i), mask) }

// Chmod is chmod(2).
func (i Inode) Chmod(mode uint32) error { return unix.Chmod(string(i), mode) }

// Chown is chown(2).
func (i Inode) Chown(uid, gid int) error { return unix.Chown(string(i), uid, gid) }

// SetTimes is utimensat(2).
func (i Inode) SetTimes(atime, mtime unix.Timespec) error {
	return unix.UtimesNanoAt(unix.AT_FDCWD, string(i), []unix.Timespec{atime, mtime}, 0)
}

// GetXattr is getxattr(2).
func (i Inode) GetXattr(name string, into []byte) (int, error) {
	return unix.Getxattr(string(i), name, into)
}

// ListXattr is listxattr(2).
func (i Inode) ListXattr(into []byte) (int, error) { return unix.Listxattr(string(i), into) }

// SetXattr is setxattr(2).
func (i Inode) SetXattr(name string, value []byte, flags int) error {
	return unix.Setxattr(string(i), name, value, flags)
}

// RemoveXattr is removexattr(2).
func (i Inode) RemoveXattr(name string) error { return unix.Removexattr(string(i), name) }
