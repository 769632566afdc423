package fusefs

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// kind says what serves an inode.
type kind uint8

const (
	kindOther kind = iota // a directory, link, pipe or socket
	kindShuffled
	kindPassthrough
	kindBlock
	kindControl
)

const (
	controlID = fuse.FUSE_ROOT_ID + 1

	// freshFor bounds the age of a lookup's answer when it is used for the getattr of the same stat(2).
	freshFor = 5 * time.Millisecond
)

// inode is an inode as the kernel knows it. A file may have many, which share an inode number.
type inode struct {
	id     uint64
	kind   kind
	format uint32 // the S_IFMT bits, which the kernel does not let change
	thread uint32 // the caller that it was made for, or 0 if it is shared

	reads atomic.Uint32 // through the page cache

	// Guarded by inodes.mu.
	path    string
	attr    fuse.Attr // the latest
	fresh   time.Time // until when attr may answer one getattr
	lookups uint64
	handles []*handle // all of one file
}

// inodes is the table of the inodes that the kernel has not forgotten. Ids are never reused.
type inodes struct {
	mu     sync.Mutex
	byID   map[uint64]*inode
	byPath map[string][]*inode // lacks those that were unlinked through this node
	last   uint64
}

func newInodes(root *unix.Stat_t) *inodes {
	top := &inode{id: fuse.FUSE_ROOT_ID, format: unix.S_IFDIR, path: ".", attr: attrOf(root, kindOther)}
	control := &inode{id: controlID, kind: kindControl, format: unix.S_IFREG, path: controlName}
	return &inodes{
		byID:   map[uint64]*inode{top.id: top, control.id: control},
		byPath: map[string][]*inode{".": {top}},
		last:   controlID,
	}
}

// get returns an inode and its path. The kernel names only inodes that it has not forgotten.
func (t *inodes) get(id uint64) (*inode, string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	n.fresh = time.Time{}
	return n, n.path
}

// enter counts one lookup of the inode that a thread is to have for an object.
func (t *inodes) enter(path string, k kind, attr *fuse.Attr, thread uint32) *inode {
	t.mu.Lock()
	defer t.mu.Unlock()
	known := t.byPath[path]
	// A program is shared while nobody here writes it. The ranks that run it then share its pages, and
	// their /proc/self/exe keeps its name.
	program := attr.Mode&0o111 != 0 && attr.Size > 0 && !slices.ContainsFunc(known, (*inode).writable)
	if k == kindOther || k == kindPassthrough || program {
		thread = 0
	}
	format := attr.Mode & unix.S_IFMT
	i := slices.IndexFunc(known, func(n *inode) bool {
		// A block's number outlasts its generation, so an open one may not be what the name now means.
		return n.thread == thread && n.attr.Ino == attr.Ino && n.kind == k && n.format == format &&
			(k != kindBlock || len(n.handles) == 0)
	})
	if i < 0 {
		t.last++
		i, known = len(known), append(known, &inode{id: t.last, kind: k, format: format, thread: thread, path: path})
		t.byID[t.last], t.byPath[path] = known[i], known
	}
	n := known[i]
	n.lookups++
	n.attr = *attr
	if thread != 0 {
		n.fresh = time.Now().Add(freshFor)
	}
	return n
}

func (n *inode) writable() bool {
	return slices.ContainsFunc(n.handles, func(h *handle) bool { return h.flags&unix.O_ACCMODE != unix.O_RDONLY })
}

func (t *inodes) forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	if n == nil || id <= controlID {
		return
	}
	if n.lookups -= lookups; n.lookups == 0 {
		delete(t.byID, id)
		t.place(n.path, slices.DeleteFunc(t.byPath[n.path], func(other *inode) bool { return other == n }))
	}
}

func (t *inodes) place(path string, known []*inode) {
	if len(known) == 0 {
		delete(t.byPath, path)
		return
	}
	t.byPath[path] = known
}

// recall returns an inode's latest attributes, and whether they were just looked up for this stat(2).
func (t *inodes) recall(id uint64, thread uint32) (_ fuse.Attr, fresh bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	fresh = n.thread == thread && len(n.handles) == 0 && time.Now().Before(n.fresh)
	n.fresh = time.Time{}
	return n.attr, fresh
}

// number returns the inode number of a directory that the kernel knows, or 0.
func (t *inodes) number(path string) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known := t.byPath[path]; len(known) > 0 {
		return known[len(known)-1].attr.Ino
	}
	return 0
}

// unlink keeps a name's inodes from being handed out again: the kernel has marked them dead, and the
// backing may reuse their number.
func (t *inodes) unlink(path string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byPath, path)
}

// move follows a rename. With tree it moves everything below the names too.
func (t *inodes) move(from, to string, flags uint, tree bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	moved := map[string][]*inode{}
	take := func(from, to string) {
		moved[to] = t.byPath[from]
		delete(t.byPath, from)
		if !tree {
			return
		}
		prefix := from + "/"
		for path, known := range t.byPath {
			if rest, ok := strings.CutPrefix(path, prefix); ok {
				moved[to+"/"+rest] = known
				delete(t.byPath, path)
			}
		}
	}
	take(from, to)
	if flags&unix.RENAME_EXCHANGE != 0 {
		take(to, from)
	}
	for path, known := range moved {
		for _, n := range known {
			n.path = path
		}
		if path != to { // what was there has been replaced
			known = append(known, t.byPath[path]...)
		}
		t.place(path, known)
	}
}

// isDir reports whether the kernel knows a directory by this name.
func (t *inodes) isDir(path string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(t.byPath[path], func(n *inode) bool { return n.format == unix.S_IFDIR })
}

// attach ties a handle to an inode. If the name has come to mean another file since the lookup, the inode
// follows it, unless it has the old file open.
func (t *inodes) attach(n *inode, h *handle) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(n.handles) > 0 && n.handles[0].key != h.key {
		return unix.ESTALE
	}
	if h.key.Ino != 0 {
		n.attr.Ino = h.key.Ino
	}
	h.inode, n.handles, n.fresh = n, append(n.handles, h), time.Time{}
	return nil
}

// detach returns once nobody is borrowing the handle.
func (t *inodes) detach(h *handle) {
	t.mu.Lock()
	h.inode.handles = slices.DeleteFunc(h.inode.handles, func(other *handle) bool { return other == h })
	t.mu.Unlock()
	h.borrowed.Wait()
}

// borrow is get, and also returns one of the inode's open handles, or nil. The caller must give it back.
func (t *inodes) borrow(id uint64) (*inode, string, *handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	n.fresh = time.Time{}
	if len(n.handles) == 0 {
		return n, n.path, nil
	}
	h := n.handles[len(n.handles)-1]
	h.borrowed.Add(1)
	return n, n.path, h
}

func (h *handle) giveBack() {
	if h != nil {
		h.borrowed.Done()
	}
}

func (t *inodes) pathOf(n *inode) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return n.path
}
