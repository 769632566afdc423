package names

import (
	"io/fs"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// On Lustre a size costs a request to each of the file's objects. So a node asks the backing for none while
// the file is being written, and when several nodes want one, the file's home asks for them all.

// Stat is lstat(2), with a regular file's current size.
func (n *Names) Stat(path string) (unix.Stat_t, error) {
	moment, look, req := n.Clocks.Now(), n.cfg.Backing.Stat, proto.LookupRequest{}
	if n.onLustre() {
		look, req.Path = n.cfg.Backing.Identify, path
	}
	st, err := look(path)
	if err != nil || !isRegular(&st) {
		return st, err
	}
	req.Ino = st.Ino
	home := n.cfg.Wire.Home("", st.Ino)
	heard := n.Clocks.Before(moment, home)
	reply, err := proto.Lookup.Call(n.cfg.Wire, home, req)
	switch n.Clocks.Hear(home, reply.Clock); {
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

// StatOpen is fstat(2) of a backing file, with the size that the job knows. modified is the time of the last
// write if owners still hold some of it, and otherwise 0.
func (n *Names) StatOpen(b backing.File, i *proto.Info, size, modified int64) (st unix.Stat_t, err error) {
	var reply proto.LookupReply
	look := b.Stat
	switch {
	case !n.onLustre():
	case modified != 0:
		look = b.Identify
	case !i.Exclusive:
		reply, _ = n.lookups.Do(i.ID, func() (proto.LookupReply, error) { // without the home, this node asks by itself
			return proto.Lookup.Call(n.cfg.Wire, i.ID.Home(n.cfg.Nodes), proto.LookupRequest{Ino: i.Ino, Path: i.Path})
		})
		if reply.Buffered {
			modified = reply.Modified
		}
		if reply.Buffered || reply.Attributes != nil {
			look = b.Identify
		}
	}
	if st, err = look(); reply.Attributes != nil {
		show(&st, reply.Attributes)
	}
	if st.Size = size; modified != 0 {
		showBuffered(&st, modified)
	}
	return st, err
}

func (n *Names) onLustre() bool { return n.cfg.Backing.Lustre() != nil }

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

func (n *Names) serveLookup(from int, req proto.LookupRequest) (proto.LookupReply, error) {
	reply, err := n.cfg.Home.Lookup(req.Ino)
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
