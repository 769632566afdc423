package home

import (
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Lookup says what a stat of the backing file cannot know.
func (h *Home) Lookup(ino uint64) (reply proto.LookupReply, err error) {
	if r := h.ofInode(ino); r != nil {
		_, err = r.size()
		r.mu.Lock()
		reply = proto.LookupReply{Buffered: !r.info.Stored, Size: r.info.Size, Modified: r.lastWrite, Writers: r.opens.Writers > 0}
		r.mu.Unlock()
	}
	reply.Clock, reply.Changed = h.readClock(ino)
	return reply, err
}

// StoreInode drains or syncs a file, if it has a record.
func (h *Home) StoreInode(req proto.StoreRequest) error {
	if r := h.ofInode(req.Ino); r != nil {
		return r.Store(req.Durable)
	}
	return nil
}

func under(dir, path string) bool { return dir == "." || strings.HasPrefix(path, dir+"/") }

// SyncUnder syncs the files under a directory. One that has lost its name may have another there.
func (h *Home) SyncUnder(dir string) error {
	return parallel.Each(h.all(), parallel.Files, func(r *Record) error {
		r.mu.Lock()
		i, unlinked := r.info, r.unlinked
		r.mu.Unlock()
		if !under(dir, i.Path) && !unlinked {
			return nil
		}
		if err := r.Store(true); err != nil {
			return &fs.PathError{Op: "sync", Path: i.Label(), Err: err}
		}
		return nil
	})
}

// Moved follows a rename or an unlink.
func (h *Home) Moved(m proto.Move) error {
	if (m.To != "" || m.From != "") && !backing.Confined(m.To) {
		return proto.ErrMalformed
	}
	h.noteMove(m)
	if m.From == "" {
		if r := h.ofInode(m.Ino); r != nil {
			r.rename(func(string) string { return m.To })
		}
		return nil
	}
	for _, r := range h.all() {
		r.rename(func(path string) string {
			if under(m.From, path) {
				return m.To + path[len(m.From):]
			} else if m.Flags&unix.RENAME_EXCHANGE != 0 && under(m.To, path) {
				return m.From + path[len(m.To):]
			}
			return path
		})
	}
	return nil
}

// noteMove is for opens that are on their way, and will bring a path that no longer leads to their file.
func (h *Home) noteMove(m proto.Move) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	for i := range h.moved {
		if m.From != "" || uint64(i) == m.Ino%uint64(len(h.moved)) {
			h.moved[i] = h.clock
		}
	}
}

func (h *Home) movedSince(ino, clock uint64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.moved[ino%uint64(len(h.moved))] > clock
}

// rename replaces the record's path by what to returns for it. An empty one means that it was unlinked.
func (r *Record) rename(to func(string) string) {
	r.mu.Lock()
	path := to(r.info.Path)
	if path == "" {
		r.unlinked = true
		r.schedule()
	}
	moved := path != "" && path != r.info.Path
	if moved {
		r.info.Path = path
		r.info.Version++
	}
	r.mu.Unlock()
	if moved {
		_ = r.journal() // an error sticks to the file
		r.notify(r.everyMember())
	}
}
