package home

import (
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/reading"
)

// maxRestarts bounds the published files of one rule whose reading is followed at a time.
const maxRestarts = 1024

// A restart is the reading of one published file. Readers sum what they read, and when they have had every block
// the total must be the description's.
type restart struct {
	version   uint64
	check     func(description.Sums) error
	blocks    *reading.Blocks
	explained bool // blocks that are not read are no mystery: lexfs refused them, or they were read before
	corrupt   error
}

// beginRestart is told of each reader, and refuses it if the file has been found corrupt.
func (c *checkpoint) beginRestart(source *Source) error {
	if r := c.restarts[c.file]; r != nil && r.version == source.Version {
		return r.corrupt
	}
	for file := range c.restarts {
		if len(c.restarts) < maxRestarts {
			break
		}
		delete(c.restarts, file)
	}
	c.restarts[c.file] = &restart{version: source.Version, check: source.Check, blocks: reading.New(c.array.Ranks(), MaxSpans)}
	return nil
}

// Read takes what a reader has had of a block. It fails, and so does the job, if that completes a corrupt file.
func (h *Home) Read(r ReadRequest) error {
	return h.run(r.Target, func(c *checkpoint) error { return c.read(r) })
}

func (c *checkpoint) read(request ReadRequest) error {
	r, ranks := c.restarts[c.file], c.array.Ranks()
	if r == nil || r.version != request.Version {
		return nil // the file has been replaced since
	}
	if request.Ranks > 1 && request.Ranks != ranks {
		c.warn("a launch of %d ranks is reading %s, but the rule's grid %v has %d", request.Ranks, c.file, c.array.Grid, ranks)
	}
	if r.explained = r.explained || request.Refused; request.Refused || r.corrupt != nil {
		return r.corrupt
	}
	if request.Rank == AllRanks || !request.Read.Valid(c.array.BlockSize(request.Rank)) {
		return unix.EINVAL
	}
	total, complete := r.blocks.Add(request.Rank, c.array.BlockSize(request.Rank), request.Read, request.Sums)
	if r.explained = r.explained || complete; !complete || r.check == nil {
		return nil
	}
	if err := r.check(total); err != nil {
		r.corrupt = fmt.Errorf("%s is corrupt, and the job has read all of it: %s", c.file, err.Error())
		c.job.Report(c.file, r.corrupt)
	}
	return r.corrupt
}

// warnOfPartialReads points at a rule that has more ranks than the job.
func (r *rule) warnOfPartialReads() {
	for _, file := range slices.Sorted(maps.Keys(r.restarts)) {
		restart, ranks := r.restarts[file], r.array.Ranks()
		read := restart.blocks.Ranks()
		if n := read.Count(); n > 0 && n < ranks && !restart.explained {
			r.warn("only some blocks of %s were read, %d of %d, and not %s: check that the rule's grid %v is the job's",
				file, n, ranks, read.Gaps(0, ranks).Ranks(r.array.FirstRank), r.array.Grid)
		}
	}
	clear(r.restarts)
}
