package fusefs

import (
	"errors"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/previous"
)

// hiddenPrefix starts the names of a job's state, of unpublished checkpoints and of the control file.
const hiddenPrefix = ".lexfs-"

func join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// child returns the path of a name in a directory, or the given refusal if the mount hides it.
func (fs *filesystem) child(dir uint64, name string, refusal error) (string, error) {
	_, parent := fs.inodes.Get(dir)
	path := join(parent, name)
	if fs.hidden(path, name) {
		return "", refusal
	}
	return path, nil
}

func (fs *filesystem) hidden(path, name string) bool {
	return strings.HasPrefix(name, hiddenPrefix) || path == fs.self
}

// creationMode returns the mode to pass to the backing, and the bits that the daemon's umask will take
// from it although the caller's would not. Where the two agree the backing decides, so default ACLs apply.
func (fs *filesystem) creationMode(mode, umask uint32) (_, lost uint32) {
	if umask != fs.umask {
		mode &^= umask
		lost = mode & fs.umask
	}
	return mode, lost
}

func restoreMode(object backing.Inode, lost uint32) error {
	st, err := object.Stat()
	if err != nil {
		return err
	}
	return object.Chmod(st.Mode&0o7777 | lost)
}

// add makes a name with create, and looks it up.
func (fs *filesystem) add(in *fuse.InHeader, name string, lost uint32, out *fuse.EntryOut, create func(path string) error) fuse.Status {
	path, err := fs.child(in.NodeId, name, unix.EPERM)
	if err == nil {
		err = create(path)
	}
	if err == nil && lost != 0 {
		err = fs.Backing.WithInode(path, func(object backing.Inode) error { return restoreMode(object, lost) })
	}
	if err == nil {
		err = fs.lookup(path, in.Pid, out)
	}
	return fs.status(err)
}

func (fs *filesystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	mode, lost := fs.creationMode(in.Mode, in.Umask)
	return fs.add(&in.InHeader, name, lost, out, func(path string) error { return fs.Backing.Mkdir(path, mode) })
}

func (fs *filesystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	mode, lost := fs.creationMode(in.Mode, in.Umask)
	return fs.add(&in.InHeader, name, lost, out, func(path string) error {
		if fs.Blocks.IsBlock(path) { // a rank's bytes would go to it, and not to the checkpoint
			return unix.EPERM
		}
		return fs.Backing.Mknod(path, mode, int(in.Rdev))
	})
}

func (fs *filesystem) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(in, name, 0, out, func(path string) error { return fs.Backing.Symlink(target, path) })
}

func (fs *filesystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	n, from, h := fs.inodes.Borrow(in.Oldnodeid)
	defer h.giveBack()
	if n.Kind == inodes.Control {
		return fuse.EPERM
	}
	if err := fs.stillNamed(h, from); err != nil {
		return fs.status(err)
	}
	return fs.add(&in.InHeader, name, 0, out, func(to string) error { return fs.Blocks.Link(from, to, in.Pid) })
}

// stillNamed fails if path no longer leads to the file that h, if any, has open. A call that came by way
// of /proc/self/fd had no lookup, and must not act on whatever has taken the name.
func (fs *filesystem) stillNamed(h *handle, path string) error {
	if h == nil || h.key.Ino == 0 {
		return nil
	}
	st, err := fs.Backing.Stat(path)
	if errors.Is(err, unix.ENOENT) || err == nil && st.Ino != h.key.Ino {
		return unix.ESTALE
	}
	return err
}

func (fs *filesystem) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	_, path := fs.inodes.Get(in.NodeId)
	target, err := fs.Backing.Readlink(path)
	if errors.Is(err, unix.EINVAL) && !fs.isSecondTry(in.Pid) { // replaced since the lookup
		fs.keepRetry(in.Pid, retry{})
		err = unix.ESTALE
	}
	return []byte(target), fs.status(err)
}

func (fs *filesystem) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.remove(in, name, func(path string) error {
		if err := fs.Previous.Before(previous.Remove, path); err != nil {
			return err
		}
		return fs.Blocks.Unlink(path)
	})
}

func (fs *filesystem) Rmdir(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.remove(in, name, func(path string) error {
		blocks, err := fs.Blocks.List(path)
		if err != nil {
			return err
		}
		for range blocks.From(0) {
			return unix.ENOTEMPTY
		}
		return fs.Backing.Rmdir(path)
	})
}

func (fs *filesystem) remove(in *fuse.InHeader, name string, do func(path string) error) fuse.Status {
	path, err := fs.child(in.NodeId, name, unix.EPERM)
	if err == nil {
		err = do(path)
	}
	if err == nil {
		fs.inodes.Unlink(path)
	}
	return fs.status(err)
}

func (fs *filesystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	from, fromErr := fs.child(in.NodeId, oldName, unix.EPERM)
	to, toErr := fs.child(in.Newdir, newName, unix.EPERM)
	if err := errors.Join(fromErr, toErr); err != nil {
		return fs.status(err)
	}
	if strings.HasPrefix(fs.self, from+"/") || strings.HasPrefix(fs.self, to+"/") {
		return fuse.EBUSY
	}
	// A kept copy that is being put back must not be replaced first.
	if in.Flags == 0 && from != to+rules.PreviousSuffix {
		if err := fs.Previous.Before(previous.Remove, to); err != nil {
			return fs.status(err)
		}
	}
	tree := fs.inodes.IsDir(from) || fs.inodes.IsDir(to)
	err := fs.Blocks.Rename(from, to, uint(in.Flags), in.Pid)
	if err == nil {
		fs.inodes.Move(from, to, uint(in.Flags), tree)
	}
	return fs.status(err)
}
