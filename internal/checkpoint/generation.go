package checkpoint

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/shuffle"
)

// maxPieces bounds the separate ranges of one unfinished block.
const maxPieces = 1 << 21

type state uint8

const (
	writing  state = iota
	complete       // every byte written, and closed
	failed
	deleted // after it was complete or had failed, so the rank has had its turn
)

// A generation is one writing of all of a checkpoint's blocks. Its checkpoint's lock guards it until it
// is sealed, and then nothing but the blocks' passed flags changes.
type generation struct {
	hidden string
	file   *shuffle.Handle
	mode   uint32
	digits int
	mtime  time.Time
	blocks map[int64]*block

	begun    bool // something was written or truncated; creating a name is not enough
	reported bool
	// Counts of blocks.
	complete, present, left int64

	published chan struct{} // made when it is sealed, and closed once err is set
	err       error
}

func (g *generation) sealed() bool { return g.published != nil }

// A block is what the home knows of one rank's part of a generation.
type block struct {
	ticket uint64
	length int64 // by the rule
	status

	size           int64 // by writes and truncates
	covered, wrong spans
	sum            description.Checksum
	unsummed       bool // sum is not that of the stored bytes
	prefix         []byte
	cause          string // why it failed

	writers   map[writerID]*session
	changes   int  // hand-ins and truncates so far
	unclosed  bool // its last writer went away without closing it
	restarted bool // it was closed short, and then begun again
}

// status is the part of a block that its generation counts.
type status struct {
	state  state
	absent bool // its name was unlinked
	passed bool // the rank has gone on to the next generation
}

type writerID struct {
	node   int
	handle uint64
}

type session struct {
	active bool // it may have writes that are not handed in
	// exact is the block's changes when the writer learnt what was covered, or -1 if it never did. While
	// the two are equal, the writer takes out of the checksum all that it overwrites.
	exact int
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
	if !s.absent {
		g.present += by
	}
	if s.passed || s.state == deleted {
		g.left += by
	}
}

func (b *block) whole() bool { return len(b.covered) == 1 && b.covered[0] == span{0, b.length} }

func (b *block) ready() bool {
	return b.state == writing && b.whole() && b.size == b.length && len(b.wrong) == 0 && len(b.writers) == 0 && !b.unclosed
}

// activeNodes appends the nodes that may have writes which are not handed in.
func (b *block) activeNodes(nodes []int) []int {
	for id, s := range b.writers {
		if s.active {
			nodes = append(nodes, id.node)
		}
	}
	return nodes
}

// take merges the writes of one session.
func (b *block) take(s *session, r handInRequest, prefixLength int64) {
	if len(r.Written) == 0 {
		return
	}
	for _, w := range r.Written {
		b.unsummed = b.unsummed || s.exact != b.changes && b.covered.meets(w[0], w[1])
		b.wrong.remove(w[0], w[1])
	}
	for _, w := range r.Written.within(0, prefixLength) {
		if b.prefix == nil {
			b.prefix = make([]byte, prefixLength)
		}
		copy(b.prefix[w[0]:w[1]], r.Prefix[w[0]:])
	}
	b.covered.merge(r.Written)
	b.wrong.merge(r.Wrong)
	b.sum = b.sum.Merge(r.Sum)
	b.size = max(b.size, r.Written.end())
	b.changes++
}

// cut truncates a block. The bytes stay in the hidden file, but must be written again to count.
func (b *block) cut(size int64) {
	b.size = size
	if b.covered.end() <= size {
		return
	}
	b.covered.remove(size, math.MaxInt64)
	b.wrong.remove(size, math.MaxInt64)
	b.sum = description.Checksum{}
	b.unsummed = len(b.covered) > 0 || len(b.activeNodes(nil)) > 0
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
		return "short", fmt.Sprintf("%d of its %d bytes were written", b.covered.count(), b.length)
	case b.size > b.length:
		return "too long", fmt.Sprintf("it was extended to %d bytes where the rule gives %d", b.size, b.length)
	case len(b.wrong) > 0:
		return "wrong record markers", badMarker(a, rank, b.wrong[0][0]).Error()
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

// faults names every rank that keeps the generation from being published.
func (g *generation) faults(a *rules.Array) string {
	var seen spans
	kinds, details := map[string]spans{}, map[string]string{}
	for _, rank := range slices.Sorted(maps.Keys(g.blocks)) {
		seen.add(rank, rank+1)
		kind, detail := g.blocks[rank].fault(a, rank)
		if kind == "" {
			continue
		}
		ranks := kinds[kind]
		if ranks == nil && detail != "" {
			details[kind] = fmt.Sprintf(" (rank %d: %s)", rank+a.FirstRank, detail)
		}
		ranks.add(rank, rank+1)
		kinds[kind] = ranks
	}
	if missing := seen.gaps(0, a.Ranks()); missing != nil {
		kinds["missing"] = missing
	}
	var words []string
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		words = append(words, kind+": "+kinds[kind].ranks(a.FirstRank)+details[kind])
	}
	return strings.Join(words, "; ")
}
