package backing

import (
	"errors"
	"path"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// This file is how a path reaches the kernel without any link in it being followed.

// errWalk says that a path has to be opened one element at a time.
var errWalk = errors.New("openat2 has no answer")

// noOpenat2 is set on kernels before Linux 5.6, which many clusters run.
var noOpenat2 atomic.Bool

// openWhole opens a confined path in one call. Whatever may be the fault of the call itself, such as a
// container's refusal, is errWalk. So is a link, since the error does not say which element it was.
func (d *Dir) openWhole(name string, flags int, mode uint32) (fd int, err error) {
	if noOpenat2.Load() {
		return -1, errWalk
	}
	how := unix.OpenHow{Flags: uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC), Resolve: unix.RESOLVE_NO_SYMLINKS}
	if flags&unix.O_CREAT != 0 {
		how.Mode = uint64(mode)
	}
	err = retry(func() (err error) {
		fd, err = unix.Openat2(d.fd, name, &how)
		return err
	})
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ENOSYS:
		noOpenat2.Store(true)
		return -1, errWalk
	case unix.EPERM, unix.EINVAL, unix.ELOOP, unix.ENAMETOOLONG:
		return -1, errWalk
	}
	return fd, err
}

func (d *Dir) openat(dir int, name string, flags int, mode uint32) (fd int, err error) {
	err = retry(func() (err error) {
		fd, err = d.opts.Kernel.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, mode)
		return err
	})
	return fd, err
}

// enter opens a directory as a place to start from. The caller must leave it.
func (d *Dir) enter(dir string) (int, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY
	if strings.Contains(dir, "/") {
		if fd, err := d.openWhole(dir, flags, 0); !errors.Is(err, errWalk) {
			return fd, err
		}
	}
	fd := d.fd
	for element := range strings.SplitSeq(dir, "/") {
		next, err := d.openat(fd, element, flags, 0)
		d.leave(fd)
		if fd = next; err != nil {
			return -1, err
		}
	}
	return fd, nil
}

func (d *Dir) leave(fd int) {
	if fd != d.fd {
		_ = unix.Close(fd) // O_PATH: there is nothing to flush
	}
}

// walk calls do with the parent directory of name and its last element.
func (d *Dir) walk(name string, do func(parent int, leaf string) error) (err error) {
	if !Confined(name) {
		return unix.EINVAL
	}
	parent := d.fd
	if slash := strings.LastIndexByte(name, '/'); slash >= 0 {
		if parent, err = d.enter(name[:slash]); err != nil {
			return err
		}
		defer d.leave(parent)
		name = name[slash+1:]
	}
	return retry(func() error { return do(parent, name) })
}

// walked counts, for each directory, the callers that are within Walked.
type walked struct {
	mu   sync.Mutex
	dirs map[string]int
}

func (w *walked) add(dir string, n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.dirs == nil {
		w.dirs = map[string]int{}
	}
	if w.dirs[dir] += n; w.dirs[dir] == 0 {
		delete(w.dirs, dir)
	}
}

func (w *walked) hasParentOf(name string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.dirs) > 0 && len(name) < unix.PathMax && Confined(name) && w.dirs[path.Dir(name)] > 0
}

// Walked is for a caller that has just seen each element of dir to be a directory. While do runs, Stat
// of a name in dir takes one call at any depth. A link that replaced one of those elements at that very
// moment would be followed, so nothing but Stat takes this way.
func (d *Dir) Walked(dir string, do func()) {
	d.walked.add(dir, 1)
	defer d.walked.add(dir, -1)
	do()
}
