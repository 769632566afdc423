package shuffle

import (
	"io/fs"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// On Lustre a size costs a request to each of the file's objects. So a node asks the backing for none while
// the file is being written, and when several nodes want one, the file's home asks for them all.

// Stat is lstat(2), with a regular file's current size.
func (n *Node) Stat(path string) (unix.Stat_t, error) {
	clocks, look, req := n.readClocks(), n.cfg.Backing.Stat, proto.LookupRequest{}
	if n.onLustre() {
		look, req.Path = n.cfg.Backing.Identify, path
	}
	st, err := look(path)
	if err != nil || !isRegular(&st) {
		return st, err
	}
	req.Ino = st.Ino
	home := n.cfg.Wire.Home("", st.Ino)
	heard := clocks.of(home)
	reply, err := proto.Lookup.Call(n.cfg.Wire, home, req)
	switch n.hearClock(home, reply.Clock); {
	case err != nil:
		return st, &fs.PathError{Op: "stat", Path: path, Err: err}
	case reply.Buffered:
		st.Size = reply.Size
		showBuffered(&st, reply.Modified)
	case reply.Attributes != nil:
		show(&st, reply.Attributes)
	case req.Path != "" || reply.Changed > heard: // the last flush may have come after the first look
		return n.cfg.Backing.Stat(path)
	}
	return st, nil
}

// stat is fstat(2) of the backing file. If buffered, the caller has no use for its size and its time.
func (f *file) stat(buffered bool) (unix.Stat_t, error) {
	b, i := f.storage.Either(), f.Info()
	if !f.node.onLustre() || i.Exclusive && !buffered {
		return b.Stat()
	}
	st, err := b.Identify()
	if err != nil || buffered {
		return st, err
	}
	reply, _ := f.lookups.Do(none{}, func() (proto.LookupReply, error) { // without the home, this node asks by itself
		return proto.Lookup.Call(f.node.cfg.Wire, f.id.Home(f.node.cfg.Nodes), proto.LookupRequest{Ino: i.Ino, Path: i.Path})
	})
	switch {
	case reply.Buffered:
		showBuffered(&st, reply.Modified)
	case reply.Attributes != nil:
		show(&st, reply.Attributes)
	default:
		return b.Stat()
	}
	return st, nil
}

func show(st *unix.Stat_t, a *proto.Attributes) {
	st.Size, st.Blocks = a.Size, a.Blocks
	st.Atim, st.Mtim, st.Ctim = unix.NsecToTimespec(a.Accessed), unix.NsecToTimespec(a.Modified), unix.NsecToTimespec(a.Changed)
}

// showBuffered counts what owners hold. Archivers would take a file with no blocks for one large hole.
func showBuffered(st *unix.Stat_t, modified int64) {
	st.Blocks = max(st.Blocks, st.Size/512+min(st.Size%512, 1))
	if modified > st.Mtim.Nano() {
		st.Mtim = unix.NsecToTimespec(modified)
	}
}

func (n *Node) serveLookup(from int, req proto.LookupRequest) (proto.LookupReply, error) {
	reply, err := n.home.Lookup(req.Ino)
	if err != nil || reply.Buffered || req.Path == "" || !n.askers.several(req.Ino, from) {
		return reply, err
	}
	st, failed := n.askers.stats.Do(req.Path, func() (unix.Stat_t, error) { return n.cfg.Backing.Stat(req.Path) })
	if failed == nil && st.Ino == req.Ino {
		reply.Attributes = &proto.Attributes{Size: st.Size, Blocks: st.Blocks, Accessed: st.Atim.Nano(), Modified: st.Mtim.Nano(), Changed: st.Ctim.Nano()}
	}
	return reply, nil
}

// askers is what a home remembers of who wanted the sizes of its files. A node that is alone in that asks the
// backing itself, since the home would have to look the name up a second time.
type askers struct {
	stats coalesce.Group[string, unix.Stat_t]

	mu     sync.Mutex
	latest [61]struct {
		ino  uint64
		node int // Nobody once there have been several
	}
}

func (a *askers) several(ino uint64, node int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	seen := &a.latest[ino%uint64(len(a.latest))]
	if seen.ino != ino {
		seen.ino, seen.node = ino, node
	} else if seen.node != node {
		seen.node = proto.Nobody
	}
	return seen.node == proto.Nobody
}
