// Package guard narrows the kernel's allow_other option to the mount's user and root.
//
// The kernel caches no names, so a user who cannot look one up reaches only the top directory. The methods
// here are all the calls that could reveal or change that directory.
package guard

import "github.com/hanwen/go-fuse/v2/fuse"

// Admit returns fs, closed to all users but uid and root.
func Admit(fs fuse.RawFileSystem, uid uint32) fuse.RawFileSystem { return guarded{fs, uid} }

type guarded struct {
	fuse.RawFileSystem
	uid uint32
}

func (g guarded) stranger(c fuse.Caller) bool { return c.Uid != g.uid && c.Uid != 0 }

func (g guarded) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Lookup(cancel, in, name, out)
}

func (g guarded) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.GetAttr(cancel, in, out)
}

func (g guarded) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.SetAttr(cancel, in, out)
}

func (g guarded) Access(cancel <-chan struct{}, in *fuse.AccessIn) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Access(cancel, in)
}

func (g guarded) OpenDir(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.OpenDir(cancel, in, out)
}

func (g guarded) SetXAttr(cancel <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.SetXAttr(cancel, in, name, value)
}

func (g guarded) RemoveXAttr(cancel <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.RemoveXAttr(cancel, in, name)
}

func (g guarded) GetXAttr(cancel <-chan struct{}, in *fuse.InHeader, name string, into []byte) (uint32, fuse.Status) {
	if g.stranger(in.Caller) {
		return 0, fuse.EACCES
	}
	return g.RawFileSystem.GetXAttr(cancel, in, name, into)
}

func (g guarded) ListXAttr(cancel <-chan struct{}, in *fuse.InHeader, into []byte) (uint32, fuse.Status) {
	if g.stranger(in.Caller) {
		return 0, fuse.EACCES
	}
	return g.RawFileSystem.ListXAttr(cancel, in, into)
}

func (g guarded) Create(cancel <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Create(cancel, in, name, out)
}

func (g guarded) Mkdir(cancel <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Mkdir(cancel, in, name, out)
}

func (g guarded) Mknod(cancel <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Mknod(cancel, in, name, out)
}

func (g guarded) Symlink(cancel <-chan struct{}, in *fuse.InHeader, target string, name string, out *fuse.EntryOut) fuse.Status {
	if g.stranger(in.Caller) {
		return fuse.EACCES
	}
	return g.RawFileSystem.Symlink(cancel, in, target, name, out)
}
