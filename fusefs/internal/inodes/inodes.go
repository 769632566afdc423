// Package inodes is the table of the inodes that the kernel knows, with their paths and open handles.
//
// The kernel holds an inode's lock across a direct write or an fsync, so ranks that shared an inode would
// queue behind each other. Each calling thread is therefore given its own inode for a regular file.
package inodes

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/pages"
	"github.com/lexfs/lexfs/internal/control"
	"github.com/lexfs/lexfs/internal/locks"
)

// Kind says what serves an inode.
type Kind uint8

// The kinds of inode.
const (
	Other Kind = iota // a directory, link, pipe or socket
	Shuffled
	Passthrough
	Block
	Control
)

// ControlID is the control file's id.
const ControlID = fuse.FUSE_ROOT_ID + 1

// Handle is an open file.
type Handle interface {
	comparable
	// Key identifies the file.
	Key() locks.Key
	Writable() bool
	// Cached reports whether it reads a shuffled file through the page cache.
	Cached() bool
	// Lend counts one more call that uses the handle without the kernel holding it open.
	Lend()
}

// Inode is an inode as the kernel knows it. A file may have many, which share an inode number.
type Inode[H Handle] struct {
	ID     uint64
	Kind   Kind
	Format uint32 // the S_IFMT bits, which the kernel does not let change
	thread uint32 // the caller that it was made for, or 0 if it is shared

	Pages pages.Inode

	// Guarded by Table.mu.
	path    string
	attr    fuse.Attr // the latest
	fresh   time.Time // until when attr may answer one getattr
	lookups uint64
	handles []H // all of one file
}

// Table holds the inodes that the kernel has not forgotten. Ids are never reused.
type Table[H Handle] struct {
	// FreshFor bounds the age of a lookup's answer when it is used for the getattr of the same stat(2).
	FreshFor time.Duration

	mu     sync.Mutex
	byID   map[uint64]*Inode[H]
	byPath map[string][]*Inode[H] // lacks those that were unlinked through this node
	last   uint64
}

// New returns a table that holds the top directory and the control file.
func New[H Handle](root fuse.Attr) *Table[H] {
	top := &Inode[H]{ID: fuse.FUSE_ROOT_ID, Format: unix.S_IFDIR, path: ".", attr: root}
	file := &Inode[H]{ID: ControlID, Kind: Control, Format: unix.S_IFREG, path: control.Name}
	return &Table[H]{
		FreshFor: 5 * time.Millisecond,
		byID:     map[uint64]*Inode[H]{top.ID: top, file.ID: file},
		byPath:   map[string][]*Inode[H]{".": {top}},
		last:     ControlID,
	}
}

// Len returns how many inodes and how many paths the table holds.
func (t *Table[H]) Len() (ids, paths int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byID), len(t.byPath)
}

// Get returns an inode and its path. The kernel names only inodes that it has not forgotten.
func (t *Table[H]) Get(id uint64) (*Inode[H], string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	n.fresh = time.Time{}
	return n, n.path
}

// Enter counts one lookup of the inode that a thread is to have for an object.
func (t *Table[H]) Enter(path string, k Kind, attr *fuse.Attr, thread uint32) *Inode[H] {
	t.mu.Lock()
	defer t.mu.Unlock()
	known := t.byPath[path]
	// A program is shared while nobody here writes it. The ranks that run it then share its pages, and
	// their /proc/self/exe keeps its name.
	program := attr.Mode&0o111 != 0 && attr.Size > 0 && !slices.ContainsFunc(known, (*Inode[H]).writable)
	if k == Other || k == Passthrough || program {
		thread = 0
	}
	format := attr.Mode & unix.S_IFMT
	i := slices.IndexFunc(known, func(n *Inode[H]) bool {
		// A block's number outlasts its generation, so an open one may not be what the name now means.
		// A descriptor that uses the page cache keeps it to itself, since it may be given a view.
		return n.thread == thread && n.attr.Ino == attr.Ino && n.Kind == k && n.Format == format &&
			(k != Block || len(n.handles) == 0) && (thread == 0 || !slices.ContainsFunc(n.handles, H.Cached))
	})
	if i < 0 {
		t.last++
		i, known = len(known), append(known, &Inode[H]{ID: t.last, Kind: k, Format: format, thread: thread, path: path})
		t.byID[t.last], t.byPath[path] = known[i], known
	}
	n := known[i]
	n.lookups++
	n.attr = *attr
	n.Pages.Told(int64(attr.Size))
	if thread != 0 {
		n.fresh = time.Now().Add(t.FreshFor)
	}
	return n
}

func (n *Inode[H]) writable() bool {
	return slices.ContainsFunc(n.handles, H.Writable)
}

// Forget drops an inode once the kernel has forgotten all its lookups.
func (t *Table[H]) Forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	if n == nil || id <= ControlID {
		return
	}
	if n.lookups -= lookups; n.lookups == 0 {
		delete(t.byID, id)
		t.place(n.path, slices.DeleteFunc(t.byPath[n.path], func(other *Inode[H]) bool { return other == n }))
	}
}

func (t *Table[H]) place(path string, known []*Inode[H]) {
	if len(known) == 0 {
		delete(t.byPath, path)
		return
	}
	t.byPath[path] = known
}

// Recall returns an inode's latest attributes, and whether they were just looked up for this stat(2).
func (t *Table[H]) Recall(id uint64, thread uint32) (_ fuse.Attr, fresh bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	fresh = n.thread == thread && len(n.handles) == 0 && time.Now().Before(n.fresh)
	n.fresh = time.Time{}
	return n.attr, fresh
}

// Number returns the inode number of a directory that the kernel knows, or 0.
func (t *Table[H]) Number(path string) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known := t.byPath[path]; len(known) > 0 {
		return known[len(known)-1].attr.Ino
	}
	return 0
}

// Unlink keeps a name's inodes from being handed out again: the kernel has marked them dead, and the
// backing may reuse their number.
func (t *Table[H]) Unlink(path string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byPath, path)
}

// Move follows a rename. With tree it moves everything below the names too.
func (t *Table[H]) Move(from, to string, flags uint, tree bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	moved := map[string][]*Inode[H]{}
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

// IsDir reports whether the kernel knows a directory by this name.
func (t *Table[H]) IsDir(path string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(t.byPath[path], func(n *Inode[H]) bool { return n.Format == unix.S_IFDIR })
}

// Attach ties a handle to an inode. If the name has come to mean another file since the lookup, the inode
// follows it, unless it has the old file open.
func (t *Table[H]) Attach(n *Inode[H], h H) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(n.handles) > 0 && n.handles[0].Key() != h.Key() {
		return unix.ESTALE
	}
	if h.Key().Ino != 0 {
		n.attr.Ino = h.Key().Ino
	}
	n.handles, n.fresh = append(n.handles, h), time.Time{}
	return nil
}

// Detach undoes Attach. The handle is not lent again.
func (t *Table[H]) Detach(n *Inode[H], h H) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.handles = slices.DeleteFunc(n.handles, func(other H) bool { return other == h })
}

// Borrow is Get, and also lends one of the inode's open handles, if it has any.
func (t *Table[H]) Borrow(id uint64) (_ *Inode[H], path string, h H) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byID[id]
	n.fresh = time.Time{}
	if len(n.handles) == 0 {
		return n, n.path, h
	}
	h = n.handles[len(n.handles)-1]
	h.Lend()
	return n, n.path, h
}

// Private reports whether an inode has one handle, and no lookup will lead to it while that uses the page cache.
func (t *Table[H]) Private(n *Inode[H]) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return n.thread != 0 && len(n.handles) == 1
}

// PathOf returns an inode's latest path.
func (t *Table[H]) PathOf(n *Inode[H]) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return n.path
}
