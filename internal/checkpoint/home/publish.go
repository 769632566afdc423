package home

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/history"
)

// This file has the beginning of a generation and its two ends: it is published, or it is dropped.

// maxGenerations is how many dumps one rank may be ahead of another.
const maxGenerations = 256

func (c *checkpoint) begin(mode uint32) error {
	switch {
	case c.finished.Load():
		return errFinished
	case len(c.generations) >= maxGenerations:
		return fmt.Errorf("one rank is %d dumps ahead of another, which is the limit; of the oldest, %w: %w",
			maxGenerations, c.whyUnpublished(c.generations[0]), unix.EBUSY)
	}
	old, exists, err := c.published()
	if err != nil {
		return err
	}
	if exists {
		mode = old.Mode
	} else if mode == 0 {
		mode = 0o644
	}
	c.serial++
	g := &generation{serial: c.serial, mode: mode&0o666 | 0o600, mtime: time.Now(), blocks: map[int64]*block{}, lineage: lineage{depth: Unrelated}}
	if g.hidden, err = c.storage.Create(c.file, g.mode); err != nil {
		return err
	}
	if n := len(c.generations); n > 0 {
		c.generations[n-1].overtaken = true
	} else if c.size = 0; c.array.Shared() && exists && len(c.unlinked) == 0 {
		c.size = c.array.Start(c.array.Ranks())
	}
	c.generations = append(c.generations, g)
	c.moveHeader()
	return nil
}

// seal starts to publish a generation, after any older one that is sealed. The others before it never will be.
// Ranks may go on to the next meanwhile.
func (c *checkpoint) seal(g *generation) {
	var before *generation
	for _, older := range slices.Clone(c.generations[:slices.Index(c.generations, g)]) {
		if older.state == sealed {
			before = older
		} else {
			c.drop(older, older.begun && older.state != held)
		}
	}
	g.state, g.published = sealed, make(chan struct{})
	c.users++
	go func() { // Finish waits for it
		c.mu.Lock()
		defer c.mu.Unlock()
		defer c.done()
		defer close(g.published)
		if before != nil {
			_ = c.await(before) // it has been reported
		}
		g.err = c.publish(g)
		c.forgetGeneration(g)
		c.changes++
		switch {
		case g.err == nil:
			c.nowPublished(g)
		case errors.Is(g.err, ErrMoved):
			c.history.Lose(g.serial)
			c.job.Report(c.file, errors.New(g.err.Error()))
		default:
			c.lose(g, g.err)
		}
		c.removeUnneeded()
	}()
}

// publish gives up the lock while the storage works.
func (c *checkpoint) publish(g *generation) error {
	if err := c.awaitHeader(); err != nil {
		g.hidden.Keep()
		return err
	}
	d := Dump{Digits: g.digits, Header: g.header}
	for rank := range c.array.Ranks() {
		b := g.blocks[rank]
		d.Sums, d.Unsummed = d.Sums.Merge(b.sums), d.Unsummed || b.unsummed
		if c.array.Prefix > 0 {
			d.Prefixes = append(d.Prefixes, b.prefix)
		}
		if b.real.Path != "" {
			d.Replaced = append(d.Replaced, b.real)
		}
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	return g.hidden.Publish(d)
}

func (c *checkpoint) nowPublished(g *generation) {
	c.log.Debug().Str("file", c.file).Msg("published")
	c.history.Add(c.file, history.Publication{Serial: g.serial, HeaderFirst: g.headerFirst})
	if p := c.header.pending; p != nil && p.owner == g {
		p.owner, p.before = nil, Header{Bytes: p.before.Bytes, Payload: true}
	}
	// The deletions were meant for the file that has just been replaced.
	c.removal = nil
	for rank := range c.unlinked {
		if _, b := c.newest(rank); b != nil && b.absent {
			c.unlinked[rank] = false
		} else {
			delete(c.unlinked, rank)
		}
	}
}

// await waits for a sealed generation to be published, and gives up the lock meanwhile.
func (c *checkpoint) await(g *generation) error {
	c.mu.Unlock()
	defer c.mu.Lock()
	<-g.published
	return g.err
}

// publishing reports whether some generation is sealed. Those that are come before all others.
func (c *checkpoint) publishing() bool {
	return len(c.generations) > 0 && c.generations[0].state == sealed
}

// awaitSealed waits for the generations that are sealed now. Ranks that keep dumping cannot prolong it.
func (c *checkpoint) awaitSealed() {
	for _, g := range slices.Backward(c.generations) {
		if g.state == sealed {
			_ = c.await(g) // it has been reported
			return
		}
	}
}

// awaitPublished returns when no generation is sealed, for a caller that is going to change what they touch.
func (c *checkpoint) awaitPublished() {
	for c.publishing() {
		c.awaitSealed()
	}
}

// awaitSuccessor waits for the publishing that a deleted file is waiting for.
func (c *checkpoint) awaitSuccessor() {
	if c.removal != nil {
		c.each(".", (*checkpoint).awaitSealed)
	}
}

// fail ends a block's chances, and so its generation's.
func (c *checkpoint) fail(g *generation, rank int64, cause string) {
	if b := g.blocks[rank]; b.state != failed {
		g.set(b, status{state: failed, absent: b.absent, passed: b.passed})
		b.cause, g.begun = cause, true
		c.lose(g, fmt.Errorf("the block of rank %d failed: %s", rank+c.array.FirstRank, cause))
	}
}

// lose fails the job for a generation that can never be published. It says so once, however many ranks fail.
func (c *checkpoint) lose(g *generation, cause error) {
	if !g.reported {
		g.reported = true
		c.history.Lose(g.serial)
		c.job.Report(c.file, fmt.Errorf("the checkpoint was not published, and any older one is untouched: %s. Its bytes are kept in %s until lexfs clean removes them",
			cause.Error(), g.hidden.Path()))
	}
}

// dropPassed drops the unpublished generations that no name leads to any more.
func (c *checkpoint) dropPassed() {
	for i := 0; i < len(c.generations); i++ {
		g := c.generations[i]
		// Once all its blocks are deleted, a generation is kept only to count the ranks that have had their turn.
		vacant := g.present == 0 && (g.left == 0 || int64(len(g.blocks)) == c.array.Ranks() && !g.overtaken) && !c.array.Shared()
		if g.state != sealed && (g.left == c.array.Ranks() || vacant) {
			if g.overtaken {
				c.abandonTries(g)
			} else if g.left == 0 {
				c.keepTries(g)
			}
			c.drop(g, g.reported)
			i--
		}
	}
}

// dropUnsealed gives up every generation that is not being published, and reports whether there was any.
func (c *checkpoint) dropUnsealed() (dropped bool) {
	for _, g := range slices.Clone(c.generations) {
		// A shared file that is only created so far may be the new launch's.
		if g.state != sealed && (len(g.blocks) > 0 || c.finished.Load()) {
			// A writer that has only created its block may have written all of it, and will never say so now.
			c.drop(g, g.begun || g.writers > 0 && c.finished.Load())
			dropped = true
		}
	}
	return dropped
}

// drop ends a generation unpublished. One that was lost, and not deleted or superseded, fails the job and keeps
// its bytes.
func (c *checkpoint) drop(g *generation, lost bool) {
	c.forgetGeneration(g)
	if lost {
		g.hidden.Keep()
		c.lose(g, c.whyUnpublished(g))
	} else if err := g.hidden.Discard(); err != nil {
		c.warn("cannot remove the deleted blocks of %s; lexfs clean will: %v", c.file, err)
	}
}

func (c *checkpoint) forgetGeneration(g *generation) {
	c.generations = slices.DeleteFunc(c.generations, func(o *generation) bool { return o == g })
}
