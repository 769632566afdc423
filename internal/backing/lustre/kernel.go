// Package lustre reads and sets the layouts of Lustre files, with no library and no cgo.
//
// A layout affects only speed. So whatever is unknown or refused gives one warning and plain behaviour.
package lustre

import (
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// SuperMagic is the type that statfs gives for Lustre.
const SuperMagic = 0x0BD00BD0

const (
	layoutAttr = "lustre.lov"
	maxLayout  = 64 << 10
	// delayCreate is O_LOV_DELAY_CREATE: the open does not give the file its directory's layout.
	delayCreate = unix.O_NOCTTY | unix.O_ASYNC
	// getOSTCount is LL_IOC_GETOBDCOUNT, as amd64 and arm64 encode it.
	getOSTCount = 0x800866A8
)

// Kernel is the system calls to which Lustre gives a meaning of its own. Tests put a fake here.
type Kernel interface {
	Openat(dir int, name string, flags int, mode uint32) (int, error)
	Pwrite(fd int, p []byte, off int64) (int, error)
	Fstatfs(fd int, st *unix.Statfs_t) error
	Getxattr(path, name string, into []byte) (int, error)
	Fsetxattr(fd int, name string, value []byte, flags int) error
	IoctlGetUint32(fd int, request uint) (uint32, error)
}

// Linux is the real Kernel.
type Linux struct{}

func (Linux) Openat(dir int, name string, flags int, mode uint32) (int, error) {
	return unix.Openat(dir, name, flags, mode)
}

func (Linux) Pwrite(fd int, p []byte, off int64) (int, error) { return unix.Pwrite(fd, p, off) }

func (Linux) Fstatfs(fd int, st *unix.Statfs_t) error { return unix.Fstatfs(fd, st) }

func (Linux) Getxattr(path, name string, into []byte) (int, error) {
	return unix.Getxattr(path, name, into)
}

func (Linux) Fsetxattr(fd int, name string, value []byte, flags int) error {
	return unix.Fsetxattr(fd, name, value, flags)
}

func (Linux) IoctlGetUint32(fd int, request uint) (uint32, error) {
	return unix.IoctlGetUint32(fd, request)
}

// readLayout goes through /proc because fgetxattr refuses an O_PATH descriptor. It asks once, with room
// for the largest layout, since a layout can grow between two calls.
func readLayout(k Kernel, fd int) (lov, error) {
	buf := attrBuffers.Get().(*[maxLayout]byte)
	defer attrBuffers.Put(buf)
	n, err := k.Getxattr("/proc/self/fd/"+strconv.Itoa(fd), layoutAttr, buf[:])
	if err != nil {
		return lov{}, err
	}
	return parse(buf[:n])
}

var attrBuffers = sync.Pool{New: func() any { return new([maxLayout]byte) }}
