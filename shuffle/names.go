package shuffle

import (
	"errors"
	"io/fs"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire"
)

type lookupReply struct {
	Buffered       bool // the backing file lags behind Size
	Size, Modified int64
	Since          time.Duration // how long the backing file has been up to date, at least
	Writers        bool
}

func (n *Node) lookup(_ int, ino uint64) (reply lookupReply, err error) {
	h := &n.homes
	if r := h.byInode(ino); r != nil {
		reply.Size, err = r.size()
		r.mu.Lock()
		reply.Buffered, reply.Modified = !r.info.Stored, r.lastWrite
		if r.active == 0 {
			reply.Size = r.info.Size
		}
		reply.Writers = len(r.those(isWriter)) > 0
		r.mu.Unlock()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	reply.Since = time.Since(*h.changedAt(ino))
	return reply, err
}

// Stat is lstat(2), with a regular file's current size.
func (n *Node) Stat(path string) (unix.Stat_t, error) {
	began := time.Now()
	st, err := n.cfg.Backing.Stat(path)
	if err != nil || !isRegular(&st) {
		return st, err
	}
	if f := n.fileOfInode(st.Ino); f != nil {
		_ = f.deliver() // a file that has failed still has attributes
	}
	reply, err := callLookup.ask(n, n.homeOfInode(st.Ino), st.Ino)
	switch {
	case err != nil:
		return st, &fs.PathError{Op: "stat", Path: path, Err: err}
	case reply.Buffered:
		st.Size = reply.Size
		showBuffered(&st, reply.Modified)
	case reply.Since < 2*time.Since(began): // the last flush may have come after the first look
		return n.cfg.Backing.Stat(path)
	}
	return st, nil
}

// showBuffered counts what owners hold. Archivers would take a file with no blocks for one large hole.
func showBuffered(st *unix.Stat_t, modified int64) {
	st.Blocks = max(st.Blocks, st.Size/512+min(st.Size%512, 1))
	if modified > st.Mtim.Nano() {
		st.Mtim = unix.NsecToTimespec(modified)
	}
}

// Writing reports whether a file is open for writing on any node.
func (n *Node) Writing(path string) (bool, error) {
	st, err := n.cfg.Backing.Stat(path)
	if err != nil || !isRegular(&st) {
		return false, err
	}
	reply, err := callLookup.ask(n, n.homeOfInode(st.Ino), st.Ino)
	return reply.Writers, err
}

type storeInodeRequest struct {
	Ino     uint64
	Durable bool
}

func (n *Node) storeInode(_ int, req storeInodeRequest) (none, error) {
	if r := n.homes.byInode(req.Ino); r != nil {
		return none{}, r.store(req.Durable)
	}
	return none{}, nil
}

// SyncPath syncs a file, or each one in flight under a directory.
func (n *Node) SyncPath(path string) error {
	_, err := n.storePath(path, true)
	return err
}

// Drain has every owner flush what it holds of a file, so that no later flush changes its times.
func (n *Node) Drain(path string) error {
	_, err := n.storePath(path, false)
	return err
}

func (n *Node) storePath(path string, durable bool) (unix.Stat_t, error) {
	st, err := n.cfg.Backing.Stat(path)
	switch {
	case err != nil:
	case isRegular(&st):
		_, err = callStoreInode.ask(n, n.homeOfInode(st.Ino), storeInodeRequest{st.Ino, durable})
	case isDir(&st) && durable:
		err = n.syncEverywhere(path)
	}
	return st, err
}

func isDir(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

func (n *Node) syncEverywhere(dir string) error {
	return each(n.everyone(), peersAtOnce, func(to int) error { _, err := callSyncUnder.ask(n, to, dir); return err })
}

func under(dir, path string) bool { return dir == "." || strings.HasPrefix(path, dir+"/") }

// syncUnder syncs the files under a directory of which this node is the home.
func (n *Node) syncUnder(dir string) error {
	return each(n.homes.all(), filesAtOnce, func(r *record) error {
		r.mu.Lock()
		i := r.info
		r.mu.Unlock()
		if !under(dir, i.Path) {
			return nil
		}
		if err := r.store(true); err != nil {
			return &fs.PathError{Op: "sync", Path: i.label(), Err: err}
		}
		return nil
	})
}

// Link gives a file a second name, once it is durable.
func (n *Node) Link(from, to string) error {
	if err := n.SyncPath(from); err != nil {
		return err
	}
	return n.cfg.Backing.Link(from, to)
}

// Rename is renameat2(2), once what it moves is durable: a final name never leads to a partial file.
func (n *Node) Rename(from, to string, flags uint) error {
	source, err := n.storePath(from, true)
	if err != nil {
		return err
	}
	exchange := flags&unix.RENAME_EXCHANGE != 0
	target, absent := n.cfg.Backing.Stat(to)
	if exchange {
		if target, err = n.storePath(to, true); err != nil {
			return err
		}
	}
	if err := n.cfg.Backing.Rename(from, to, flags); err != nil || absent == nil && target.Ino == source.Ino {
		return err
	}
	if isDir(&source) || exchange && isDir(&target) {
		_ = each(n.everyone(), peersAtOnce, func(node int) error { // the dead have no paths to mend
			_, err := callMoved.ask(n, node, move{From: from, To: to, Flags: flags})
			return err
		})
	}
	n.tellMoved(&source, to)
	if exchange {
		n.tellMoved(&target, from)
	} else if absent == nil {
		n.tellMoved(&target, "")
	}
	return nil
}

// Unlink removes a name. What owners hold of a file that nobody can reach any more is dropped.
func (n *Node) Unlink(path string) error {
	st, err := n.cfg.Backing.Stat(path)
	if err == nil {
		err = n.cfg.Backing.Unlink(path)
	}
	if err == nil {
		n.tellMoved(&st, "")
	}
	return err
}

// OnDirRenamed sets, before any peer can call, who is told when another node renames a directory.
func (n *Node) OnDirRenamed(tell func(from, to string, flags uint)) { n.dirRenamed.Store(&tell) }

// move is a new name for a file; or, if From is set, for a directory.
type move struct {
	Ino      uint64
	From, To string // To is empty for a name that was removed
	Flags    uint
}

func (n *Node) tellMoved(st *unix.Stat_t, to string) {
	if !isRegular(st) {
		return
	}
	if _, err := callMoved.ask(n, n.homeOfInode(st.Ino), move{Ino: st.Ino, To: to}); err != nil && !errors.Is(err, wire.ErrDead) {
		n.cfg.Log.Warn().Err(err).Str("file", to).Msg("could not tell a file's home of its new name")
	}
}

func (n *Node) moved(from int, m move) (none, error) {
	if (m.To != "" || m.From != "") && !backing.Confined(m.To) {
		return none{}, errMalformed
	}
	if m.From == "" {
		if r := n.homes.byInode(m.Ino); r != nil {
			r.rename(func(string) string { return m.To })
		}
		return none{}, nil
	}
	for _, r := range n.homes.all() {
		r.rename(func(path string) string {
			if under(m.From, path) {
				return m.To + path[len(m.From):]
			} else if m.Flags&unix.RENAME_EXCHANGE != 0 && under(m.To, path) {
				return m.From + path[len(m.To):]
			}
			return path
		})
	}
	if tell := n.dirRenamed.Load(); tell != nil && from != n.cfg.Node {
		(*tell)(m.From, m.To, m.Flags)
	}
	return none{}, nil
}

// rename gives the record the path that to returns for its old one, or none.
func (r *record) rename(to func(string) string) {
	r.mu.Lock()
	path := to(r.info.Path)
	if path == "" {
		r.unlinked = true
		r.schedule()
	}
	moved := path != "" && path != r.info.Path
	if moved {
		r.info.Path = path
		r.changed()
	}
	r.mu.Unlock()
	if moved {
		_ = r.noteOrFail() // an error sticks to the file
		r.notify(r.snapshot(anyMember))
	}
}
