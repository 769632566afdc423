package shuffle

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// maxEntries bounds one extent's history, since each new run is compared with all of it.
const maxEntries = 4096

// history is, under session consistency, what each node wrote to an owner's extents in sessions that
// have not ended. Two such writes to one byte might have arrived in either order.
type history struct {
	mu          sync.Mutex
	extents     map[int64][]entry
	fallingBack bool
}

type entry struct {
	layout.Stride
	node            int
	handle, session uint32
}

// check records a fragment from a node, or refuses it if it overlaps another node's.
func (f *file) check(from int, fr *fragment) error {
	h, n := &f.owned.history, f.node
	h.mu.Lock()
	defer h.mu.Unlock()
	if f.info().Unchecked {
		return nil
	}
	entries := h.extents[fr.Extent]
	before := len(entries)
	for _, s := range fr.Runs {
		for i := range entries {
			if e := &entries[i]; e.node != from && e.Overlaps(s) {
				return fmt.Errorf("nodes %d and %d wrote the same bytes near offset %d with no close, fsync or unlock between, "+
					"which --consistency session cannot order: use --consistency posix", e.node, from, fr.Extent*f.extent+max(s.Off, e.Off))
			}
		}
	}
	for _, s := range fr.Runs {
		entries = extend(entries, entry{s, from, fr.handle, fr.session})
	}
	if h.extents == nil {
		h.extents = map[int64][]entry{}
	}
	h.extents[fr.Extent] = entries
	total := n.remembered.Add(int64(len(entries) - before))
	if len(entries) > before && (total > n.shares.strides || len(entries) > maxEntries) && !h.fallingBack {
		h.fallingBack = true
		n.spawn(func() { _, _ = homeFallBack.ask(n, f.id, none{}) }) // a dead home fails the file
	}
	return nil
}

// extend adds e, as one more run of its handle's last stride if it can.
func extend(entries []entry, e entry) []entry {
	for i := len(entries) - 1; i >= 0; i-- {
		if last := &entries[i]; last.node == e.node && last.handle == e.handle {
			if joined, ok := last.Join(e.Stride); ok && last.session == e.session {
				last.Stride = joined
				return entries
			}
			break
		}
	}
	return append(entries, e)
}

// forgive forgets each given node's writes up to a session; or, given nil, everything.
func (f *file) forgive(ended map[int]uint32) {
	h := &f.owned.history
	h.mu.Lock()
	defer h.mu.Unlock()
	for index, entries := range h.extents {
		kept := slices.DeleteFunc(entries, func(e entry) bool { return ended == nil || e.session <= ended[e.node] })
		f.node.remembered.Add(int64(len(kept) - len(entries)))
		if h.extents[index] = kept; len(kept) == 0 {
			delete(h.extents, index)
		}
	}
}
