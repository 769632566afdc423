package fusefs

import (
	"path"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/checkpoint"
)

func (fs *filesystem) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	fs.walks.Leave(in.Pid, in.NodeId) // later calls may start from here
	// Listing waits for the first read, since most directories are opened only as a place to start from.
	if attr, _ := fs.inodes.Recall(in.NodeId, in.Pid); attr.Mode&0o444 != 0o444 {
		access := fuse.AccessIn{InHeader: in.InHeader, Mask: unix.R_OK}
		if status := fs.Access(nil, &access); !status.Ok() {
			return status
		}
	}
	fh, err := fs.handles.reserve(inodes.Other)
	if err == nil {
		fs.handles.put(&handle{fh: fh})
		out.Fh = fh
	}
	return fs.status(err)
}

// A listing has the backing's entries, and after them the block names.
type listing struct {
	entries []fuse.DirEntry
	blocks  checkpoint.Listing
	real    map[string]bool // the entries that have a block's name
}

// ReadDir serves a listing that is made anew each time the directory is read from its start.
func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	h := fs.handles.get(in.Fh)
	h.mu.Lock()
	defer h.mu.Unlock()
	if in.Offset == 0 || h.listing == nil {
		_, dir := fs.inodes.Get(in.NodeId)
		var err error
		if h.listing, err = fs.list(dir); err != nil {
			return fs.status(err)
		}
	}
	l := h.listing
	stored := uint64(len(l.entries))
	for _, e := range l.entries[min(in.Offset, stored):] {
		if !out.AddDirEntry(e) {
			return fuse.OK
		}
	}
	for position, name := range l.blocks.From(int64(max(in.Offset, stored) - stored)) {
		if !l.real[name] && !out.AddDirEntry(fuse.DirEntry{Name: name, Mode: unix.S_IFREG, Off: stored + uint64(position) + 1}) {
			break
		}
	}
	return fuse.OK
}

func (fs *filesystem) list(dir string) (*listing, error) {
	blocks, err := fs.Blocks.List(dir)
	if err != nil {
		return nil, err
	}
	stored, err := fs.Backing.List(dir)
	if err != nil {
		return nil, err
	}
	l := &listing{blocks: blocks, real: map[string]bool{}, entries: append(make([]fuse.DirEntry, 0, 2+len(stored)),
		fuse.DirEntry{Name: ".", Mode: unix.S_IFDIR, Ino: fs.inodes.Number(dir)},
		fuse.DirEntry{Name: "..", Mode: unix.S_IFDIR, Ino: fs.inodes.Number(path.Dir(dir))})}
	for _, e := range stored {
		name := join(dir, e.Name)
		if !fs.hidden(name, e.Name) {
			l.entries = append(l.entries, fuse.DirEntry{Name: e.Name, Mode: e.Type, Ino: e.Ino})
		}
		if fs.Blocks.IsBlock(name) {
			l.real[e.Name] = true
		}
	}
	return l, nil
}

func (fs *filesystem) ReleaseDir(in *fuse.ReleaseIn) { fs.handles.drop(in.Fh) }

func (fs *filesystem) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	_, dir := fs.inodes.Get(in.NodeId)
	return fs.status(fs.Backing.SyncDir(dir))
}
