package checkpoint

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file is what the home does for a handle that writes.

func (c *checkpoint) join(from int, r joinRequest) (joinReply, error) {
	g, b, err := c.assign(from, r.Rank, r.Writer, false)
	if err != nil {
		return joinReply{}, err
	}
	g.begun = true
	s := b.writers[writerID{from, r.Writer.Handle}]
	s.active, s.exact = true, -1
	reply := joinReply{Ticket: b.ticket, Hidden: g.hidden, Size: b.size, Mode: g.mode}
	reply.Rivals = slices.DeleteFunc(b.activeNodes(nil), func(node int) bool { return node == from })
	if len(b.covered) <= maxSpans {
		s.exact, reply.Covered = b.changes, slices.Clone(b.covered)
	}
	return reply, nil
}

func (c *checkpoint) handIn(from int, r handInRequest) (nothing, error) {
	if c.finished.Load() {
		return nothing{}, errFinished
	}
	id := writerID{from, r.Writer.Handle}
	i := slices.IndexFunc(c.generations, func(g *generation) bool {
		b := g.blocks[r.Rank]
		return b != nil && b.writers[id] != nil
	})
	if i < 0 {
		return nothing{}, nil // it was deleted, or its generation has failed
	}
	g := c.generations[i]
	b := g.blocks[r.Rank]
	if !r.fits(b.length, c.array.Prefix) {
		return nothing{}, fmt.Errorf("node %d handed in bytes outside a block: %w", from, unix.EINVAL)
	}
	b.take(b.writers[id], r, c.array.Prefix)
	b.writers[id].active, g.mtime = false, time.Now()
	if c.array.Shared() && len(r.Written) > 0 {
		c.size = max(c.size, c.array.Start(r.Rank)+r.Written.end())
	}
	if r.Ending != paused {
		delete(b.writers, id)
		b.unclosed = r.Ending == abandoned
	}
	if len(b.covered) > maxPieces {
		r.Failure = fmt.Sprintf("it is written in more than %d separate pieces, which is the limit", maxPieces)
		b.cut(0)
	}
	if r.Failure != "" {
		c.fail(g, r.Rank, r.Failure)
	}

	switch {
	case b.state == failed:
		return nothing{}, fmt.Errorf("the block has failed: %s", b.cause)
	case b.ready():
		b.writers = nil
		g.set(b, status{state: complete})
		if g.complete == c.array.Ranks() {
			c.seal(g)
			if r.Wait {
				return nothing{}, c.await(g)
			}
		}
	case r.Ending == closed && b.whole() && len(b.wrong) > 0 && len(b.writers) == 0:
		return nothing{}, fmt.Errorf("%w: %w", badMarker(c.array, r.Rank, b.wrong[0][0]), unix.EINVAL)
	}
	return nothing{}, nil
}

func (r handInRequest) fits(length, prefix int64) bool {
	for _, set := range []spans{r.Written, r.Wrong} {
		var end int64
		for _, s := range set {
			if s[0] < end || s[1] <= s[0] || s[1] > length {
				return false
			}
			end = s[1]
		}
	}
	return r.Written.within(0, prefix).end() <= int64(len(r.Prefix))
}

func (c *checkpoint) resize(from int, r resizeRequest) (reply resizeReply, err error) {
	if r.Size < 0 {
		return reply, unix.EINVAL
	}
	if !r.Truncate {
		if now, err := c.find(lookRequest{target: r.target}, false); err != nil || now.Exists {
			return resizeReply{Exists: r.Exclusive}, err
		}
	}
	if c.array.Shared() {
		return reply, c.resizeShared(r)
	}
	g, b, err := c.assign(from, r.Rank, r.Writer, r.Size == 0)
	if err != nil {
		return reply, err
	}
	if r.Truncate {
		g.begun = true
		b.cut(r.Size)
	}
	return resizeReply{Ticket: b.ticket}, nil
}

// resizeShared cuts only the blocks that are being written. Whoever truncates a shared file does so for
// all ranks, and may be a dump ahead of some of them.
func (c *checkpoint) resizeShared(r resizeRequest) error {
	if total := c.array.Start(c.array.Ranks()); r.Size > total {
		return fmt.Errorf("it is too long: the rule's blocks have %d bytes in all, not %d: %w", total, r.Size, unix.EFBIG)
	}
	if !slices.ContainsFunc(c.generations, func(g *generation) bool { return !g.sealed() }) {
		if err := c.begin(r.Writer.Mode); err != nil {
			return err
		}
	}
	if !r.Truncate {
		return nil
	}
	c.generations[len(c.generations)-1].begun = true
	if r.Size < c.size {
		for i, g := range c.generations {
			for rank, b := range g.blocks {
				if size := max(r.Size-c.array.Start(rank), 0); b.state == writing && size < b.size {
					b.restarted = b.restarted || len(b.writers) > 0
					c.startOver(i, rank)
					b.cut(size)
				}
			}
		}
	}
	c.size = r.Size
	return nil
}
