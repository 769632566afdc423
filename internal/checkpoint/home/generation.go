package home

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/process"
)

type generationState uint8

const (
	filling generationState = iota
	held                    // every block is complete, but they may be of different dumps
	sealed                  // it is being published, and its blocks' contents no longer change
)

// A generation is one writing of all of a checkpoint's blocks.
type generation struct {
	state  generationState
	serial uint64
	hidden Hidden
	mode   uint32
	digits int
	mtime  time.Time
	blocks map[int64]*block

	begun    bool // something was written or truncated; creating a name is not enough
	reported bool
	// Counts of blocks, and of their registered writers.
	complete, present, left, short, writers int64

	lineage
	mostTries   int    // of any one block
	judged      bool   // the guesses about its tries have been dealt with
	header      []byte // nil until one is written for it
	headerFirst bool   // the header came before the blocks

	published chan struct{} // made when it is sealed, and closed once err is set
	err       error
}

type blockState uint8

const (
	writing  blockState = iota // open, or closed with something missing
	complete                   // every byte written, and closed
	failed
	deleted // after it was complete or had failed, so the rank has had its turn
)

// status is the part of a block that its generation counts.
type status struct {
	state  blockState
	short  bool // it was closed with some of its bytes written
	absent bool // its name was unlinked
	passed bool // the rank has gone on to a later generation
}

// A block is what the home knows of one rank's part of a generation.
type block struct {
	ticket uint64
	length int64 // by the rule
	status
	cause string // why it failed

	size           int64 // by writes and truncates
	covered, wrong spans.Set
	sums           description.Sums
	unsummed       bool // sums is not that of the stored bytes
	prefix         []byte
	real           RealFile

	writers   map[writerID]*writer
	changes   int        // hand-ins and truncates so far
	process   process.ID // its latest writer
	begun     bool       // as for a generation
	killed    bool       // its latest writer did not get to close it
	late      bool       // other ranks were in a later generation when it was closed
	tries     []try      // what the rank wrote here and then emptied
	withdrawn *try       // the same, from when it is deleted until the rank comes back
	before    *try       // the same for the generation before, which the rank was taken to have left
}

type writerID struct {
	node   int
	handle uint64
}

// A writer is an open file that has registered for a block.
type writer struct {
	active   bool // it may have writes that are not handed in
	wrote    bool
	outlives bool // another was killed, whose bytes its close cannot vouch for
	// exact is the block's changes when the writer learnt what was covered, or -1 if it never did. While
	// the two are equal, the writer takes out of the checksum all that it overwrites.
	exact int
	// found is the short block that it reopened, if any, and written is what it has written since.
	found   *try
	written spans.Set
}

// set changes the status of a block.
func (g *generation) set(b *block, s status) {
	g.count(b.status, -1)
	g.count(s, 1)
	b.status = s
}

func (g *generation) count(s status, by int64) {
	if s.state == complete {
		g.complete += by
	}
	if s.short {
		g.short += by
	}
	if !s.absent {
		g.present += by
	}
	if s.passed || s.state == deleted {
		g.left += by
	}
}

func (g *generation) signOff(b *block, id writerID) {
	delete(b.writers, id)
	g.writers--
}

// newest returns a rank's block in the latest generation that has one, or -1 and nil.
func (c *checkpoint) newest(rank int64) (int, *block) {
	for i, g := range slices.Backward(c.generations) {
		if b := g.blocks[rank]; b != nil {
			return i, b
		}
	}
	return -1, nil
}

func (b *block) whole() bool { return b.covered.Whole(b.length) }

func (b *block) ready() bool {
	return b.state == writing && b.whole() && b.size == b.length && len(b.wrong) == 0 && len(b.writers) == 0 && !b.killed
}

// activeNodes appends the nodes that may have writes which are not handed in, but for those of one writer.
func (b *block) activeNodes(nodes []int, except writerID) []int {
	for id, w := range b.writers {
		if w.active && id != except {
			nodes = append(nodes, id.node)
		}
	}
	return nodes
}

// take merges what a writer hands in.
func (b *block) take(w *writer, r HandInRequest, prefixLength int64) {
	if len(r.Written) == 0 {
		return
	}
	for _, s := range r.Written {
		b.unsummed = b.unsummed || w.exact != b.changes && b.covered.Meets(s[0], s[1])
		b.wrong.Remove(s[0], s[1])
	}
	if b.prefix == nil {
		b.prefix = make([]byte, prefixLength)
	}
	for _, s := range r.Private {
		copy(b.prefix[s[0]:s[1]], r.Prefix[s[0]:])
	}
	b.covered.Merge(r.Written)
	b.wrong.Merge(r.Wrong)
	b.sums = b.sums.Merge(r.Sums)
	b.size = max(b.size, r.Written.End())
	b.changes++
}

// cut truncates a block. The bytes stay in the hidden file, but must be written again to count.
func (b *block) cut(size int64, by writerID) {
	b.size = size
	if b.covered.End() <= size {
		return
	}
	b.covered.Remove(size, math.MaxInt64)
	b.wrong.Remove(size, math.MaxInt64)
	b.sums = nil
	b.unsummed = len(b.covered) > 0 || len(b.activeNodes(nil, by)) > 0
	b.changes++
}

// fault says what keeps a block from being complete, in words that suit one rank or several, and in
// detail for this one.
func (b *block) fault(a *rules.Array, rank int64) (kind, detail string) {
	switch {
	case b.state == complete:
		return "", ""
	case b.state == failed:
		return "failed", b.cause
	case b.absent:
		return "deleted", ""
	case len(b.writers) > 0:
		return "still open", ""
	case !b.whole():
		return "short", fmt.Sprintf("%d of its %d bytes were written", b.covered.Count(), b.length)
	case b.size > b.length:
		return "too long", fmt.Sprintf("it was extended to %d bytes where the rule gives %d", b.size, b.length)
	case len(b.wrong) > 0:
		kind = "wrong record markers"
		if a.Listed || a.Npy {
			kind += " or values"
		}
		return kind, badMarker(a, rank, b.wrong[0][0]).Error()
	}
	return "killed before closing", ""
}

func badMarker(a *rules.Array, rank, off int64) error {
	shape, err := a.Block(rank)
	if err != nil {
		return err
	}
	return shape.BadMarker(off)
}

// faults names every rank that keeps the generation from being complete.
func (g *generation) faults(a *rules.Array) string {
	var seen spans.Set
	kinds, details := map[string]spans.Set{}, map[string]string{}
	for _, rank := range slices.Sorted(maps.Keys(g.blocks)) {
		seen.Add(rank, rank+1)
		kind, detail := g.blocks[rank].fault(a, rank)
		if kind == "" {
			continue
		}
		ranks := kinds[kind]
		if ranks == nil && detail != "" {
			details[kind] = fmt.Sprintf(" (rank %d: %s)", rank+a.FirstRank, detail)
		}
		ranks.Add(rank, rank+1)
		kinds[kind] = ranks
	}
	if missing := seen.Gaps(0, a.Ranks()); missing != nil {
		kinds["missing"] = missing
	}
	var words []string
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		words = append(words, kind+": "+kinds[kind].Ranks(a.FirstRank)+details[kind])
	}
	return strings.Join(words, "; ")
}

// stuck reports whether every rank has closed its block, and some are short.
func (g *generation) stuck(a *rules.Array) bool {
	return g.short > 0 && g.short+g.complete == a.Ranks()
}
