package home

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// maxPieces bounds the separate ranges of one unfinished block.
const maxPieces = 1 << 21

// Register makes an open file on a node one of a block's writers. A refusal fails the job, since applications
// ignore such errors.
func (h *Home) Register(node int, r RegisterRequest) (RegisterReply, error) {
	return with(h, r.Target, func(c *checkpoint) (RegisterReply, error) {
		reply, err := c.register(writerID{node, r.Handle}, r)
		if err != nil {
			c.job.Report(c.file, fmt.Errorf("a block cannot be written: %s", err.Error()))
		}
		return reply, err
	})
}

func (c *checkpoint) register(id writerID, r RegisterRequest) (reply RegisterReply, err error) {
	if r.Size < 0 || r.Rank == AllRanks && !c.array.Shared() || r.Origin.New < 0 {
		return reply, unix.EINVAL
	}
	if c.header.pending != nil {
		c.awaitPublished() // the header may have to be taken out of what is being published
	}
	if r.Create {
		if now, err := c.look(LookRequest{Target: r.Target}, c.published); err != nil || now.Exists {
			return RegisterReply{Exists: r.Exclusive}, err
		}
	}
	if r.Truncate && !r.Collected {
		if reply.Rivals = c.rivalsOfTruncate(id, r); len(reply.Rivals) > 0 {
			return reply, nil
		}
	}
	if r.Rank == AllRanks {
		return reply, c.resizeShared(r)
	}
	g, b, err := c.place(id.node, r)
	if err != nil {
		return reply, err
	}
	w := b.writers[id]
	if w == nil {
		w = &writer{}
		if r.Ticket == 0 && len(b.writers) == 0 && len(b.covered) > 0 && !r.Truncate {
			w.found = new(c.tryOf(g, b))
		}
		b.writers[id] = w
		g.writers++
	}
	if r.Truncate {
		b.cut(r.Size, id)
		b.begun, g.begun, w.found = true, true, nil
	}
	if b.state != failed {
		g.state = filling
		g.set(b, status{})
	}
	if r.Real.Path != "" {
		b.real = r.Real
	}
	reply = RegisterReply{Ticket: b.ticket, Fresh: b.ticket == c.serial && b.process == noProcess, Hidden: g.hidden.Name(), Size: b.size, Mode: g.mode}
	reply.Rivals = slices.DeleteFunc(b.activeNodes(nil, id), func(node int) bool { return node == id.node })
	w.active, w.exact = true, -1
	if len(b.covered) <= MaxSpans {
		w.exact, reply.Covered = b.changes, slices.Clone(b.covered)
	}
	b.process, g.digits, g.mtime = r.Origin.process(), max(g.digits, r.Digits), time.Now()
	g.begun = g.begun || !r.Create
	c.dropPassed()
	return reply, nil
}

// rivalsOfTruncate returns the nodes whose writes must be handed in before they can be cut.
func (c *checkpoint) rivalsOfTruncate(id writerID, r RegisterRequest) []int {
	if _, b := c.newest(r.Rank); b != nil {
		return b.activeNodes(nil, id)
	}
	if r.Rank == AllRanks && r.Size < c.array.Start(c.array.Ranks()) {
		return c.activeNodes()
	}
	return nil
}

// resizeShared cuts only the blocks that are being written. Whoever truncates a shared file does so for
// all ranks, and may be a dump ahead of some of them.
func (c *checkpoint) resizeShared(r RegisterRequest) error {
	if total := c.array.Start(c.array.Ranks()); r.Size > total {
		return fmt.Errorf("it is too long: the rule's blocks have %d bytes in all, not %d: %w", total, r.Size, unix.EFBIG)
	}
	if !slices.ContainsFunc(c.generations, func(g *generation) bool { return g.state != sealed }) {
		if err := c.begin(r.Mode); err != nil {
			return err
		}
	}
	if !r.Truncate {
		return nil
	}
	c.generations[len(c.generations)-1].begun = true
	for i, g := range c.generations {
		if r.Size >= c.size {
			break
		}
		for rank, b := range g.blocks {
			if size := max(r.Size-c.array.Start(rank), 0); b.state == writing && size < b.size {
				c.startOver(i, rank)
				b.cut(size, writerID{})
			}
		}
	}
	c.size = r.Size
	return nil
}

// HandIn takes a writer's writes, and signs it off unless it has only paused.
func (h *Home) HandIn(node int, r HandInRequest) error {
	return h.run(r.Target, func(c *checkpoint) error { return c.handIn(writerID{node, r.Handle}, r) })
}

func (c *checkpoint) handIn(id writerID, r HandInRequest) error {
	if c.finished.Load() {
		return errFinished
	}
	i := slices.IndexFunc(c.generations, func(g *generation) bool {
		b := g.blocks[r.Rank]
		return b != nil && b.ticket == r.Ticket && b.writers[id] != nil
	})
	switch {
	case i < 0 && len(r.Written) == 0:
		return nil // it was deleted
	case i < 0:
		c.job.Report(c.file, errGone)
		return errGone
	}
	g := c.generations[i]
	b := g.blocks[r.Rank]
	w := b.writers[id]
	if !r.Written.Valid(b.length) || !r.Wrong.Valid(b.length) || !r.Private.Valid(min(c.array.Prefix, int64(len(r.Prefix)))) {
		return fmt.Errorf("node %d handed in bytes outside a block: %w", id.node, unix.EINVAL)
	}
	b.take(w, r, c.array.Prefix)
	c.noteRewrite(g, b, w, r.Written)
	w.active, g.mtime = false, time.Now()
	if len(r.Written) > 0 {
		b.begun, g.begun = true, true
		if c.array.Shared() {
			c.size = max(c.size, c.array.Start(r.Rank)+r.Written.End())
		}
	}
	if r.Ending != Paused {
		g.signOff(b, id)
		b.killed, b.late = r.Ending == Killed, i < len(c.generations)-1
	}
	if len(b.covered) > maxPieces {
		r.Failure = fmt.Sprintf("it is written in more than %d separate pieces, which is the limit", maxPieces)
		b.cut(0, id)
	}
	if r.Failure != "" {
		c.fail(g, r.Rank, r.Failure)
	}

	switch {
	case b.state == failed:
		return fmt.Errorf("the block has failed: %s", b.cause)
	case b.ready():
		g.set(b, status{state: complete})
		if g.complete < c.array.Ranks() {
			return nil
		}
		if err := c.decide(g); err != nil || g.state != sealed || !r.Wait {
			return err
		}
		return c.await(g)
	case r.Ending != Closed || len(b.writers) > 0:
	case b.whole() && len(b.wrong) > 0:
		err := badMarker(c.array, r.Rank, b.wrong[0][0])
		c.closedShort(g, b)
		return fmt.Errorf("%w: %w", err, unix.EINVAL)
	case len(b.covered) > 0:
		c.closedShort(g, b)
	}
	return nil
}

// closedShort warns as soon as every rank has closed a block that does not fit the rule. That cannot yet fail
// the job, since some codes write in stages and close between them.
func (c *checkpoint) closedShort(g *generation, b *block) {
	if g.set(b, status{short: true}); g.short == c.array.Ranks() && !c.history.warnedShort {
		c.history.warnedShort = true
		c.warn("every rank has closed its block of %s unfinished; unless they write more, the rule does not fit: %s", c.file, g.faults(c.array))
	}
}
