package owner

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// A claim is some runs of one extent for which a handle may hold writes in a batch. No two handles have
// claims on one byte, and whoever else wants the byte has the claim recalled first.
type claim struct {
	node   int
	handle uint32
	serial uint64
	runs   []layout.Stride
}

// claims is those on one file's extents.
type claims struct {
	count atomic.Int32 // lets a file with none skip the lock

	mu       sync.Mutex
	byExtent map[int64][]*claim
}

// access is who wants some bytes, and for what.
type access struct {
	node   int
	handle uint32
	flags  proto.Flags
	writes bool
}

// inTheWayOf returns a claim that must be recalled before an access, or nil.
func (cs *claims) inTheWayOf(fr *layout.Fragment, by access) *claim {
	if cs.count.Load() == 0 || by.flags&proto.Batched != 0 {
		return nil
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cs.find(fr, by)
}

// find needs cs.mu. A handle delivers its own batch before it writes in any other way, so its own claims
// are not in its way. An append depends on every write to the extent.
func (cs *claims) find(fr *layout.Fragment, by access) *claim {
	for _, c := range cs.byExtent[fr.Extent] {
		own := by.writes && c.node == by.node && c.handle == by.handle
		if !own && (by.flags&proto.AtEnd != 0 || overlap(c.runs, fr.Runs)) {
			return c
		}
	}
	return nil
}

// overlap reports whether two ascending lists of strides share a byte.
func overlap(a, b []layout.Stride) bool {
	for len(a) > 0 && len(b) > 0 {
		if a[0].Overlaps(b[0]) {
			return true
		}
		if a[0].End() < b[0].End() {
			a = a[1:]
		} else {
			b = b[1:]
		}
	}
	return false
}

// Claim grants a handle the runs of a message, unless another has some of them or there is no room.
func (f *File) Claim(from int, serial uint64, m *proto.Message) bool {
	cs, strides := &f.claims, int64(0)
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for i := range m.Fragments {
		if cs.find(&m.Fragments[i], access{node: from, handle: m.Handle, writes: true}) != nil {
			return false
		}
		strides += int64(len(m.Fragments[i].Runs))
	}
	if f.owner.claimed.Add(strides) > f.owner.cfg.Strides {
		f.owner.claimed.Add(-strides)
		return false
	}
	if cs.byExtent == nil {
		cs.byExtent = map[int64][]*claim{}
	}
	for _, fr := range m.Fragments {
		cs.byExtent[fr.Extent] = append(cs.byExtent[fr.Extent], &claim{from, m.Handle, serial, slices.Clone(fr.Runs)})
		cs.count.Add(1)
	}
	return true
}

// Unclaim ends a claim whose batches have been delivered.
func (f *File) Unclaim(node int, serial uint64) {
	f.dropClaims(func(c *claim) bool { return c.node == node && c.serial == serial })
}

func (f *File) dropClaims(drop func(*claim) bool) {
	cs := &f.claims
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for index, all := range cs.byExtent {
		cs.byExtent[index] = slices.DeleteFunc(all, func(c *claim) bool {
			if !drop(c) {
				return false
			}
			cs.count.Add(-1)
			f.owner.claimed.Add(-int64(len(c.runs)))
			return true
		})
		if len(cs.byExtent[index]) == 0 {
			delete(cs.byExtent, index)
		}
	}
}
