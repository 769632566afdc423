// Package backing is the real directory under a job and its files.
//
// Every call is relative to one descriptor, because the job's own mount may lie over the directory.
// Paths are slash-separated, "." being the top. None can leave the directory, and no symbolic link is
// ever followed, so neither a peer nor another user can redirect a write.
package backing

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

// Options tunes a Dir.
type Options struct {
	Fault    Fault
	Striping lustre.Striping // for new files on Lustre, but not those made through Sub
	Kernel   lustre.Kernel   // nil for the real one
}

// Dir is an open backing directory. It is safe for concurrent use.
type Dir struct {
	fd       int
	path     string
	opts     Options
	lustre   *lustre.FS // nil on any other filesystem
	coherent uint64     // see coherentDevice
	onFUSE   bool
	walked   walked
}

// OpenDir opens a backing directory. Links in this one path are the user's own, and are followed.
func OpenDir(name string, o Options) (*Dir, error) {
	abs, err := filepath.Abs(name)
	if err == nil {
		abs, err = filepath.EvalSymlinks(abs)
	}
	if err != nil {
		return nil, err
	}
	fd, err := unix.Open(abs, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, wrap("open", name, err)
	}
	if o.Kernel == nil {
		o.Kernel = lustre.Linux{}
	}
	return &Dir{fd: fd, path: abs, opts: o, lustre: lustre.Probe(o.Kernel, fd, o.Striping), coherent: coherentDevice(fd), onFUSE: typeOf(fd) == unix.FUSE_SUPER_MAGIC}, nil
}

// Path returns the directory's absolute path, for messages. It may lead into the mount.
func (d *Dir) Path() string { return d.path }

// Lustre returns nil on any other filesystem.
func (d *Dir) Lustre() *lustre.FS { return d.lustre }

// Close closes the directory. Its open files stay usable.
func (d *Dir) Close() error { return unix.Close(d.fd) }

// Confined reports whether name is a clean path within a directory. Names need not be UTF-8.
func Confined(name string) bool {
	return filepath.IsLocal(name) && path.Clean(name) == name && !strings.ContainsRune(name, 0)
}

func wrap(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (d *Dir) at(op Op, verb, name string, do func(parent int, leaf string) error) error {
	err := d.opts.Fault.at(op, name)
	if err == nil {
		err = d.walk(name, do)
	}
	return wrap(verb, name, err)
}

func (d *Dir) open(name string, flags int, mode uint32) (fd int, err error) {
	if err := d.opts.Fault.at(OpOpen, name); err != nil {
		return -1, wrap("open", name, err)
	}
	if d.lustre == nil && strings.Contains(name, "/") && Confined(name) { // a layout depends on the parent
		if fd, err = d.openWhole(name, flags, mode); !errors.Is(err, errWalk) {
			return fd, wrap("open", name, err)
		}
	}
	err = d.walk(name, func(parent int, leaf string) (err error) {
		fd, err = d.lustre.Open(parent, name, flags, mode, func(flags int) (int, error) {
			return d.openat(parent, leaf, flags, mode)
		})
		return err
	})
	return fd, wrap("open", name, err)
}

// Open opens a regular file with the flags of open(2).
func (d *Dir) Open(name string, flags int, mode uint32) (File, error) {
	flags |= unix.O_NONBLOCK // a pipe planted under the name must not hang the daemon
	fd, err := d.open(name, flags, mode)
	if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
		fd, err = d.open(name, flags&^unix.O_CREAT, 0) // GlusterFS, after losing a race to create
	}
	if err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags&^unix.O_NONBLOCK); err != nil {
		return nil, errors.Join(wrap("open", name, err), unix.Close(fd))
	}
	return &file{fd: fd, name: name, access: flags & unix.O_ACCMODE, fault: d.opts.Fault, kernel: d.opts.Kernel, lustre: d.lustre, coherent: d.coherent, onFUSE: d.onFUSE}, nil
}

// Sub opens a directory within this one.
func (d *Dir) Sub(name string) (*Dir, error) {
	fd, err := d.open(name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return &Dir{fd: fd, path: filepath.Join(d.path, name), opts: d.opts, lustre: d.lustre.Unstriped(), coherent: d.coherent, onFUSE: d.onFUSE}, nil
}

// Statfs describes the filesystem.
func (d *Dir) Statfs() (st unix.Statfs_t, err error) {
	err = retry(func() error { return unix.Fstatfs(d.fd, &st) })
	return st, wrap("statfs", d.path, err)
}

// Entry is one name in a directory.
type Entry struct {
	Name string
	Ino  uint64
	Type uint32 // the S_IFMT bits, or 0 where the filesystem does not say
}

// List returns a directory's entries in the order of their names, without "." and "..".
func (d *Dir) List(name string) ([]Entry, error) {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer d.leave(fd)
	var entries []Entry
	buf := make([]byte, 32<<10)
	for {
		var n int
		if err := retry(func() (err error) { n, err = unix.Getdents(fd, buf); return err }); err != nil {
			return nil, wrap("list", name, err)
		}
		if n == 0 {
			slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(a.Name, b.Name) })
			return entries, nil
		}
		entries = appendEntries(entries, buf[:n])
	}
}

// ReadFile returns a whole file, or EFBIG if it is longer than limit.
func (d *Dir) ReadFile(name string, limit int64) ([]byte, error) {
	f, err := d.Open(name, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	b, err := io.ReadAll(io.NewSectionReader(f, 0, limit+1))
	if int64(len(b)) > limit {
		b, err = nil, wrap("read", name, unix.EFBIG)
	}
	return b, errors.Join(err, f.Close())
}

// SyncDir makes a directory's names durable.
func (d *Dir) SyncDir(name string) error {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	f := file{fd: fd, name: name, fault: d.opts.Fault, kernel: d.opts.Kernel}
	return errors.Join(f.Sync(), f.Close())
}
