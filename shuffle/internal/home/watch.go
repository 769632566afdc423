package home

import (
	"errors"
	"maps"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// fewNodes is how many nodes may have asked for proto.WatchIfFew before none of them is told. Every close of
// a large job would otherwise be sent to all of its nodes.
const fewNodes = 4

// Watch has a node told of changes for as long as it has the file open.
func (r *Record) Watch(from int, w proto.Watch) (proto.Info, error) {
	r.mu.Lock()
	first := w == proto.WatchAlways && !r.info.Watched
	switch {
	case w == proto.WatchAlways:
		r.watching[from] = 0
	case w == proto.WatchIfFew && r.watchingIfFew != nil:
		if r.watchingIfFew[from] = 0; len(r.watchingIfFew) > fewNodes {
			r.watchingIfFew = nil
		}
	}
	if first {
		r.info.Watched = true
		r.info.Version++
	}
	r.mu.Unlock()
	if first {
		r.notify(r.snapshot(r.inState[writing], r.inState[paused]))
	}
	return r.tell(from), nil
}

// announce tells the watchers of a change, and waits while they read the file. So it must not be called
// during a read or a write, or while the file is frozen. It leaves out the writer's node if that watches
// only if few, since the node knows of its own closes.
func (r *Record) announce(writer int) {
	r.mu.Lock()
	if _, few := r.watchingIfFew[writer]; !few {
		writer = proto.Nobody
	}
	r.mu.Unlock()
	_, _ = r.announcements.Do(writer, func() (proto.None, error) {
		watchers := nodes{}
		r.mu.Lock()
		maps.Copy(watchers, r.watchingIfFew)
		delete(watchers, writer)
		maps.Copy(watchers, r.watching)
		r.mu.Unlock()
		r.send(watchers.list(), r.home.cfg.Members.Changed)
		return proto.None{}, nil
	})
}

// StoreFor is Store at a member's request.
func (r *Record) StoreFor(from int, durable bool) error {
	err := r.Store(durable)
	r.mu.Lock()
	unreported := !r.info.Watched // the close that began the sync may not have been the node's last
	r.mu.Unlock()
	if durable && unreported {
		r.announce(from)
	}
	return err
}

var errUnfinished = errors.New("a writer has not closed the file")

// Condition says whether a file is whole, and who has it open.
func (h *Home) Condition(ino uint64) (proto.Condition, error) {
	c := proto.Condition{Whole: true}
	if r := h.ofInode(ino); r != nil {
		var writers []int
		r.mu.Lock()
		c.Opens, c.Whole = r.opens, r.info.Fault == nil
		c.Synced = c.Whole && r.state == synced
		for node, m := range r.members {
			if m.opens.Writers > 0 && r.state.inFlight() {
				writers = append(writers, node)
			}
		}
		r.mu.Unlock()
		// Only a node knows which of its handles were closed, since their releases come late.
		c.Whole = c.Whole && each(writers, func(node int) error {
			p, err := h.cfg.Members.End(node, r.id)
			if err == nil && p.Unfinished {
				err = errUnfinished
			}
			return err
		}) == nil
	}
	sound := !h.cfg.Journal.Damaged(ino) // a killed writer is recorded before its close
	c.Whole, c.Synced = c.Whole && sound, c.Synced && sound
	return c, nil
}
