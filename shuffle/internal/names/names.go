// Package names does what is asked of the job's files by path: stat, sync, link, rename and unlink. Each goes to
// the backing, and to the file's home for what the backing cannot know.
//
// Its one lock, askers.mu, is taken alone.
package names

import (
	"errors"
	"sync/atomic"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Home is the part of this node's home that other nodes reach through Names.
type Home interface {
	Lookup(ino uint64) (proto.LookupReply, error)
	Moved(proto.Move) error
}

// Config describes one node.
type Config struct {
	Node, Nodes int
	Wire        *wire.Endpoint
	Backing     *backing.Dir
	Home        Home
	Log         zerolog.Logger
}

// Names is safe for concurrent use.
type Names struct {
	Clocks     Clocks
	cfg        Config
	askers     askers
	lookups    coalesce.Group[proto.ID, proto.LookupReply]
	dirRenamed atomic.Pointer[func(from, to string, flags uint)]
}

// New registers the calls that it serves with the wire.
func New(cfg Config) *Names {
	n := &Names{cfg: cfg, Clocks: Clocks{heard: make([]atomic.Pointer[reading], cfg.Nodes)}}
	proto.Serve(cfg.Wire, proto.Lookup, n.serveLookup)
	proto.Serve(cfg.Wire, proto.Moved, n.moved)
	return n
}

func eachNode[Req any](n *Names, m wire.Method[Req, proto.None], req Req) error {
	nodes := make([]int, n.cfg.Nodes)
	for i := range nodes {
		nodes[i] = i
	}
	return parallel.Each(nodes, parallel.Peers, func(node int) error {
		_, err := m.Call(n.cfg.Wire, node, req)
		return err
	})
}

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }
func isDir(st *unix.Stat_t) bool     { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

// Writing reports whether a file is open for writing on any node.
func (n *Names) Writing(path string) (bool, error) {
	st, err := n.cfg.Backing.Identify(path)
	if err != nil || !isRegular(&st) {
		return false, err
	}
	reply, err := proto.Lookup.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.LookupRequest{Ino: st.Ino})
	return reply.Writers, err
}

// SyncPath syncs a file, or each one in flight under a directory.
func (n *Names) SyncPath(path string) error {
	_, err := n.storePath(path, true)
	return err
}

// Drain has every owner flush what it holds of a file, so that no later flush changes its times.
func (n *Names) Drain(path string) error {
	_, err := n.storePath(path, false)
	return err
}

func (n *Names) storePath(path string, durable bool) (unix.Stat_t, error) {
	st, err := n.cfg.Backing.Identify(path)
	switch {
	case err != nil:
	case isRegular(&st):
		_, err = proto.StoreInode.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.StoreRequest{Ino: st.Ino, Durable: durable})
	case isDir(&st) && durable:
		err = eachNode(n, proto.SyncUnder, path)
	}
	return st, err
}

// SyncEverything syncs each file in flight, without a look at the backing directory.
func (n *Names) SyncEverything() error { return eachNode(n, proto.SyncUnder, ".") }

// Link gives a file a second name, once it is durable.
func (n *Names) Link(from, to string) error {
	if err := n.SyncPath(from); err != nil {
		return err
	}
	return n.cfg.Backing.Link(from, to)
}

// Rename is renameat2(2), once what it moves is durable: a final name never leads to a partial file.
func (n *Names) Rename(from, to string, flags uint) error {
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
		_ = eachNode(n, proto.Moved, proto.Move{From: from, To: to, Flags: flags}) // a dead node has no paths to correct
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
func (n *Names) Unlink(path string) error {
	st, err := n.cfg.Backing.Identify(path)
	if err == nil {
		err = n.cfg.Backing.Unlink(path)
	}
	if err == nil {
		n.tellMoved(&st, "")
	}
	return err
}

// Lost reports whether a path no longer leads to an inode, and if so tells the inode's home.
func (n *Names) Lost(path string, ino uint64) bool {
	st, err := n.cfg.Backing.Identify(path)
	lost := err == nil && st.Ino != ino || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	if lost {
		n.tellMoved(&unix.Stat_t{Ino: ino, Mode: unix.S_IFREG}, "")
	}
	return lost
}

// OnDirRenamed sets, before any peer can call, who is told when another node renames a directory.
func (n *Names) OnDirRenamed(tell func(from, to string, flags uint)) { n.dirRenamed.Store(&tell) }

func (n *Names) tellMoved(st *unix.Stat_t, to string) {
	if !isRegular(st) {
		return
	}
	_, err := proto.Moved.Call(n.cfg.Wire, n.cfg.Wire.Home("", st.Ino), proto.Move{Ino: st.Ino, To: to})
	if err != nil && !errors.Is(err, wire.ErrDead) {
		n.cfg.Log.Warn().Err(err).Str("file", to).Msg("could not tell a file's home of its new name")
	}
}

func (n *Names) moved(from int, m proto.Move) (proto.None, error) {
	err := n.cfg.Home.Moved(m)
	if tell := n.dirRenamed.Load(); err == nil && m.From != "" && tell != nil && from != n.cfg.Node {
		(*tell)(m.From, m.To, m.Flags)
	}
	return proto.None{}, err
}
