package home

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// maxPieces bounds the separate ranges of one unfinished block.
const maxPieces = 1 << 21

// Register makes an open file on a node one of a block's writers. A refusal fails the job, since applications
// ignore such errors.
func (h *Home) Register(node int, r RegisterRequest, waiting func()) (RegisterReply, error) {
	return with(h, r.Target, func(c *checkpoint) (RegisterReply, error) {
		reply, err := c.register(writerID{node, r.Handle}, r, waiting)
		if err != nil {
			c.noteRefusal()
			c.job.Report(c.file, fmt.Errorf("a block cannot be written: %s", err.Error()))
		}
		return reply, err
	})
}

// Refuse fails the job for a write to a name that is no block, whose data would be in no checkpoint. It says so once,
// however many ranks have such names.
func (h *Home) Refuse(r RefuseRequest) error {
	return h.run(r.Target, func(c *checkpoint) error {
		if c.noteRefusal(); c.refused != c.file {
			c.refused = c.file
			c.job.Report(r.Path, errors.New(r.Cause))
		}
		return nil
	})
}

// mustWait reports whether a new writer has to wait for publishing: because a header may have to be taken out of
// what is being published, or because the ranks dump faster than the storage takes it.
func (c *checkpoint) mustWait() bool {
	return c.publishing() && (c.header.pending != nil || len(c.generations) >= maxGenerations)
}

func (c *checkpoint) register(id writerID, r RegisterRequest, waiting func()) (reply RegisterReply, err error) {
	if r.Size < 0 || r.Rank == AllRanks && !c.array.Shared() || r.Origin.New < 0 {
		return reply, unix.EINVAL
	}
	for {
		if r.Create {
			if now, err := c.look(LookRequest{Target: r.Target}); err != nil || now.Exists {
				return RegisterReply{Exists: r.Exclusive}, err
			}
		}
		if !c.mustWait() {
			break
		}
		waiting()
		_ = c.await(c.generations[0]) // it has been reported
	}
	if c.isDead(id.node) {
		return reply, fmt.Errorf("node %d has died: %w", id.node, unix.EIO)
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
	reply.Rivals = b.activeNodes(nil, id)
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
func (h *Home) HandIn(node int, r HandInRequest, waiting func()) error {
	return h.run(r.Target, func(c *checkpoint) error { return c.handIn(writerID{node, r.Handle}, r, waiting) })
}

func (c *checkpoint) handIn(id writerID, r HandInRequest, waiting func()) error {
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
		b.begun, g.begun, w.wrote = true, true, true
		if c.array.Shared() {
			c.size = max(c.size, c.array.Start(r.Rank)+r.Written.End())
		}
	}
	if r.Ending != Paused {
		g.signOff(b, id)
		b.killed, b.late = r.Ending == Killed || w.outlives, i < len(c.generations)-1
		for _, other := range b.writers {
			other.outlives = other.outlives || r.Ending == Killed && w.wrote
		}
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
		waiting()
		return c.await(g)
	case r.Ending != Closed || len(b.writers) > 0:
	case b.whole() && len(b.wrong) > 0:
		err := badMarker(c.array, r.Rank, b.wrong[0][0])
		c.warnOfMisfit("rank %d has closed its block of %q, and unless it mends this the rule does not fit: %v", r.Rank+c.array.FirstRank, c.file, err)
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
	if g.set(b, status{short: true}); g.short == c.array.Ranks() && !c.warnedMisfit {
		c.warnOfMisfit("every rank has closed its block of %s unfinished; unless they write more, the rule does not fit: %s", c.file, g.faults(c.array))
	}
}

// warnOfMisfit warns once for a rule, however many ranks and dumps show that it is wrong.
func (r *rule) warnOfMisfit(format string, args ...any) {
	if !r.warnedMisfit {
		r.warnedMisfit = true
		r.warn(format, args...)
	}
}
