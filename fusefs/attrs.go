package fusefs

import (
	"errors"
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/control"
)

// bufferHint is the st_blksize of a shuffled file, which stdio and Python take as their buffer's size.
// Lustre's megabytes would be read back at every fseek, and a page costs a trip through FUSE for each.
const bufferHint = 32 << 10

func (c *Config) attrOf(st *unix.Stat_t, k inodes.Kind) fuse.Attr {
	a := fuse.Attr{
		Ino: st.Ino, Size: uint64(st.Size), Blocks: uint64(st.Blocks), Blksize: uint32(st.Blksize),
		Mode: st.Mode, Nlink: uint32(st.Nlink), Owner: fuse.Owner{Uid: st.Uid, Gid: st.Gid}, Rdev: uint32(st.Rdev),
		Atime: uint64(st.Atim.Sec), Atimensec: uint32(st.Atim.Nsec),
		Mtime: uint64(st.Mtim.Sec), Mtimensec: uint32(st.Mtim.Nsec),
		Ctime: uint64(st.Ctim.Sec), Ctimensec: uint32(st.Ctim.Nsec),
	}
	if k == inodes.Shuffled {
		a.Blksize = bufferHint
	}
	if c.Namespace != nil {
		// The namespace knows no other user or group, and the kernel refuses to write a file whose owner it
		// does not know. The backing checks the real permissions.
		a.Owner = self
	}
	return a
}

var self = fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}

func (fs *filesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.Flags()&fuse.FUSE_GETATTR_FH != 0 {
		return fs.status(fs.beforeRead(fs.handles.get(in.Fh()), &out.Attr))
	}
	var fresh bool
	if out.Attr, fresh = fs.inodes.Recall(in.NodeId, in.Pid); fresh {
		return fuse.OK
	}
	n, path, h := fs.inodes.Borrow(in.NodeId)
	defer h.giveBack()
	var err error
	fs.afterWalk(&in.InHeader, path, func() { err = fs.describe(n, path, h, &out.Attr) })
	if errors.Is(err, unix.ENOENT) {
		if _, ok := fs.Blocks.StandIn(path, in.Pid); ok {
			err = nil
		}
	}
	n.Pages.Told(int64(out.Size))
	return fs.status(err)
}

// describe brings an inode's latest attributes up to date.
func (fs *filesystem) describe(n *inode, path string, h *handle, attr *fuse.Attr) (err error) {
	var st unix.Stat_t
	switch {
	case n.Kind == inodes.Control:
		st = control.Stat()
	case h != nil:
		st, err = h.content.Stat()
	case n.Format == unix.S_IFDIR:
		st, err = fs.Backing.Stat(path)
		if errors.Is(err, unix.ENOENT) || err == nil && st.Ino != attr.Ino && n.ID != fuse.FUSE_ROOT_ID {
			attr.Nlink = 0 // removed, and still open or someone's working directory
			return nil
		}
	default:
		st, _, err = fs.stat(path)
	}
	if err == nil && st.Mode&unix.S_IFMT != n.Format {
		err = unix.ESTALE // the kernel looks the name up again
	}
	if err == nil {
		*attr = fs.attrOf(&st, n.Kind)
	}
	return err
}

// withObject calls do with the backing object of an inode. Blocks have none, and give the answer virtual.
func (fs *filesystem) withObject(id uint64, virtual error, do func(backing.Inode) error) error {
	n, path, h := fs.inodes.Borrow(id)
	defer h.giveBack()
	switch {
	case n.Kind == inodes.Block || n.Kind == inodes.Control:
		return virtual
	case h != nil:
		return do(h.content.Inode())
	}
	return fs.Backing.WithInode(path, do)
}

func (fs *filesystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr, _ = fs.inodes.Recall(in.NodeId, in.Pid)
	n, path, h := fs.inodes.Borrow(in.NodeId)
	defer h.giveBack()
	var err error
	valid := in.Valid
	if size, ok := in.GetSize(); ok {
		valid &^= fuse.FATTR_ATIME | fuse.FATTR_MTIME // truncating sets them
		if fh, ok := in.GetFh(); ok {
			own := fs.handles.get(fh)
			own.writtenBy(in.Pid)
			err = fs.truncateOpen(own, path, int64(size))
		} else if err = fs.stillNamed(h, path); err == nil {
			err = fs.truncatePath(n.Kind, path, int64(size), in.Pid)
		}
	}
	// A later flush would move the time again.
	if err == nil && valid&fuse.FATTR_MTIME != 0 && n.Kind == inodes.Shuffled {
		if h != nil {
			err = h.content.(shuffled).Drain()
		} else {
			err = fs.Node.Drain(path)
		}
	}
	if err == nil && valid&(fuse.FATTR_MODE|fuse.FATTR_UID|fuse.FATTR_GID|fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 {
		err = fs.withObject(in.NodeId, nil, func(object backing.Inode) error { return setAttrs(object, in, valid) })
	}
	if err == nil {
		err = fs.describe(n, path, h, &out.Attr)
		n.Pages.Told(int64(out.Size))
	}
	return fs.status(err)
}

func setAttrs(object backing.Inode, in *fuse.SetAttrIn, valid uint32) (err error) {
	if valid&(fuse.FATTR_UID|fuse.FATTR_GID) != 0 {
		uid, _ := in.GetUID() // all ones if absent, which chown takes as "leave alone"
		gid, _ := in.GetGID()
		err = object.Chown(int(int32(uid)), int(int32(gid)))
	}
	if mode, ok := in.GetMode(); ok && err == nil {
		err = object.Chmod(mode)
	}
	if valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 && err == nil {
		err = object.SetTimes(
			timespec(valid&fuse.FATTR_ATIME != 0, valid&fuse.FATTR_ATIME_NOW != 0, in.Atime, in.Atimensec),
			timespec(valid&fuse.FATTR_MTIME != 0, valid&fuse.FATTR_MTIME_NOW != 0, in.Mtime, in.Mtimensec))
	}
	return err
}

func timespec(set, now bool, sec uint64, nsec uint32) unix.Timespec {
	switch {
	case !set:
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	case now:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	}
	return unix.Timespec{Sec: int64(sec), Nsec: int64(nsec)}
}

func (fs *filesystem) Access(_ <-chan struct{}, in *fuse.AccessIn) fuse.Status {
	fs.walks.Leave(in.Pid, in.NodeId) // later calls may start from here, after a chdir
	var virtual error
	if in.Mask&unix.X_OK != 0 {
		virtual = unix.EACCES
	}
	return fs.status(fs.withObject(in.NodeId, virtual, func(object backing.Inode) error { return object.Access(in.Mask) }))
}

func (fs *filesystem) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, into []byte) (uint32, fuse.Status) {
	if name == "security.capability" { // older kernels ask before each write, and the mount is nosuid
		return 0, fuse.ENOATTR
	}
	var n int
	err := fs.withObject(in.NodeId, unix.ENODATA, func(object backing.Inode) (err error) {
		n, err = fs.getXattr(object, name, into)
		return err
	})
	return uint32(max(n, 0)), fs.status(err)
}

func (fs *filesystem) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, into []byte) (uint32, fuse.Status) {
	var n int
	err := fs.withObject(in.NodeId, nil, func(object backing.Inode) (err error) {
		n, err = object.ListXattr(into)
		return err
	})
	return uint32(max(n, 0)), fs.status(err)
}

func (fs *filesystem) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if fs.isLayoutAttr(name) {
		return fs.status(fs.setLayoutAttr(in, value))
	}
	return fs.status(fs.withObject(in.NodeId, unix.ENOTSUP, func(object backing.Inode) error {
		return object.SetXattr(name, value, int(in.Flags))
	}))
}

func (fs *filesystem) RemoveXAttr(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.status(fs.withObject(in.NodeId, unix.ENODATA, func(object backing.Inode) error { return object.RemoveXattr(name) }))
}
