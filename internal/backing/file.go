package backing

import (
	"errors"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/layout"
)

// File is an open backing file. It is safe for concurrent use until Close.
type File interface {
	io.ReaderAt
	io.WriterAt
	// WriteDirect is WriteAt past the page cache, as far as alignment and the filesystem allow. The
	// address of p must be congruent to off modulo the page size.
	WriteDirect(p []byte, off int64) (int, error)
	// ReadBulk and WriteBulk are ReadAt and WriteAt for bytes that this node will not want again.
	ReadBulk(p []byte, off int64) (int, error)
	WriteBulk(p []byte, off int64) (int, error)
	// SetAppend sets or clears O_APPEND, under which WriteAt ignores its offset.
	SetAppend(on bool) error
	Truncate(size int64) error
	// Allocate is fallocate(2).
	Allocate(mode uint32, off, n int64) error
	Sync() error
	// On Lustre, WriteBack on every node that wrote, and then Commit on any one, do what Sync on all would.
	// docs/lustre.md says why.
	WriteBack() error
	Commit() error
	// Flush makes this node's writes visible to other nodes, as closing the file would.
	Flush() error
	// DropCache forgets what this node has cached of the file, unless the filesystem keeps that true.
	DropCache()
	Stat() (unix.Stat_t, error)
	// Identify is Stat without the size, block count and modification time, which are dear on Lustre.
	Identify() (unix.Stat_t, error)
	Inode() Inode
	// Components returns the file's Lustre layout, or nil on any other filesystem.
	Components() []layout.Component
	Close() error
}

type file struct {
	fd       int
	name     string
	access   int
	fault    Fault
	kernel   lustre.Kernel
	lustre   *lustre.FS
	coherent uint64
	onFUSE   bool

	reading, writing direct
}

func (f *file) do(op Op, call func() error) error {
	err := f.fault.at(op, f.name)
	if err == nil {
		err = retry(call)
	}
	return wrap(string(op), f.name, err)
}

func (f *file) ReadAt(p []byte, off int64) (int, error) { return f.read(f.fd, p, off) }

func (f *file) read(fd int, p []byte, off int64) (done int, err error) {
	for done < len(p) {
		var n int
		if err := f.do(OpRead, func() (err error) { n, err = unix.Pread(fd, p[done:], off+int64(done)); return err }); err != nil {
			return done, err
		}
		if n == 0 {
			return done, io.EOF
		}
		done += n
	}
	return done, nil
}

func (f *file) WriteAt(p []byte, off int64) (int, error) { return f.write(f.fd, p, off) }

func (f *file) write(fd int, p []byte, off int64) (done int, err error) {
	for done < len(p) {
		rest, n := p[done:], 0
		if err = f.fault.at(OpWrite, f.name); errors.Is(err, io.ErrShortWrite) {
			rest, err = rest[:(len(rest)+1)/2], nil
		}
		if err == nil {
			pwrite := func() (err error) { n, err = f.kernel.Pwrite(fd, rest, off+int64(done)); return err }
			if err = retry(pwrite); f.lustre.Supply(fd, err) {
				err = retry(pwrite)
			}
		}
		if err == nil && n == 0 {
			err = io.ErrShortWrite
		}
		if err != nil {
			return done, wrap("write", f.name, err)
		}
		done += n
	}
	return done, nil
}

func (f *file) SetAppend(on bool) error {
	flags, err := unix.FcntlInt(uintptr(f.fd), unix.F_GETFL, 0)
	if flags &^= unix.O_APPEND; on {
		flags |= unix.O_APPEND
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(f.fd), unix.F_SETFL, flags)
	}
	return wrap("fcntl", f.name, err)
}

func (f *file) Truncate(size int64) error {
	return f.do(OpTruncate, func() error { return unix.Ftruncate(f.fd, size) })
}

func (f *file) Allocate(mode uint32, off, n int64) error {
	return f.do(OpAllocate, func() error {
		if err := unix.Fallocate(f.fd, mode, off, n); !f.lustre.Supply(f.fd, err) {
			return err
		}
		return unix.Fallocate(f.fd, mode, off, n)
	})
}

// A filesystem may hold back writes, and their errors, for each descriptor.
func (f *file) Sync() error {
	return f.do(OpSync, func() error { return errors.Join(f.writing.do(closeCopy), f.kernel.Fsync(f.fd)) })
}

// Lustre keeps some errors of writing back for the next close, so this ends with one.
func (f *file) WriteBack() error {
	return f.do(OpSync, func() error { return errors.Join(f.kernel.WriteBack(f.fd), closeCopy(f.fd)) })
}

// Lustre's fsync visits the objects in the layout that this node has cached, which lacks any component that
// another node has reached since. Asking for the size brings it up to date. And a recent client syncs the inode
// only if it has changed it itself, so this one sets the access time to what it is.
func (f *file) Commit() error {
	st, err := f.Stat()
	if err != nil {
		return err
	}
	// Only the file's owner may, but another user's file is not one that the job has created.
	if err := f.kernel.SetAccessTime(f.fd, st.Atim); err != nil && !errors.Is(err, fs.ErrPermission) {
		return wrap(string(OpSync), f.name, err)
	}
	return f.Sync()
}

func (f *file) Flush() error {
	return f.do(OpClose, func() error { return errors.Join(f.writing.do(closeCopy), closeCopy(f.fd)) })
}

func closeCopy(fd int) error {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.Close(dup)
}

func (f *file) Inode() Inode { return inodeOf(f.fd) }

func (f *file) Components() []layout.Component { return f.lustre.Components(f.fd, f.name) }

func (f *file) Close() error {
	err := f.fault.at(OpClose, f.name)
	return wrap("close", f.name, errors.Join(err, f.reading.do(unix.Close), f.writing.do(unix.Close), unix.Close(f.fd)))
}
