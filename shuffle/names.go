package shuffle

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }
func isDir(st *unix.Stat_t) bool     { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

// Writing reports whether a file is open for writing on any node.
func (n *Node) Writing(path string) (bool, error) {
	st, err := n.cfg.Backing.Identify(path)
	if err != nil || !isRegular(&st) {
		return false, err
	}
	reply, err := proto.Lookup.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.LookupRequest{Ino: st.Ino})
	return reply.Writers, err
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
	st, err := n.cfg.Backing.Identify(path)
	switch {
	case err != nil:
	case isRegular(&st):
		_, err = proto.StoreInode.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.StoreRequest{Ino: st.Ino, Durable: durable})
	case isDir(&st) && durable:
		err = n.syncEverywhere(path)
	}
	return st, err
}

func (n *Node) syncEverywhere(dir string) error {
	return n.eachNode(func(node int) error { return errorOf(proto.SyncUnder.Call(n.cfg.Wire, node, dir)) })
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
	target, absent := n.cfg.Backing.Identify(to)
	if exchange {
		if target, err = n.storePath(to, true); err != nil {
			return err
		}
	}
	if err := n.cfg.Backing.Rename(from, to, flags); err != nil || absent == nil && target.Ino == source.Ino {
		return err
	}
	if isDir(&source) || exchange && isDir(&target) {
		_ = n.eachNode(func(node int) error { // a dead node has no paths to correct
			return errorOf(proto.Moved.Call(n.cfg.Wire, node, proto.Move{From: from, To: to, Flags: flags}))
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
	st, err := n.cfg.Backing.Identify(path)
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

func (n *Node) tellMoved(st *unix.Stat_t, to string) {
	if !isRegular(st) {
		return
	}
	_, err := proto.Moved.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.Move{Ino: st.Ino, To: to})
	if err != nil && !errors.Is(err, wire.ErrDead) {
		n.cfg.Log.Warn().Err(err).Str("file", to).Msg("could not tell a file's home of its new name")
	}
}

func (n *Node) moved(from int, m proto.Move) (none, error) {
	err := n.home.Moved(m)
	if tell := n.dirRenamed.Load(); err == nil && m.From != "" && tell != nil && from != n.cfg.Node {
		(*tell)(m.From, m.To, m.Flags)
	}
	return none{}, err
}
