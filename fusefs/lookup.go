package fusefs

import (
	"errors"
	"path"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/control"
)

// kindOf says what would serve a regular file of this name.
func (fs *filesystem) kindOf(path string) inodes.Kind {
	switch {
	case fs.Blocks.IsBlock(path):
		return inodes.Block
	case fs.Rules.Passthrough(path):
		return inodes.Passthrough
	}
	return inodes.Shuffled
}

// stat is lstat(2) as the job sees it.
func (fs *filesystem) stat(path string) (st unix.Stat_t, k inodes.Kind, err error) {
	if k = fs.kindOf(path); k == inodes.Block {
		st, err = fs.Blocks.Stat(path)
	} else if err = fs.Blocks.Await(path); err == nil && k == inodes.Passthrough {
		st, err = fs.Backing.Stat(path)
	} else if err == nil {
		st, err = fs.Node.Stat(path)
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		k = inodes.Other
	}
	// Files are told apart by inode number, which another filesystem would repeat.
	if err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR && st.Dev != fs.device {
		fs.crossing.Do(func() {
			fs.Log.Warn().Str("path", path).Msg("another filesystem is mounted inside the backing directory; it cannot be reached through lexfs")
		})
		err = unix.EXDEV
	}
	return st, k, err
}

// found is what stat says of a name.
type found struct {
	st   unix.Stat_t
	kind inodes.Kind
}

func (fs *filesystem) entry(path string, k inodes.Kind, st *unix.Stat_t, thread uint32, out *fuse.EntryOut) *inode {
	out.Attr = fs.attrOf(st, k)
	n := fs.inodes.Enter(path, k, &out.Attr, thread)
	out.NodeId, out.Generation = n.ID, n.ID
	return n
}

func (fs *filesystem) lookup(path string, thread uint32, out *fuse.EntryOut) error {
	// When many ranks open one name at once, each inode that is handed out makes the others look it up
	// again. They share the work, which would otherwise grow with the square of the ranks.
	f, err := fs.lookups.Do(path, func() (f found, err error) {
		f.st, f.kind, err = fs.stat(path)
		return f, err
	})
	if errors.Is(err, unix.ENOENT) {
		if st, ok := fs.Blocks.StandIn(path, thread); ok {
			f, err = found{st, fs.kindOf(path)}, nil
		}
	}
	if err == nil {
		fs.entry(path, f.kind, &f.st, thread, out)
	}
	return err
}

// afterWalk calls do, in which a stat of name is cheap if the caller has just looked up the directory that
// its request is about.
func (fs *filesystem) afterWalk(in *fuse.InHeader, name string, do func()) {
	if fs.walks.Leave(in.Pid, in.NodeId) {
		fs.Backing.Walked(path.Dir(name), do)
		return
	}
	do()
}

func (fs *filesystem) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if name == control.Name && in.NodeId == fuse.FUSE_ROOT_ID {
		st := control.Stat()
		out.NodeId, out.Attr = inodes.ControlID, fs.attrOf(&st, inodes.Control)
		return fuse.OK
	}
	path, err := fs.child(in.NodeId, name, unix.ENOENT)
	if err == nil {
		err = fs.openAhead(in.Pid, path)
	}
	if err == nil {
		fs.afterWalk(in, path, func() { err = fs.lookup(path, in.Pid, out) })
	}
	if err == nil && out.Mode&unix.S_IFMT == unix.S_IFDIR {
		fs.walks.Arrive(in.Pid, out.NodeId)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		fs.attempts.Add(1)
	}
	return fs.status(err)
}

func (fs *filesystem) Forget(id, lookups uint64) { fs.inodes.Forget(id, lookups) }
