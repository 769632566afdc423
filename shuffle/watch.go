package shuffle

import "github.com/lexfs/lexfs/shuffle/internal/proto"

// This file is for callers that hold copies of a file, or are about to make one.

// Watch says which changes to a file OnChange is called for.
type Watch = proto.Watch

// The ways to watch.
const (
	WatchNever = proto.WatchNever
	// WatchIfFew is for truncates, and for other nodes' syncs and last closes, unless many nodes ask for it.
	WatchIfFew = proto.WatchIfFew
	// WatchAlways is for every truncate, sync and close after a write, on any node.
	WatchAlways = proto.WatchAlways
)

// OnChange sets who is told that a watched file has changed, whether through the job or, as an open has
// found, from outside. The call that made the change waits for tell, which may read the file.
func (n *Node) OnChange(tell func(ino uint64)) { n.changed.Store(&tell) }

func (n *Node) tellChanged(i proto.Info) error {
	_, err := n.learn(i)
	if tell := n.changed.Load(); tell != nil && err == nil {
		(*tell)(i.Ino)
	}
	return err
}

// Watch is WatchAlways for a file that is already open. It may be called during a read.
func (h *Handle) Watch() error {
	i, err := askHome(h.file, proto.StartWatch, WatchAlways)
	if err == nil {
		h.file.learn(i)
	}
	return err
}

// Lease reports whether nobody is writing the file. While that holds and the version is the same, so are
// its bytes and its size. It sends no message.
func (h *Handle) Lease() (version uint64, quiet bool) {
	i := h.file.Info()
	return i.Version, i.Quiet && h.file.Err() == nil
}

// Condition is what a file's home knows of it.
type Condition = proto.Condition

// Condition says whether the file with an inode number is whole, and who has it open.
func (n *Node) Condition(ino uint64) (Condition, error) {
	return proto.AskCondition.Call(n.cfg.Wire, n.cfg.Wire.Home("", ino), ino)
}
