package checkpoint

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
)

// unlink removes the newest version of a block. The published file goes only with the last of its names.
func (c *checkpoint) unlink(from int, t target) (nothing, error) {
	c.settle()
	now, err := c.look(from, lookRequest{target: t, Writers: true})
	switch {
	case err != nil:
		return nothing{}, err
	case !now.Exists:
		return nothing{}, unix.ENOENT
	case len(now.Writers) > 0:
		return nothing{}, fmt.Errorf("node %d is writing to it: %w", now.Writers[0], unix.EBUSY)
	}
	name := c.nameOf(t.Rank)
	c.unlinked[name] = c.unlinked[name] || now.Published
	if c.array.Shared() {
		for len(c.generations) > 0 {
			c.retire(c.generations[0], c.generations[0].reported)
		}
	} else if !now.Published {
		c.withdraw(t.Rank)
	}
	return nothing{}, c.removeIfUnwanted()
}

// withdraw takes a block out of an unpublished generation.
func (c *checkpoint) withdraw(rank int64) {
	i, b := c.newest(rank)
	if b.state == writing {
		c.startOver(i, rank)
	}
	g, next := c.generations[i], status{state: deleted, absent: true}
	if b.state == writing {
		next.state = writing
	}
	g.set(b, next)
	b.ticket, b.writers, b.unclosed = c.tickets.Add(1), nil, false
	b.cut(0)
	g.begun = g.begun && g.present > 0
	c.tidy()
}

// deletions counts the published blocks that were deleted.
func (c *checkpoint) deletions() (n int64) {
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
	names := c.array.Ranks()
	if c.array.Shared() {
		names = 1
	}
	if len(c.generations) > 0 && int64(len(c.unlinked)) < names {
		return nil
	}
	for _, g := range c.generations {
		if g.present > 0 {
			return nil
		}
	}
	st, exists, err := c.published()
	switch {
	case err != nil:
		return err
	case !exists:
	case int64(len(c.unlinked)) < names || c.deletions() < names:
		return nil
	case st.Size != c.array.FileSize():
		c.warn("%s was kept although its blocks were deleted, because it is not of the size that the rule gives", c.key.File)
	default:
		// The description goes first, so that a crash cannot leave it to the next file of that name.
		if err := description.Remove(c.Backing, c.key.File); err != nil {
			return err
		}
		if err := c.Node.Unlink(c.key.File); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	c.forget()
	return nil
}

// forget drops what is known of a published file that has gone or been replaced.
func (c *checkpoint) forget() {
	clear(c.unlinked)
	c.replaced()
	c.home.mu.Lock()
	defer c.home.mu.Unlock()
	delete(c.reads, c.key)
}
