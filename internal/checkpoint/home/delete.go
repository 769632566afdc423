package home

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// A code that deletes its last checkpoint takes the next to be safe, which it is not until it is published. So a
// deleted file stays for as long as it may be the last good one.

// noteRefusal counts a write that no generation took as a lost dump, since the application may now delete the last.
func (r *rule) noteRefusal() {
	r.serial++
	r.history.Lose(r.serial)
}

// needed reports whether a dump that is newer than the published file is unfinished or lost, with none to show for it.
func (c *checkpoint) needed() bool {
	if c.history.Superseded(c.file) {
		return false
	}
	own, _ := c.history.Of(c.file)
	for _, other := range c.checkpoints {
		if other != c && slices.ContainsFunc(other.generations, func(g *generation) bool { return g.serial > own.Serial && g.present > 0 }) {
			return true
		}
	}
	return c.history.LostSince(own.Serial)
}

// Unlink removes the newest version of a block. The published file goes only with the last of its names.
func (h *Home) Unlink(t Target, waiting func()) error {
	return h.run(t, func(c *checkpoint) error {
		now, err := c.look(LookRequest{Target: t, Writers: true})
		for c.publishing() {
			waiting()
			c.awaitSealed()
			now, err = c.look(LookRequest{Target: t, Writers: true})
		}
		switch {
		case err != nil:
			return err
		case !now.Exists:
			return unix.ENOENT
		case len(now.Writers) > 0:
			return fmt.Errorf("node %d is writing to it: %w", now.Writers[0], unix.EBUSY)
		}
		name := c.nameOf(t.Rank)
		c.unlinked[name] = c.unlinked[name] || now.Published
		if c.array.Shared() {
			for len(c.generations) > 0 {
				c.drop(c.generations[0], c.generations[0].reported)
			}
		} else if !now.Published {
			c.withdraw(t.Rank)
		}
		if len(c.generations) == 0 && c.evidence.doubt == skewed {
			c.evidence.doubt = certain
		}
		if !now.Published {
			defer c.removeUnneeded()
		} else if len(c.unlinked) < c.names() {
			return nil
		}
		return c.removeIfUnwanted()
	})
}

// withdraw takes a block out of an unpublished generation.
func (c *checkpoint) withdraw(rank int64) {
	i, b := c.newest(rank)
	g, next := c.generations[i], status{state: deleted, absent: true}
	if b.state == writing {
		if next.state = writing; b.begun {
			b.withdrawn, b.begun = new(c.tryOf(g, b)), false
		}
	}
	g.set(b, next)
	for id := range b.writers {
		g.signOff(b, id)
	}
	c.serial++
	b.ticket, b.killed = c.serial, false
	b.cut(0, writerID{})
	g.state, g.begun = filling, g.begun && g.present > 0
	c.dropPassed()
}

// names counts the block names of a checkpoint.
func (c *checkpoint) names() int { return int(c.nameOf(c.array.Ranks()-1)) + 1 }

// deletions counts the published blocks that were deleted.
func (c *checkpoint) deletions() (n int) {
	for _, meant := range c.unlinked {
		if meant {
			n++
		}
	}
	return n
}

// removeIfUnwanted deletes the published file once all its blocks are deleted. It stays while a successor is
// being written, since some codes delete each block just before they write it again.
func (c *checkpoint) removeIfUnwanted() error {
	all := len(c.unlinked) == c.names()
	if len(c.generations) > 0 && !all || slices.ContainsFunc(c.generations, func(g *generation) bool { return g.present > 0 }) {
		return nil
	}
	st, exists, err := c.published()
	switch {
	case err != nil:
		return err
	case !exists:
		clear(c.unlinked)
		return nil
	case !all || c.deletions() < c.names():
		return nil
	case st.Size != c.array.FileSize():
		c.warn("%s was kept although its blocks were deleted, because it is not of the size that the rule gives", c.file)
	case c.needed():
		c.removal = &st
		return nil
	default:
		if err := c.storage.Remove(c.file); err != nil {
			return err
		}
	}
	c.forget()
	return nil
}

// UnlinkFile removes a final name, now or as soon as it is not needed. A node that did so itself could remove
// a dump that was published after it had asked.
func (h *Home) UnlinkFile(t Target) error {
	return h.run(t, func(c *checkpoint) error {
		c.awaitPublished()
		st, err := c.storage.Stat(c.file)
		if err != nil {
			return err
		}
		if st.Size == c.array.FileSize() && c.needed() {
			c.removal = &st
			return nil
		}
		if err = c.storage.Remove(c.file); err == nil {
			c.forget()
		}
		return err
	})
}

// MayUnlinkReal comes before a real file under a block's name is removed. It waits for the dumps that are being
// published, and refuses if a newer one has failed, or has only a short block in this one's place. One that others
// have yet to finish is no reason, since a rank may delete its old file as soon as it has written its new one.
func (h *Home) MayUnlinkReal(t Target, waiting func()) error {
	return h.run(t, func(c *checkpoint) error {
		stuck := false
		c.each(".", func(other *checkpoint) {
			if other.publishing() && other.header.writers == 0 {
				waiting()
				other.awaitSealed()
			}
			stuck = stuck || slices.ContainsFunc(other.generations, func(g *generation) bool {
				return g.begun && g.stuck(c.array) && (t.Rank == AllRanks || g.blocks[t.Rank].short)
			})
		})
		if (stuck || c.history.LostSince(0)) && !c.history.Superseded(c.file) {
			return fmt.Errorf("it is kept: a newer dump was not published, so it may be part of the last good dump: %w", unix.EBUSY)
		}
		return nil
	})
}

// Deferred reports whether a file has been deleted and is waiting to go.
func (h *Home) Deferred(t Target) (bool, error) {
	return with(h, t, func(c *checkpoint) (bool, error) {
		c.awaitPublished()
		return c.removal != nil, nil
	})
}

// removeUnneeded removes the deleted files that were waiting for a newer one.
func (r *rule) removeUnneeded() {
	for file, c := range r.checkpoints {
		if c.removal == nil || slices.ContainsFunc(c.generations, func(g *generation) bool { return g.present > 0 }) || c.needed() {
			continue
		}
		c := r.use(file)
		st, exists, err := c.published()
		if exists && st.Ino == c.removal.Ino && st.Mtim == c.removal.Mtim {
			err = c.storage.Remove(file)
		}
		if err != nil {
			c.warn("%s was deleted, but cannot be removed: %v", file, err)
		}
		c.forget()
		c.done()
	}
}

func (c *checkpoint) warnIfKept() {
	if c.removal != nil {
		c.removeUnneeded()
	}
	if n := c.deletions(); c.removal != nil {
		c.warn("%s was kept although it was deleted, because the dump after it was not published", c.file)
	} else if n > 0 {
		c.warn("%s was kept, because only %d of its %d blocks were deleted", c.file, n, c.array.Ranks())
	}
}

// Forget is told that a published file has gone, or is no longer what was published.
func (h *Home) Forget(t Target) error {
	return h.run(t, func(c *checkpoint) error {
		c.forget()
		return nil
	})
}

func (c *checkpoint) forget() {
	clear(c.unlinked)
	c.changes++
	c.removal, c.header.own.Payload = nil, false
	if p := c.header.pending; p != nil && p.owner == nil {
		c.header.pending = nil
	}
	c.history.Remove(c.file)
	delete(c.restarts, c.file)
}
