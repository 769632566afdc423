package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
)

// This file decides which generation a rank's bytes belong to. Each rank passes through every generation
// in order, and leaves one only when its block there is complete, or can never be.

// maxGenerations is how many dumps one rank may be ahead of another.
const maxGenerations = 256

// newest returns a rank's block in the latest generation that has one, or -1 and nil.
func (c *checkpoint) newest(rank int64) (int, *block) {
	for i, g := range slices.Backward(c.generations) {
		if b := g.blocks[rank]; b != nil {
			return i, b
		}
	}
	return -1, nil
}

// assign returns the block that a write or a truncate goes to, and makes the handle one of its writers.
func (c *checkpoint) assign(from int, rank int64, w writer, emptying bool) (*generation, *block, error) {
	if rank == allRanks {
		return nil, nil, unix.EINVAL
	}
	i, b := c.newest(rank)
	same := b != nil && b.ticket == w.Ticket && !c.generations[i].sealed()
	if b != nil && !same && emptying {
		c.startOver(i, rank)
	}
	if !same && (b == nil || b.state != writing) {
		if i++; i == len(c.generations) {
			if err := c.begin(w.Mode); err != nil {
				return nil, nil, err
			}
		}
		if b != nil {
			c.generations[i-1].set(b, status{b.state, b.absent, true})
		}
		b = &block{ticket: c.tickets.Add(1), length: c.array.BlockSize(rank), status: status{absent: true}}
		c.generations[i].blocks[rank] = b
	}
	g := c.generations[i]
	if b.state != failed {
		g.set(b, status{})
	}
	g.digits, g.mtime = max(g.digits, w.Digits), time.Now()
	if b.writers == nil {
		b.writers = map[writerID]*session{}
	}
	if id := (writerID{from, w.Handle}); b.writers[id] == nil {
		b.writers[id] = &session{}
	}
	c.tidy()
	return g, b, nil
}

// startOver is told that a block is about to be emptied. If it was closed short, this is either another try
// at the same dump or the start of the next, and only what the other ranks do can tell which.
func (c *checkpoint) startOver(i int, rank int64) {
	g := c.generations[i]
	b := g.blocks[rank]
	if b.state != writing || len(b.covered) == 0 || len(b.writers) > 0 {
		return
	}
	if i == len(c.generations)-1 {
		b.restarted = true
		return
	}
	kind, detail := b.fault(c.array, rank)
	if detail != "" {
		kind += ": " + detail
	}
	c.fail(g, rank, kind)
}

// begin adds a generation.
func (c *checkpoint) begin(mode uint32) error {
	switch err := c.checkDoubt(); {
	case err != nil:
		return err
	case c.finished.Load():
		return errFinished
	case len(c.generations) >= maxGenerations:
		return fmt.Errorf("one rank is %d dumps ahead of another, which is the limit; the oldest has %s: %w",
			maxGenerations, c.generations[0].faults(c.array), unix.EBUSY)
	}
	file := c.key.File
	if err := description.CheckTarget(c.Backing, file); err != nil {
		return err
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
	g := &generation{hidden: partial.Name(c.Job, file), mode: mode&0o666 | 0o600, mtime: time.Now(), blocks: map[int64]*block{}}
	if err := c.makeDir(path.Dir(file)); err != nil {
		return err
	}
	if g.file, err = c.openHidden(c.array, file, g.hidden, unix.O_CREAT|unix.O_EXCL, g.mode); err != nil {
		return err
	}
	if c.array.Shared() && len(c.generations) == 0 {
		if c.size = 0; exists && len(c.unlinked) == 0 {
			c.size = c.array.Start(c.array.Ranks())
		}
	}
	c.generations = append(c.generations, g)
	return nil
}

// checkDoubt refuses a next dump while the last holds a block that may itself be of the next.
func (c *checkpoint) checkDoubt() error {
	if c.doubt != nil || len(c.generations) == 0 {
		return c.doubt
	}
	g := c.generations[len(c.generations)-1]
	for rank, b := range g.blocks {
		if b.restarted && !g.sealed() && b.state != deleted {
			c.doubt = fmt.Errorf("rank %d closed a short block and began again, so there is no telling which dump its blocks are of; "+
				"this job can write no more under the name %s", rank+c.array.FirstRank, c.key.File)
			c.fail(g, rank, c.doubt.Error())
		}
	}
	return c.doubt
}

func (c *checkpoint) makeDir(dir string) error {
	if _, err := c.Backing.Stat(dir); dir == "." || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := c.makeDir(path.Dir(dir)); err != nil {
		return err
	}
	if err := c.Backing.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return c.Backing.SyncDir(path.Dir(dir))
}

// fail ends a block's chances, and so its generation's.
func (c *checkpoint) fail(g *generation, rank int64, cause string) {
	b := g.blocks[rank]
	if b.state == failed {
		return
	}
	g.set(b, status{failed, b.absent, b.passed})
	b.cause, g.begun = cause, true
	if !g.reported {
		g.reported = true
		c.report(g, fmt.Errorf("the block of rank %d failed: %s", rank+c.array.FirstRank, cause))
	}
}

func (c *checkpoint) report(g *generation, cause error) {
	c.Node.Report(c.key.File, fmt.Errorf("the checkpoint was not published, and any older one is untouched: %s. Its bytes are kept in %s until lexfs clean removes them",
		cause.Error(), filepath.Join(c.Backing.Path(), g.hidden)))
}

// tidy retires the generations that will never be published and that no name leads to any more.
func (c *checkpoint) tidy() {
	for i := 0; i < len(c.generations); i++ {
		g := c.generations[i]
		vacant := g.present+g.left == 0 && !c.array.Shared()
		if !g.sealed() && (g.left == c.array.Ranks() || vacant) {
			c.retire(g, g.reported)
			i--
		}
	}
}

// retire drops a generation unpublished. One that was lost, and not deleted, fails the job and keeps its bytes.
func (c *checkpoint) retire(g *generation, lost bool) {
	c.generations = slices.DeleteFunc(c.generations, func(o *generation) bool { return o == g })
	if lost {
		_ = g.file.Release() // an error would stick to the file, whose loss is reported here
		c.report(g, fmt.Errorf("it is incomplete; %s", g.faults(c.array)))
		return
	}
	if err := errors.Join(c.Node.Unlink(g.hidden), g.file.Release()); err != nil {
		c.warn("cannot remove the deleted blocks of %s; lexfs clean will: %v", c.key.File, err)
	}
}
