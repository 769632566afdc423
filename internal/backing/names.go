package backing

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Mkdir makes a directory.
func (d *Dir) Mkdir(name string, mode uint32) error {
	return d.at(OpName, "mkdir", name, func(parent int, leaf string) error { return unix.Mkdirat(parent, leaf, mode) })
}

// Mknod makes a pipe, socket, device or empty file.
func (d *Dir) Mknod(name string, mode uint32, dev int) error {
	return d.at(OpName, "mknod", name, func(parent int, leaf string) error { return unix.Mknodat(parent, leaf, mode, dev) })
}

// Unlink removes a name that is not a directory's.
func (d *Dir) Unlink(name string) error {
	return d.at(OpName, "unlink", name, func(parent int, leaf string) error { return unix.Unlinkat(parent, leaf, 0) })
}

// Rmdir removes an empty directory.
func (d *Dir) Rmdir(name string) error {
	return d.at(OpName, "rmdir", name, func(parent int, leaf string) error {
		return unix.Unlinkat(parent, leaf, unix.AT_REMOVEDIR)
	})
}

// Symlink makes name a symbolic link to target.
func (d *Dir) Symlink(target, name string) error {
	return d.at(OpName, "symlink", name, func(parent int, leaf string) error { return unix.Symlinkat(target, parent, leaf) })
}

// Readlink returns the target of a symbolic link.
func (d *Dir) Readlink(name string) (target string, err error) {
	err = d.at(OpStat, "readlink", name, func(parent int, leaf string) error {
		buf := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(parent, leaf, buf)
		target = string(buf[:max(n, 0)])
		return err
	})
	return target, err
}

// Rename is renameat2(2).
func (d *Dir) Rename(from, to string, flags uint) error {
	return d.at(OpName, "rename", from, func(fromDir int, fromLeaf string) error {
		return d.walk(to, func(toDir int, toLeaf string) error {
			return unix.Renameat2(fromDir, fromLeaf, toDir, toLeaf, flags)
		})
	})
}

// Link gives a file a second name.
func (d *Dir) Link(from, to string) error {
	return d.at(OpName, "link", from, func(fromDir int, fromLeaf string) error {
		return d.walk(to, func(toDir int, toLeaf string) error { return unix.Linkat(fromDir, fromLeaf, toDir, toLeaf, 0) })
	})
}

// appendEntries decodes the kernel's linux_dirent64 records. Package os would drop the inode numbers,
// and would look up unknown types by a path that may lead into the mount.
func appendEntries(entries []Entry, b []byte) []Entry {
	const lengthAt, typeAt, nameAt = 16, 18, 19
	for len(b) > 0 {
		length := binary.NativeEndian.Uint16(b[lengthAt:])
		if name := unix.ByteSliceToString(b[nameAt:length]); name != "." && name != ".." {
			entries = append(entries, Entry{name, binary.NativeEndian.Uint64(b), uint32(b[typeAt]) << 12})
		}
		b = b[length:]
	}
	return entries
}
