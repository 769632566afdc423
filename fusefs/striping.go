package fusefs

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/backing/lustre"
)

// This file passes the calls of "lfs setstripe" and "lfs getstripe" on to a Lustre backing.

// delayLayout leaves a new file's layout for its creator to set, until done is called. O_ASYNC is what the
// kernel lets through of O_LOV_DELAY_CREATE.
func (fs *filesystem) delayLayout(path string, flags uint32) (done func()) {
	if l := fs.Backing.Lustre(); l != nil && flags&unix.O_ASYNC != 0 {
		return l.Delay(path)
	}
	return func() {}
}

func (fs *filesystem) isLayoutAttr(name string) bool {
	return name == lustre.LayoutAttr && fs.Backing.Lustre() != nil
}

func (fs *filesystem) getXattr(object backing.Inode, name string, into []byte) (int, error) {
	if fs.isLayoutAttr(name) {
		return fs.Backing.Lustre().GetByAttr(string(object), into)
	}
	return object.GetXattr(name, into)
}

func (fs *filesystem) setLayoutAttr(in *fuse.SetXAttrIn, value []byte) error {
	return fs.setLayout(in.NodeId, func(object string) error { return fs.Backing.Lustre().SetByAttr(object, value, int(in.Flags)) })
}

func (fs *filesystem) setLayout(id uint64, set func(object string) error) error {
	_, path := fs.inodes.Get(id)
	var err error = lustre.Refusal("a checkpoint's file is made anew each time that it is written; stripe its directory, or " + lustre.UseFlags)
	if _, final := fs.Rules.MatchFile(path); !final {
		err = fs.withObject(id, err, func(object backing.Inode) error { return set(string(object)) })
	}
	return fs.explainRefusal(path, err)
}

// explainRefusal logs what the caller cannot be told through an errno.
func (fs *filesystem) explainRefusal(path string, err error) error {
	if _, ok := errors.AsType[lustre.Refusal](err); ok {
		fs.Log.Warn().Str("file", path).Msgf("a call for Lustre's striping is refused: %v", err)
	}
	return err
}

// layoutIoctl returns ENOTTY for any other request, and on any other filesystem.
func (fs *filesystem) layoutIoctl(in *fuse.IoctlIn, reply []byte) (err error) {
	l, memory := fs.Backing.Lustre(), callerMemory{int(in.Pid), uintptr(in.Arg)}
	n, path := fs.inodes.Get(in.NodeId)
	isDir := n.Format == unix.S_IFDIR
	get := func(object backing.Inode) error {
		layout, err := l.GetByIoctl(string(object), memory, !isDir)
		copy(reply, layout) // the kernel writes the reply over the first bytes
		return err
	}
	switch {
	case l == nil:
		return unix.ENOTTY
	case in.Cmd == lustre.IoctlSetLayout:
		return fs.setLayout(in.NodeId, func(object string) error { return l.SetByIoctl(object, memory) })
	case in.Cmd == lustre.IoctlGetLayout:
		err = fs.withObject(in.NodeId, unix.ENODATA, get)
	case in.Cmd == lustre.IoctlGetByName && isDir:
		var name string
		if name, err = memory.name(); err == nil {
			path, err = fs.child(in.NodeId, name, unix.ENOENT)
		}
		if err == nil && fs.Blocks.IsBlock(path) {
			err = unix.ENODATA
		} else if err == nil {
			err = fs.Backing.WithInode(path, get)
		}
	default:
		return unix.ENOTTY
	}
	return fs.explainRefusal(path, err)
}

// callerMemory is where the argument of an ioctl points. FUSE carries only as many bytes as the request's number
// says, which for Lustre's is 8. The kernel keeps the caller, even a killed one, until it has the reply.
type callerMemory struct {
	thread  int
	address uintptr
}

func (m callerMemory) ReadAt(p []byte, off int64) (int, error) {
	return m.move(unix.ProcessVMReadv, p, off)
}

func (m callerMemory) WriteAt(p []byte, off int64) (int, error) {
	return m.move(unix.ProcessVMWritev, p, off)
}

func (m callerMemory) move(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), p []byte, off int64) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := call(m.thread, []unix.Iovec{{Base: &p[0], Len: uint64(len(p))}}, []unix.RemoteIovec{{Base: m.address + uintptr(off), Len: len(p)}}, 0)
	switch {
	case err != nil && !errors.Is(err, unix.EFAULT):
		return 0, lustre.Refusal(fmt.Sprintf("this system does not let the daemon reach the caller's memory (%v); %s", err, lustre.UseFlags))
	case n < len(p):
		return max(n, 0), unix.EFAULT
	}
	return n, nil
}

// name reads a file's name, which may end just before memory does.
func (m callerMemory) name() (string, error) {
	var buf [unix.NAME_MAX + 1]byte
	n, err := m.ReadAt(buf[:], 0)
	name, _, ended := bytes.Cut(buf[:n], []byte{0})
	switch {
	case !ended && err != nil:
		return "", err
	case !ended:
		return "", unix.ENAMETOOLONG
	case strings.Contains(string(name), "/"):
		return "", unix.EINVAL
	}
	return string(name), nil
}
