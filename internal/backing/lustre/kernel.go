// Package lustre reads and sets the layouts of Lustre files, with no library and no cgo.
//
// A layout affects only speed. So where lexfs chooses one, whatever is unknown or refused gives one warning
// and plain behaviour. Where a program asks for one through the mount, it is granted or fails.
package lustre

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SuperMagic is the type that statfs gives for Lustre.
const SuperMagic = 0x0BD00BD0

// LayoutAttr is the extended attribute that holds a file's layout, or a directory's default.
const LayoutAttr = "lustre.lov"

// The ioctls for layouts, as amd64 and arm64 encode them. Each takes a pointer to more than its number says.
const (
	IoctlSetLayout = 0x4008669A // LL_IOC_LOV_SETSTRIPE
	IoctlGetLayout = 0x4008669B // LL_IOC_LOV_GETSTRIPE
	IoctlGetByName = 0xC0086915 // IOC_MDC_GETFILESTRIPE, on the file's directory
)

const (
	maxLayout = 64 << 10
	// delayCreate is O_LOV_DELAY_CREATE: the open does not give the file its directory's layout.
	delayCreate = unix.O_NOCTTY | unix.O_ASYNC
	// getOSTCount is LL_IOC_GETOBDCOUNT, as amd64 and arm64 encode it.
	getOSTCount = 0x800866A8
)

// Kernel is the system calls to which Lustre gives a meaning of its own. Tests put a fake here.
type Kernel interface {
	Openat(dir int, name string, flags int, mode uint32) (int, error)
	Pwrite(fd int, p []byte, off int64) (int, error)
	Fsync(fd int) error
	// WriteBack returns when the servers have this node's dirty pages. They need not have committed them.
	WriteBack(fd int) error
	SetAccessTime(fd int, to unix.Timespec) error
	Statx(dir int, name string, flags, mask int) (unix.Statx_t, error)
	Fstatfs(fd int, st *unix.Statfs_t) error
	Getxattr(path, name string, into []byte) (int, error)
	Fsetxattr(fd int, name string, value []byte, flags int) error
	IoctlGetUint32(fd int, request uint) (uint32, error)
	Ioctl(fd int, request uint, argument []byte) error
}

// Linux is the real Kernel.
type Linux struct{}

func (Linux) Openat(dir int, name string, flags int, mode uint32) (int, error) {
	return unix.Openat(dir, name, flags, mode)
}

func (Linux) Pwrite(fd int, p []byte, off int64) (int, error) { return unix.Pwrite(fd, p, off) }

func (Linux) Fsync(fd int) error { return unix.Fsync(fd) }

func (Linux) WriteBack(fd int) error {
	if waitsForEveryPage() {
		err := unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
		if !errors.Is(err, unix.ENOSYS) && !errors.Is(err, unix.EPERM) { // a container's filter
			return err
		}
	}
	return unix.Fsync(fd)
}

// Before Linux 5.2 sync_file_range may only start the writing, and Lustre then queues pages that nothing waits for.
var waitsForEveryPage = sync.OnceValue(func() bool {
	var u unix.Utsname
	return unix.Uname(&u) == nil && atLeast(unix.ByteSliceToString(u.Release[:]), 5, 2)
})

func atLeast(release string, major, minor int) bool {
	var a, b int
	_, err := fmt.Sscanf(release, "%d.%d", &a, &b)
	return err == nil && (a > major || a == major && b >= minor)
}

func (Linux) SetAccessTime(fd int, to unix.Timespec) error {
	return unix.UtimesNano("/proc/self/fd/"+strconv.Itoa(fd), []unix.Timespec{to, {Nsec: unix.UTIME_OMIT}})
}

func (Linux) Statx(dir int, name string, flags, mask int) (st unix.Statx_t, err error) {
	err = unix.Statx(dir, name, flags, mask, &st)
	return st, err
}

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

func (Linux) Ioctl(fd int, request uint, argument []byte) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(request), uintptr(unsafe.Pointer(&argument[0]))); errno != 0 {
		return errno
	}
	return nil
}

// readLayout goes through /proc because fgetxattr refuses an O_PATH descriptor. It asks once, with room
// for the largest layout, since a layout can grow between two calls.
func readLayout(k Kernel, fd int) (lov, error) {
	buf := attrBuffers.Get().(*[maxLayout]byte)
	defer attrBuffers.Put(buf)
	n, err := k.Getxattr("/proc/self/fd/"+strconv.Itoa(fd), LayoutAttr, buf[:])
	if err != nil {
		return lov{}, err
	}
	return parse(buf[:n])
}

var attrBuffers = sync.Pool{New: func() any { return new([maxLayout]byte) }}
