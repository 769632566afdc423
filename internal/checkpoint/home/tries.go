package home

import (
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/process"
)

// A rank that leaves a block short or open and then writes it anew is either trying the same dump again or starting
// the next. Its bytes have to go somewhere at once, so the home guesses: the next dump if other ranks have
// begun that, and otherwise the same. The guess is checked when the generation is complete. A second try
// repeats the bytes of the first, and another dump does not.

// maxTries is how often a rank may begin one block.
const maxTries = 64

// A try is what a rank had written of a block when it started over.
type try struct {
	covered      spans.Set // empty if its bytes show nothing
	sums         description.Sums
	process      process.ID
	last         bool // all other ranks had finished, as they would have at a barrier between dumps
	killed, late bool // as in block
}

func (c *checkpoint) tryOf(g *generation, b *block) try {
	t := try{process: b.process, last: g.complete == c.array.Ranks()-1, killed: b.killed, late: b.late}
	if !b.unsummed && b.sums.Total() != (description.Checksum{}) && len(b.covered) <= MaxSpans {
		t.covered, t.sums = slices.Clone(b.covered), b.sums
	}
	return t
}

// startOver is told that an unfinished block is about to be emptied by someone other than its writer.
func (c *checkpoint) startOver(i int, rank int64) {
	g := c.generations[i]
	b := g.blocks[rank]
	t := b.withdrawn
	if b.begun {
		t = new(c.tryOf(g, b))
	}
	switch {
	case t == nil:
	case (g.overtaken || g.left > 0) && (len(b.tries) >= g.mostTries || g.reported) && len(b.writers) == 0:
		c.leave(i, rank)
		b.before = t
	case len(b.tries) == maxTries:
		c.fail(g, rank, fmt.Sprintf("it was begun %d times and never finished", maxTries))
	default:
		g.addTry(b, *t)
	}
	b.begun, b.withdrawn = false, nil
}

func (g *generation) addTry(b *block, t try) {
	b.tries = append(b.tries, t)
	g.mostTries = max(g.mostTries, len(b.tries))
}

// keepTries is for a generation that goes because all its blocks were deleted unfinished. Ranks that had not
// reached it are still a dump behind the others.
func (c *checkpoint) keepTries(g *generation) {
	for rank, b := range g.blocks {
		if b.withdrawn == nil || b.withdrawn.killed || int64(len(g.blocks)) == c.array.Ranks() {
			continue
		}
		if c.evidence.deleted == nil {
			c.evidence.deleted = map[int64][]try{}
		}
		c.evidence.deleted[rank] = append(b.tries[:min(len(b.tries), maxTries-1)], *b.withdrawn)
	}
}

// recallTries gives a rank's new block the tries that were kept, unless its writer has another launcher.
func (c *checkpoint) recallTries(g *generation, rank int64, o Origin) {
	if o.New <= 1 {
		for _, t := range c.evidence.deleted[rank] {
			g.addTry(g.blocks[rank], t)
		}
	}
	delete(c.evidence.deleted, rank)
}

// leave fails an unfinished block whose rank is going on to a later generation.
func (c *checkpoint) leave(i int, rank int64) {
	g := c.generations[i]
	b := g.blocks[rank]
	kind, detail := b.fault(c.array, rank)
	if detail != "" {
		kind += ": " + detail
	}
	if b.before = nil; b.begun {
		c.fail(g, rank, kind)
	} else {
		g.set(b, status{state: deleted, absent: true})
	}
}

// noteRewrite counts it as starting over when a writer reopens a short block and, with no truncate, writes all of it.
func (c *checkpoint) noteRewrite(g *generation, b *block, w *writer, written spans.Set) {
	if w.found == nil {
		return
	}
	if w.written.Merge(written); w.written.Whole(b.length) {
		g.addTry(b, *w.found)
		w.found = nil
	}
}

// commonTries counts the tries that all ranks made. Those leave them level, whatever they were.
func (g *generation) commonTries() int {
	common := g.mostTries
	for _, b := range g.blocks {
		common = min(common, len(b.tries))
	}
	return common
}

func (c *checkpoint) triedAgain(rank int64) error {
	return fmt.Errorf("rank %d left a block short or open and began again, so there is no telling which dump its blocks are of", rank+c.array.FirstRank)
}

func (c *checkpoint) leaveUnproven(cause error) {
	if c.evidence.unproven == nil {
		c.evidence.unproven = cause
		c.warn("%s is published only when the job ends with all ranks level: %v", c.file, cause)
	}
}

func (c *checkpoint) refute(cause error) error {
	c.evidence.refuted = fmt.Errorf("%w; this launch can write no more under that name", cause)
	return c.evidence.refuted
}

// abandonTries is for a generation that later ones have left behind unfinished, so that its guesses cannot be checked.
func (c *checkpoint) abandonTries(g *generation) {
	if g.judged || g.mostTries == 0 {
		return
	}
	g.judged = true
	common := g.commonTries()
	for rank, b := range g.blocks {
		for _, t := range b.tries[common:] {
			if t.killed && t.process != b.process {
				c.evidence.doubt = shifted
			} else {
				_ = c.refute(c.triedAgain(rank)) // the next writer hears of it
			}
		}
	}
}

// judgeTries checks the guesses behind a complete generation, and loses it if one was wrong. It reports whether
// a new process took over some block.
func (c *checkpoint) judgeTries(g *generation) (replaced bool, err error) {
	common := g.commonTries()
	g.judged = true
	var ahead []int64
	for rank := range c.array.Ranks() {
		b := g.blocks[rank]
		tries := b.tries[common:]
		retries := len(tries)
		if b.before != nil {
			tries = append(slices.Clip(tries), *b.before)
		}
		for i, t := range tries {
			agrees, shown, err := c.checkGuess(g, rank, t, i < retries)
			if err != nil {
				return false, err
			}
			other := t.process != b.process
			if replaced = replaced || other && i < retries; agrees && shown {
				continue
			}
			cause := c.triedAgain(rank)
			switch {
			case !agrees && other && t.killed:
				c.evidence.doubt = shifted
			case agrees || len(tries) == 1 && retries == 1 && !b.passed:
				if !agrees {
					ahead = append(ahead, rank)
				}
				c.leaveUnproven(cause)
			default:
				return false, c.refute(cause)
			}
			if !agrees {
				c.lose(g, cause)
			}
		}
	}
	return replaced, c.moveOn(g, ahead)
}

// moveOn copies blocks that were taken for retries, and are not, to the next generation.
func (c *checkpoint) moveOn(g *generation, ranks []int64) error {
	if len(ranks) == 0 {
		return nil
	}
	at := slices.Index(c.generations, g) + 1
	if at == len(c.generations) {
		if err := c.begin(g.mode); err != nil {
			return err
		}
	}
	next := c.generations[at]
	for _, rank := range ranks {
		if err := c.storage.CopyBlock(g.hidden.Name(), next.hidden.Name(), rank); err != nil {
			return c.refute(err)
		}
		old := g.blocks[rank]
		b := *old
		b.status, b.tries, b.writers = status{absent: true}, nil, map[writerID]*writer{}
		g.set(old, status{state: failed, passed: true})
		next.blocks[rank], next.begun = &b, true
		next.set(&b, status{state: complete})
	}
	if next.complete < c.array.Ranks() {
		return nil
	}
	return c.decide(next)
}

// checkGuess reports whether a block's bytes agree with the guess that it is, or is not, a retry, and whether
// there is enough to go by.
func (c *checkpoint) checkGuess(g *generation, rank int64, t try, retry bool) (agrees, shown bool, err error) {
	_, older, err := c.published()
	switch {
	case err != nil:
		return false, false, err
	case len(t.covered) == 0 && retry:
		// Codes often try out a new name before they write to it.
		return true, !older && c.generations[0] == g && !t.last && !g.overtaken, nil
	case len(t.covered) == 0:
		return true, !t.late, nil
	}
	repeats := func(file string, hidden bool) (bool, error) {
		sums, err := c.storage.SumBlock(file, hidden, rank, t.covered)
		return sums.Total() == t.sums.Total(), err
	}
	if same, err := repeats(g.hidden.Name(), true); err != nil || !same {
		return !retry, true, err
	}
	// Bytes that are the same in every dump show nothing.
	constant := false
	if older {
		constant, err = repeats(c.file, false)
	}
	if retry {
		return true, !constant, err
	}
	return constant || !older, older && !t.late, err
}
