package home

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// This file says what a block's name stands for.

// published returns the file that has the final name, and whether there is one.
func (c *checkpoint) published() (unix.Stat_t, bool, error) {
	return c.classify(c.storage.Stat(c.file))
}

// classify does not count a header with no payload after it.
func (r *rule) classify(st unix.Stat_t, err error) (unix.Stat_t, bool, error) {
	if errors.Is(err, fs.ErrNotExist) {
		return st, false, nil
	}
	header := r.array.Offset > 0 && st.Size <= r.array.Offset
	return st, err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR && !header, err
}

// nameOf is the entry of unlinked that a rank goes by.
func (c *checkpoint) nameOf(rank int64) int64 {
	if c.array.Shared() {
		return 0
	}
	return rank
}

// Look says where the newest version of a block is.
func (h *Home) Look(r LookRequest, waiting func()) (LookReply, error) {
	return with(h, r.Target, func(c *checkpoint) (LookReply, error) {
		if r.Rank == AllRanks && (r.Read || !c.array.Shared()) {
			return LookReply{}, unix.EINVAL
		}
		// A launch restarts from the last whole dump, and not from what an earlier one left unfinished.
		restarting := r.Read && r.Launch != "" && c.evidence.launch != "" && r.Launch != c.evidence.launch
		if i, b := c.newest(r.Rank); r.Read && c.publishing() && (b == nil || restarting || c.generations[i].state == sealed) {
			waiting()
			c.awaitSealed()
		}
		if restarting && len(c.generations) > 0 {
			if st, exists, err := c.published(); exists || err != nil {
				return c.lookPublished(LookReply{}, st, r, err)
			}
			if _, b := c.newest(r.Rank); b != nil {
				return LookReply{Foreign: true}, nil
			}
		}
		return c.look(r)
	})
}

// look gives up the lock if it needs the published file, since a job's ranks would otherwise queue for a stat each.
func (c *checkpoint) look(r LookRequest) (LookReply, error) {
	if reply, known := c.lookUnpublished(r); known {
		return reply, nil
	}
	changes := c.changes
	c.mu.Unlock()
	st, exists, err := c.classify(c.stats.Do(c.file, func() (unix.Stat_t, error) { return c.storage.Stat(c.file) }))
	c.mu.Lock()
	reply, known := c.lookUnpublished(r)
	if known {
		return reply, nil
	}
	if c.changes != changes {
		st, exists, err = c.published()
	}
	if !exists {
		return reply, err
	}
	return c.lookPublished(reply, st, r, nil)
}

// lookUnpublished reports whether its answer is complete, whatever file has the final name.
func (c *checkpoint) lookUnpublished(r LookRequest) (reply LookReply, known bool) {
	if c.array.Shared() && len(c.generations) > 0 {
		g := c.generations[len(c.generations)-1]
		reply = LookReply{Exists: true, Size: c.size, Mode: g.mode, Mtime: g.mtime.UnixNano()}
		if c.size < c.array.Start(c.array.Ranks()) || r.Rank == AllRanks && r.Writers {
			reply.Writers = c.activeNodes()
		}
		if r.Rank == AllRanks {
			reply.Hidden, reply.Whole = g.hidden.Name(), g.state != filling
		}
	}
	if i, b := c.newest(r.Rank); b != nil {
		if !b.absent {
			c.lookAtBlock(&reply, c.generations[i], b, r)
		}
		return reply, true
	}
	_, gone := c.unlinked[c.nameOf(r.Rank)]
	return reply, gone || reply.Exists && !r.Read
}

func (c *checkpoint) lookPublished(reply LookReply, st unix.Stat_t, r LookRequest, err error) (LookReply, error) {
	if !reply.Exists {
		reply = LookReply{Exists: true, Size: c.array.NameSize(r.Rank), Mode: st.Mode & 0o666, Mtime: st.Mtim.Nano()}
	}
	if reply.Published, reply.Ino = true, st.Ino; err != nil || !r.Read {
		return reply, err
	}
	source, err := c.storage.Describe(c.file, st)
	if err != nil {
		return reply, fmt.Errorf("cannot read blocks from %s: %w: %w", c.file, err, unix.EINVAL)
	}
	reply.Version, reply.Prefix = source.Version, source.Prefix(r.Rank)
	return reply, c.beginRestart(source)
}

func (c *checkpoint) lookAtBlock(reply *LookReply, g *generation, b *block, r LookRequest) {
	if !reply.Exists {
		*reply = LookReply{Exists: true, Size: b.size, Mode: g.mode, Mtime: g.mtime.UnixNano()}
	}
	reply.Hidden, reply.Whole = g.hidden.Name(), b.whole() && len(b.wrong) == 0 && b.state != failed
	if reply.Writers = b.activeNodes(reply.Writers, writerID{}); !r.Read {
		return
	}
	reply.Known = r.Off + r.N
	if reply.Covered = b.covered.Within(r.Off, reply.Known); len(reply.Covered) > MaxSpans {
		reply.Covered = reply.Covered[:MaxSpans]
		reply.Known = reply.Covered.End()
	}
	reply.Prefix = make([]byte, c.array.Prefix)
	copy(reply.Prefix, b.prefix)
}

func (c *checkpoint) activeNodes() []int {
	var nodes []int
	for _, g := range c.generations {
		if g.writers == 0 {
			continue
		}
		for _, b := range g.blocks {
			nodes = b.activeNodes(nodes, writerID{})
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// List returns the ranks whose block names exist.
func (h *Home) List(t Target) (ListReply, error) { return with(h, t, (*checkpoint).list) }

func (c *checkpoint) list() (reply ListReply, err error) {
	if c.removal != nil {
		c.awaitSuccessor()
		c.awaitSealed()
	}
	_, exists, err := c.published()
	if err != nil {
		return reply, err
	}
	if c.array.Shared() {
		if len(c.generations) > 0 || exists && len(c.unlinked) == 0 {
			reply.Ranks.Add(0, 1)
		}
		return reply, nil
	}
	if exists {
		reply.Ranks.Add(0, c.array.Ranks())
		reply.Digits = c.storage.Digits(c.file)
	}
	for rank := range c.unlinked {
		reply.Ranks.Remove(rank, rank+1)
	}
	for _, g := range c.generations {
		reply.Digits = max(reply.Digits, g.digits)
		for _, rank := range slices.Sorted(maps.Keys(g.blocks)) {
			if g.blocks[rank].absent {
				reply.Ranks.Remove(rank, rank+1)
			} else {
				reply.Ranks.Add(rank, rank+1)
			}
		}
	}
	return reply, nil
}
