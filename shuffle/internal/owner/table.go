package owner

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// smallestCached is the size below which a file is cheap to load again, and its table, which the budget does not
// count, would be large beside its bytes.
const smallestCached = 64 << 10

// version names the contents of a backing file, cut into extents of one size.
type version struct {
	ino     uint64
	measure proto.Measure
	extent  int64
}

// table is the extents that an owner holds of one file in one epoch.
type table struct {
	epoch   uint64
	version version

	end   atomic.Int64 // of the furthest write
	loads atomic.Int64

	mu      sync.Mutex
	extents map[int64]*extent
	early   map[int64]int // bytes of each extent that were flushed before it was full
	misses  [64]miss
	cached  bool // it is in Owner.cache
}

// current returns the table of this epoch. It starts from the cache, if that has the file as it is now.
func (f *File) current() *table {
	if t := f.table.Load(); t != nil {
		return t
	}
	o, i := f.owner, f.record.Info()
	o.mu.Lock()
	defer o.mu.Unlock()
	if t := f.table.Load(); t != nil {
		return t
	}
	v := version{i.Ino, i.Start, f.extent}
	t := o.cache[v]
	if delete(o.cache, v); t == nil {
		t = &table{version: v, extents: map[int64]*extent{}}
	}
	t.mu.Lock()
	t.epoch, t.cached = i.Epoch, false
	t.mu.Unlock()
	f.table.Store(t)
	return t
}

// endEpoch hands the table to the cache if it may be kept, and frees it otherwise.
func (f *File) endEpoch(unchanged bool) {
	t := f.table.Load()
	if t == nil {
		return
	}
	o, extents := f.owner, t.sorted()
	m := t.version.measure
	keep := unchanged && t.end.Load() == 0 && m.Aged && m.Links > 0 && m.Size >= smallestCached
	for _, e := range extents {
		e.mu.Lock()
		if keep && e.loaded {
			e.served, e.readAhead = 0, false
			e.setIdle()
		} else {
			e.free()
			e.dropSegments()
		}
		e.unlock()
	}
	f.table.Store(nil)
	o.mu.Lock()
	defer o.mu.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cached = len(t.extents) > 0; t.cached {
		o.cache[t.version] = t
	}
}

// at returns an extent, which it makes if need be.
func (t *table) at(o *Owner, index int64) *extent {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.extents[index]
	if e == nil {
		e = &extent{owner: o, table: t, index: index, early: t.early[index]}
		t.extents[index] = e
	}
	return e
}

func (t *table) has(index int64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.extents[index] != nil
}

// remove takes an extent out, and the table out of the cache if that leaves it empty.
func (t *table) remove(e *extent) {
	t.mu.Lock()
	delete(t.extents, e.index)
	empty := t.cached && len(t.extents) == 0
	t.mu.Unlock()
	if o := e.owner; empty {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.cache[t.version] == t {
			delete(o.cache, t.version)
		}
	}
}

// sorted returns the extents, lowest first. The table may be nil.
func (t *table) sorted() []*extent {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.SortedFunc(maps.Values(t.extents), func(a, b *extent) int { return cmp.Compare(a.index, b.index) })
}
