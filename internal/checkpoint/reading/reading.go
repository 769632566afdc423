// Package reading adds up the checksums of what a checkpoint's readers have had, until that is every block.
package reading

import (
	"maps"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
)

// Blocks is what has been read of one file. It is not safe for concurrent use.
type Blocks struct {
	ranks    int64
	maxSpans int
	blocks   map[int64]*block
	whole    int64 // how many of them have been read from end to end
}

type block struct {
	read spans.Set
	sums description.Sums
}

// New returns a file of which nothing has been read. Readers' pieces of a block are joined up to maxSpans.
func New(ranks int64, maxSpans int) *Blocks {
	return &Blocks{ranks: ranks, maxSpans: maxSpans, blocks: map[int64]*block{}}
}

// Add takes what one reader has had of a rank's block. If that completes the file, it returns the file's sums
// and starts afresh.
func (f *Blocks) Add(rank, length int64, read spans.Set, sums description.Sums) (total description.Sums, complete bool) {
	b := f.blocks[rank]
	if b == nil {
		b = &block{}
		f.blocks[rank] = b
	}
	if b.read.Whole(length) {
		f.whole--
	}
	// Sums of bytes that two readers both had cannot be taken apart, so the reader that had more counts.
	if !slices.ContainsFunc(read, func(s spans.Span) bool { return b.read.Meets(s[0], s[1]) }) && len(b.read) < f.maxSpans {
		b.read.Merge(read)
		b.sums = b.sums.Merge(sums)
	} else if read.Count() >= b.read.Count() {
		*b = block{read, sums}
	}
	if !b.read.Whole(length) {
		return total, false
	}
	if f.whole++; f.whole < f.ranks {
		return total, false
	}
	for _, b := range f.blocks {
		total = total.Merge(b.sums)
	}
	f.blocks, f.whole = map[int64]*block{}, 0
	return total, true
}

// Ranks returns those of whose blocks something has been read.
func (f *Blocks) Ranks() (ranks spans.Set) {
	for _, rank := range slices.Sorted(maps.Keys(f.blocks)) {
		ranks.Add(rank, rank+1)
	}
	return ranks
}
