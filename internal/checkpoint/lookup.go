package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
)

// This file is what the home says a block's name stands for, and what deleting it means.

// published returns the file that has the final name. A header with no payload after it is not yet one.
func (c *checkpoint) published() (unix.Stat_t, bool, error) {
	return c.classify(c.Node.Stat(c.key.File))
}

// sharedStat is published with the checkpoint unlocked, so that a job's ranks do not queue for a stat each.
func (c *checkpoint) sharedStat() (unix.Stat_t, bool, error) {
	c.mu.Unlock()
	defer c.mu.Lock()
	return c.classify(c.stats.Do(c.key.File, func() (unix.Stat_t, error) { return c.Node.Stat(c.key.File) }))
}

func (c *checkpoint) classify(st unix.Stat_t, err error) (unix.Stat_t, bool, error) {
	header := c.array.Offset > 0 && st.Size <= c.array.Offset
	return st, err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR && !header, ifPresent(err)
}

// nameOf is the entry of unlinked that a rank goes by.
func (c *checkpoint) nameOf(rank int64) int64 {
	if c.array.Shared() {
		return 0
	}
	return rank
}

func (c *checkpoint) look(_ int, r lookRequest) (lookReply, error) { return c.find(r, true) }

func (c *checkpoint) find(r lookRequest, shareable bool) (reply lookReply, err error) {
	shared := c.array.Shared()
	if r.Rank == allRanks && (r.Read || !shared) {
		return reply, unix.EINVAL
	}
	if i, b := c.newest(r.Rank); r.Read && (b == nil || c.generations[i].sealed()) {
		c.settle()
	}
	if shared && len(c.generations) > 0 {
		g := c.generations[len(c.generations)-1]
		reply = lookReply{Exists: true, Size: c.size, Mode: g.mode, Mtime: g.mtime.UnixNano()}
		if c.size < c.array.Start(c.array.Ranks()) || r.Rank == allRanks && r.Writers {
			reply.Writers = c.activeNodes()
		}
		if r.Rank == allRanks {
			reply.Hidden, reply.Whole = g.hidden, g.sealed()
		}
	}
	if i, b := c.newest(r.Rank); b != nil {
		if !b.absent {
			c.lookUnpublished(&reply, c.generations[i], b, r)
		}
		return reply, nil
	}
	if _, gone := c.unlinked[c.nameOf(r.Rank)]; gone || reply.Exists && !r.Read {
		return reply, nil
	}
	stat, changes := c.published, c.changes
	if len(c.generations) == 0 && !r.Writers && shareable {
		stat = c.sharedStat
	}
	st, exists, err := stat()
	if _, b := c.newest(r.Rank); b != nil || c.changes != changes {
		return c.find(r, false)
	}
	if !exists {
		return reply, err
	}
	if !reply.Exists {
		reply = lookReply{Exists: true, Size: blockFileSize(c.array, r.Rank), Mode: st.Mode & 0o666, Mtime: st.Mtim.Nano()}
	}
	reply.Published, reply.Ino = true, st.Ino
	if r.Read {
		prefix, err := c.agreements[c.key.Array].check(c, st)
		if err != nil {
			return reply, fmt.Errorf("cannot read blocks from %s: %w: %w", c.key.File, err, unix.EINVAL)
		}
		reply.Prefix = prefix(r.Rank)
		if !r.Probe {
			c.noteRead(r.Rank)
		}
	}
	return reply, nil
}

func (c *checkpoint) lookUnpublished(reply *lookReply, g *generation, b *block, r lookRequest) {
	if !reply.Exists {
		*reply = lookReply{Exists: true, Size: b.size, Mode: g.mode, Mtime: g.mtime.UnixNano()}
	}
	reply.Hidden, reply.Whole, reply.Writers = g.hidden, b.whole() && len(b.wrong) == 0 && b.state != failed, b.activeNodes(reply.Writers)
	if !r.Read {
		return
	}
	reply.Known = r.Off + r.N
	if reply.Covered = b.covered.within(r.Off, reply.Known); len(reply.Covered) > maxSpans {
		reply.Covered = reply.Covered[:maxSpans]
		reply.Known = reply.Covered.end()
	}
	reply.Prefix = make([]byte, c.array.Prefix)
	copy(reply.Prefix, b.prefix)
}

func (c *checkpoint) activeNodes() []int {
	var nodes []int
	for _, g := range c.generations {
		for _, b := range g.blocks {
			nodes = b.activeNodes(nodes)
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func (c *checkpoint) noteRead(rank int64) {
	const mostFiles = 1024
	c.home.mu.Lock()
	defer c.home.mu.Unlock()
	if c.reads[c.key] == nil && len(c.reads) < mostFiles {
		c.reads[c.key] = &spans{}
	}
	if read := c.reads[c.key]; read != nil {
		read.add(rank, rank+1)
	}
}

// An agreement remembers that a rule suits a file, so that a restart reads its description only once.
type agreement struct {
	mu     sync.Mutex
	stamp  [2]stamp
	prefix func(rank int64) []byte
}

type stamp struct {
	ino   uint64
	size  int64
	ctime unix.Timespec
}

func (a *agreement) check(c *checkpoint, st unix.Stat_t) (func(int64) []byte, error) {
	text, _ := c.Backing.Stat(c.key.File + description.Suffix) // Read tells of any error that matters
	now := [2]stamp{{st.Ino, st.Size, st.Ctim}, {text.Ino, text.Size, text.Ctim}}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.prefix != nil && a.stamp == now {
		return a.prefix, nil
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, errors.New("it is not a regular file; use a hard link, or a rule that names the file itself")
	}
	d, err := description.Read(c.Backing, c.key.File)
	if err != nil {
		return nil, err
	}
	a.stamp = now
	a.prefix, err = c.array.Agree(d, st.Size)
	return a.prefix, err
}

// replaced drops what was seen of a published file.
func (c *checkpoint) replaced() {
	c.changes++
	a := &c.agreements[c.key.Array]
	a.mu.Lock()
	defer a.mu.Unlock()
	a.prefix = nil
}

func (c *checkpoint) list(int, target) (reply listReply, err error) {
	_, exists, err := c.published()
	if err != nil {
		return reply, err
	}
	if c.array.Shared() {
		if len(c.generations) > 0 || exists && len(c.unlinked) == 0 {
			reply.Ranks.add(0, 1)
		}
		return reply, nil
	}
	if exists {
		reply.Ranks.add(0, c.array.Ranks())
		if d, _ := description.Read(c.Backing, c.key.File); d != nil { // a damaged one is refused on reading
			reply.Digits = d.RankDigits
		}
	}
	for rank := range c.unlinked {
		reply.Ranks.remove(rank, rank+1)
	}
	for _, g := range c.generations {
		reply.Digits = max(reply.Digits, g.digits)
		for _, rank := range slices.Sorted(maps.Keys(g.blocks)) {
			if g.blocks[rank].absent {
				reply.Ranks.remove(rank, rank+1)
			} else {
				reply.Ranks.add(rank, rank+1)
			}
		}
	}
	return reply, nil
}
