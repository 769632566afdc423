package checkpoint

import (
	"cmp"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
)

// A reading is what a reader has had of one published block. The home adds up the sums of all blocks, so a
// restart checks the file without reading any of it twice.
type reading struct {
	target  home.Target
	version uint64
	shape   *geometry.Block // in a draft, so that only one of the ranks' copies of a part is summed
	read    spans.Set
	summer  *description.Summer
	sink    geometry.Sink
	told    bool // the home knows of all that is in read
}

// sum takes bytes that were read at an offset of the current block. It fails if they complete a corrupt file.
func (r *reader) sum(p []byte, off int64) error {
	n, a := &r.reading, r.block.name.Array
	if n.shape == nil || n.target.Rank != r.rank || n.version != r.found.Version {
		if err := r.tell(); err != nil {
			return err
		}
		shape, err := a.Draft(r.rank)
		if err != nil {
			return err
		}
		*n = reading{target: home.Target{Key: r.block.target.Key, Rank: r.rank}, version: r.found.Version, shape: shape, summer: a.Outline().NewSummer()}
		n.sink = summing(n.summer.Add)
	}
	end := off + int64(len(p))
	if len(n.read) >= home.MaxSpans {
		return nil // the block is too scattered to follow, and its file goes unchecked
	}
	gaps := spans.Set{{off, end}}
	if n.read.Meets(off, end) {
		gaps = n.read.Gaps(off, end)
	}
	for _, gap := range gaps {
		if err := n.shape.Write(gap[0], p[gap[0]-off:gap[1]-off], n.sink); err != nil {
			return err
		}
		n.told = false
	}
	if n.read.Add(off, end); n.read.Whole(n.shape.Size()) {
		return r.tell()
	}
	return nil
}

// tell reports the reading to the home, if there is anything new.
func (r *reader) tell() error {
	n := &r.reading
	if n.told || len(n.read) == 0 {
		return nil
	}
	n.told = true
	_, err := askHome(r.block.mount, methodRead,
		home.ReadRequest{Target: n.target, Version: n.version, Read: n.read, Sums: n.summer.Sums(), Ranks: r.block.caller.Launch.Ranks})
	return err
}

// report is tell for a close.
func (r *reader) report() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.tell()
}

// refuse tells the home why the current block will not be read, and returns the cause.
func (r *reader) refuse(cause error) error {
	_, err := askHome(r.block.mount, methodRead, home.ReadRequest{Target: r.block.target, Version: r.found.Version, Refused: true})
	return cmp.Or(err, cause)
}
