package fusefs

import (
	"path"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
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

// ReadDir serves a listing that is made anew each time the directory is read from its start.
func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	h := fs.handles.get(in.Fh)
	h.mu.Lock()
	defer h.mu.Unlock()
	if in.Offset == 0 || h.entries == nil {
		_, dir := fs.inodes.Get(in.NodeId)
		var err error
		if h.entries, err = fs.list(dir); err != nil {
			return fs.status(err)
		}
	}
	for _, e := range h.entries[min(in.Offset, uint64(len(h.entries))):] {
		if !out.AddDirEntry(e) {
			break
		}
	}
	return fuse.OK
}

func (fs *filesystem) list(dir string) ([]fuse.DirEntry, error) {
	blocks, err := fs.Blocks.List(dir)
	if err != nil {
		return nil, err
	}
	stored, err := fs.Backing.List(dir)
	if err != nil {
		return nil, err
	}
	entries := append(make([]fuse.DirEntry, 0, 2+len(stored)+len(blocks)),
		fuse.DirEntry{Name: ".", Mode: unix.S_IFDIR, Ino: fs.inodes.Number(dir)},
		fuse.DirEntry{Name: "..", Mode: unix.S_IFDIR, Ino: fs.inodes.Number(path.Dir(dir))})
	unlisted := make(map[string]bool, len(blocks))
	for _, name := range blocks {
		unlisted[name] = true
	}
	for _, e := range stored {
		if !fs.hidden(join(dir, e.Name), e.Name) {
			entries = append(entries, fuse.DirEntry{Name: e.Name, Mode: e.Type, Ino: e.Ino})
			delete(unlisted, e.Name)
		}
	}
	for _, name := range blocks {
		if unlisted[name] {
			entries = append(entries, fuse.DirEntry{Name: name, Mode: unix.S_IFREG})
			delete(unlisted, name)
		}
	}
	return entries, nil
}

func (fs *filesystem) ReleaseDir(in *fuse.ReleaseIn) { fs.handles.drop(in.Fh) }

func (fs *filesystem) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	_, dir := fs.inodes.Get(in.NodeId)
	return fs.status(fs.Backing.SyncDir(dir))
}
