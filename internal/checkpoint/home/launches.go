package home

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/process"
)

// This file decides which generation a block belongs to. Each rank passes through the generations in order,
// but counting alone cannot tell a rank that is a dump ahead from a job that died and began again. So:
//
//   - A new launch loses all the generations that the last one left unfinished. It is known by its name, or
//     by its replacing processes that had carried on from dump to dump.
//   - A new process that runs ahead of other ranks may be a new launch. That puts the counts in doubt.
//   - While they are in doubt, a generation takes only blocks whose writers have the same history, and is
//     published only if that history shows it to be one dump, or if no rank is ahead of it.

// doubt says how far each rank's count of dumps can be trusted.
type doubt uint8

const (
	certain doubt = iota
	skewed        // they may be level only by chance while some rank is ahead
	shifted       // some rank's count is probably off, so being level proves nothing
)

// evidence is what a checkpoint knows of its writers as a whole.
type evidence struct {
	launch string          // the named launch that is writing it, if any
	ousted map[string]bool // launches that lost generations to a later one
	doubt  doubt
	// These come from a rank that began a block twice (tries.go).
	unproven error // nothing is published until the job ends with the counts level
	refuted  error // nothing more is taken from these processes
	// deleted has the tries of ranks whose short blocks were deleted when no other rank had one in that generation.
	deleted map[int64][]try
}

func (e *evidence) none() bool {
	return len(e.ousted)+len(e.deleted) == 0 && e.doubt == certain && e.unproven == nil && e.refuted == nil
}

// lineage is what the writers of one generation have in common.
type lineage struct {
	// depth is the least Origin.New among them, and anchor is the process that had carried on for that writer.
	depth      int
	anchor     process.ID
	anchorNode int
	turn       int        // of the writers that have themselves carried on
	launcher   process.ID // the topmost new process above the first writer, if that replaced another
	// These count the blocks whose writers have carried on, and those from under launcher.
	carried, kin int64
	overtaken    bool // a later generation has begun
}

var (
	noProcess process.ID
	errGone   = errors.New("the dump that this descriptor wrote to has been published, deleted or abandoned; open the block again")
)

func (o Origin) process() process.ID { return process.Caller{Line: o.Line}.ID() }

// telling reports whether New says anything about the launch. It does not if the block has only been handed
// to another of several running workers.
func (o Origin) telling() bool { return o.New < len(o.Line) && (o.New == 0 || o.Replaces) }

// under reports whether the writer is one of the first that a process has started for its rank.
func (o Origin) under(launcher process.ID) bool {
	return slices.Contains(o.Line[:min(o.New, len(o.Line))], launcher)
}

// place returns the block that a writer is to write, which it begins if need be.
func (c *checkpoint) place(node int, r RegisterRequest) (*generation, *block, error) {
	i, b := c.newest(r.Rank)
	if r.Ticket != 0 {
		if b == nil || b.ticket != r.Ticket || c.generations[i].state == sealed {
			return nil, nil, errGone
		}
		return c.generations[i], b, nil
	}
	o := r.Origin
	if b != nil && b.process == o.process() {
		o.New = 0 // it may have written through another node
	}
	if err := c.admit(r.Rank, o); err != nil {
		return nil, nil, err
	}
	i, b = c.newest(r.Rank)
	at := i + 1
	for later := at; later < len(c.generations); later++ {
		if o.under(c.generations[later].launcher) {
			at = later
		}
	}
	if b != nil && b.state == writing {
		switch {
		case len(b.writers) > 0:
			if r.Truncate && r.Size == 0 && len(b.covered) > 0 {
				c.startOver(i, r.Rank) // the rank may have gone on to its next dump and left this one open
			}
		case at < len(c.generations) && o.under(c.generations[at].launcher):
			c.leave(i, r.Rank)
		case b.killed && o.Replaces && o.New > 1:
			// Either all ranks were launched again, or this one alone has a second go at its dump.
			c.evidence.doubt = shifted
			c.leave(i, r.Rank)
		case r.Truncate && r.Size == 0 || b.absent:
			c.startOver(i, r.Rank)
		}
		if b.state == writing {
			return c.generations[i], b, nil
		}
	}
	for at < len(c.generations) && !c.fits(c.generations[at], o) {
		at++
	}
	if at == len(c.generations) {
		if err := c.beginFor(o, r.Mode); err != nil {
			return nil, nil, err
		}
	}
	g := c.generations[at]
	c.serial++
	next := &block{ticket: c.serial, length: c.array.BlockSize(r.Rank), status: status{absent: true}, writers: map[writerID]*writer{}}
	if b != nil {
		c.generations[i].set(b, status{state: b.state, absent: b.absent, passed: true})
		if b.state == failed {
			next.before = b.before
		}
	}
	g.blocks[r.Rank] = next
	g.add(node, o)
	c.recallTries(g, r.Rank, o)
	c.header.blockBegun(g, r.Rank, o.process())
	return g, next, nil
}

// admit looks for a change of launch, and refuses a writer that is left over from before one.
func (c *checkpoint) admit(rank int64, o Origin) error {
	e := &c.evidence
	if o.Launch != "" && o.Launch != e.launch {
		// Launchers use a name again in time, but then its old processes have gone.
		if e.ousted[o.Launch] && !o.Replaces {
			return errors.New("two launches are writing it at once, and the later has taken it over")
		}
		if e.launch != "" {
			if c.dropUnsealed() {
				if e.ousted == nil {
					e.ousted = map[string]bool{}
				}
				e.ousted[e.launch] = true
			}
			*e = evidence{ousted: e.ousted}
		}
		e.launch = o.Launch
		delete(e.ousted, o.Launch)
	}
	next, b := c.newest(rank)
	if b == nil || b.state != writing {
		next = min(next+1, len(c.generations)-1)
	}
	if e.refuted != nil && o.Replaces || next >= 0 && c.relaunched(c.generations[next], o) {
		c.dropUnsealed()
		*e = evidence{launch: e.launch, ousted: e.ousted, doubt: skewed}
		c.dropOutlived(o)
	}
	return e.refuted
}

// dropOutlived drops what an old launch left under the rule's other names. The new launch's processes will
// have carried on by the time they reach those, and could then not be told from the old.
func (c *checkpoint) dropOutlived(o Origin) {
	c.each(".", func(other *checkpoint) {
		if other != c && slices.ContainsFunc(other.generations, func(g *generation) bool { return c.outlived(g, o) }) {
			other.dropUnsealed()
			other.evidence = evidence{ousted: other.evidence.ousted}
		}
	})
}

// relaunched reports whether a writer has come in place of the processes that carried on into a generation.
func (c *checkpoint) relaunched(g *generation, o Origin) bool {
	// The ranks of a failed launch may hang on, but those of a new one do not share their launcher.
	newLauncher := g.state != sealed && g.depth == 0 && o.New > 1 && o.New != Unrelated && !slices.Contains(o.Line, g.anchor)
	return newLauncher || c.outlived(g, o)
}

// outlived reports whether the processes that carried on into a generation have ended, and a writer's are newer.
func (r *rule) outlived(g *generation, o Origin) bool {
	return g.state != sealed && o.New > g.depth && !slices.Contains(o.Line, g.anchor) && !r.job.Running(g.anchorNode, g.anchor)
}

// fits reports whether a writer may add its rank's next block to a generation.
func (c *checkpoint) fits(g *generation, o Origin) bool {
	if !o.telling() || g.depth == Unrelated || o.under(g.launcher) {
		return true
	}
	if o.New == 0 && g.depth > 1 && g.anchor != o.process() {
		c.evidence.doubt = max(c.evidence.doubt, skewed) // it has outlived a change of launcher at other ranks
	}
	return c.evidence.doubt == certain || o.New == g.depth && (o.New > 0 || o.Turn == g.turn)
}

// beginFor begins a generation for a writer that is ahead of all others.
func (c *checkpoint) beginFor(o Origin, mode uint32) error {
	if o.New > 0 && slices.ContainsFunc(c.generations, func(g *generation) bool { return int64(len(g.blocks)) < c.array.Ranks() }) {
		c.evidence.doubt = max(c.evidence.doubt, skewed)
	}
	if err := c.begin(mode); err != nil {
		return err
	}
	if o.New > 0 && o.telling() {
		c.generations[len(c.generations)-1].launcher = o.Line[o.New-1]
		c.dropOutlived(o)
	}
	return nil
}

func (l *lineage) add(node int, o Origin) {
	if o.telling() && o.New < l.depth {
		l.depth, l.anchor, l.anchorNode, l.turn = o.New, o.Line[o.New], node, o.Turn
	}
	if o.New == 0 {
		l.carried++
	}
	if o.under(l.launcher) {
		l.kin++
	}
}

// decide publishes or holds a generation whose last block has just become complete, or else says why it is lost.
func (c *checkpoint) decide(g *generation) error {
	e, ranks := &c.evidence, c.array.Ranks()
	for _, older := range c.generations[:slices.Index(c.generations, g)] {
		c.abandonTries(older)
	}
	replaced, err := c.judgeTries(g)
	err = cmp.Or(err, e.refuted)
	proven := g.carried == ranks || g.kin == ranks
	if err == nil && g.reported {
		return nil
	}
	if err == nil && e.doubt == shifted && !proven {
		err = errors.New("a rank was started again part of the way through a dump, so there is no telling which dump its blocks are of")
	}
	switch {
	case err != nil:
		c.lose(g, err)
		if e.refuted != nil {
			c.dropUnsealed()
		}
		return err
	case e.unproven != nil || e.doubt == skewed && g.overtaken && !proven:
		g.state = held
		return nil
	case replaced:
		e.doubt = skewed // the other ranks may be about to write this dump again
	case g.overtaken:
		e.doubt = min(e.doubt, skewed)
	default:
		e.doubt = certain
	}
	c.seal(g)
	return nil
}

// publishIfLevel is for the end of the job, when ranks that are level have written the same number of dumps.
func (c *checkpoint) publishIfLevel() {
	if n := len(c.generations); n > 0 && c.generations[n-1].state == held && !c.generations[n-1].overtaken {
		c.seal(c.generations[n-1])
	}
}

func (c *checkpoint) whyUnpublished(g *generation) error {
	switch {
	case g.state != held:
		return fmt.Errorf("it is incomplete; %s", g.faults(c.array))
	case c.evidence.unproven != nil:
		return c.evidence.unproven
	}
	return errors.New("new processes began the next dump before all ranks had begun this one, so its blocks may be of two launches")
}
