package backing

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// directAlign suits every page size that Lustre clients use.
const directAlign = 64 << 10

// direct is a further descriptor of a file, with O_DIRECT. It is opened when first wanted.
type direct struct {
	opening sync.Once
	fd      atomic.Int64
	usable  atomic.Bool // it is open, and has not refused a transfer
}

// open returns the descriptor, if the filesystem allows one.
func (d *direct) open(f *file, access int) (int, bool) {
	d.opening.Do(func() {
		// A FUSE server hears only of the flags given to open. It should keep its cache for writes, but
		// not read ahead: on GlusterFS that fetched every byte twice.
		clientOnly := f.onFUSE && access == unix.O_WRONLY
		flags := access | unix.O_CLOEXEC
		if !clientOnly {
			flags |= unix.O_DIRECT
		}
		fd, err := f.kernel.Openat(unix.AT_FDCWD, string(f.Inode()), flags, 0)
		if err != nil {
			return
		}
		if d.fd.Store(int64(fd)); clientOnly {
			_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT)
		}
		d.usable.Store(err == nil)
	})
	return int(d.fd.Load()), d.usable.Load()
}

// do calls call with the descriptor, if there is one.
func (d *direct) do(call func(fd int) error) error {
	if fd := d.fd.Load(); fd != 0 {
		return call(int(fd))
	}
	return nil
}

// transfer moves the aligned middle of p through the descriptor, and the rest through the file's own.
func (d *direct) transfer(f *file, access int, move func(fd int, p []byte, off int64) (int, error), p []byte, off int64) (done int, err error) {
	head := int(-off & (directAlign - 1))
	body := max(len(p)-head, 0) &^ (directAlign - 1)
	if body > 0 && (f.access == access || f.access == unix.O_RDWR) {
		if fd, ok := d.open(f, access); ok {
			if done, err = move(f.fd, p[:head], off); err != nil {
				return done, err
			}
			n, err := move(fd, p[head:head+body], off+int64(head))
			if done += n; errors.Is(err, unix.EINVAL) {
				d.usable.Store(false)
			} else if err != nil {
				return done, err
			}
		}
	}
	n, err := move(f.fd, p[done:], off+int64(done))
	return done + n, err
}

func (f *file) WriteDirect(p []byte, off int64) (int, error) {
	return f.writing.transfer(f, unix.O_WRONLY, f.write, p, off)
}

// Over FUSE, cached pages would be dropped before they were used, and filling them is one more copy.

func (f *file) WriteBulk(p []byte, off int64) (int, error) {
	if f.onFUSE {
		return f.WriteDirect(p, off)
	}
	return f.WriteAt(p, off)
}

func (f *file) ReadBulk(p []byte, off int64) (int, error) {
	if f.onFUSE {
		return f.reading.transfer(f, unix.O_RDONLY, f.read, p, off)
	}
	return f.ReadAt(p, off)
}
