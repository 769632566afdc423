package shuffle

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
)

// extent is an owner's buffer for one extent. Its lock is held through a flush or a load, so there is
// never more than one version of it.
type extent struct {
	file  *file
	index int64

	mu     sync.Mutex
	buf    *buffer.Buffer
	asking chan struct{} // closed when somebody's wait for a buffer ends
	loaded bool          // its clean bytes equal the file's
	early  int           // bytes of it that an earlier buffer held, and had to flush
	served int           // bytes read from it
	ahead  bool          // it has started the read-ahead
	key    uint64        // in the cache, or 0
	gone   bool          // no longer in the file's map

	// These tell memory which buffer to take away, without the lock.
	fill  atomic.Int64 // how far it is towards being full, or read to its end
	spent atomic.Bool  // clean, and no block's reader is expected
	dirty atomic.Bool
	used  atomic.Int64 // when, in nanoseconds since 1970
}

// sizeFor returns the size of buffer for the first n bytes of an extent. A small file gets a small one.
func (f *file) sizeFor(index int64, n int) int {
	for size := 16 << 10; index == 0 && int64(size) < f.extent/4; size *= 4 {
		if n <= size {
			return size
		}
	}
	return int(f.extent)
}

// lock returns an extent, locked, with a buffer of at least n bytes; or nil if w does not allow the wait.
func (f *file) lock(index int64, n int, w wait) (*extent, error) {
	for {
		e := f.extentAt(index)
		e.mu.Lock()
		if e.buf != nil && len(e.buf.Data) >= n {
			return e, nil
		}
		if asking := e.asking; e.gone || asking != nil {
			e.mu.Unlock()
			if asking != nil && w != patiently {
				return nil, nil
			} else if asking != nil {
				<-asking
			}
			continue
		}
		e.asking = make(chan struct{})
		e.mu.Unlock()

		b, err := f.node.memory.acquire(f, f.sizeFor(index, n), w)

		e.mu.Lock()
		close(e.asking)
		e.asking = nil
		if b == nil {
			e.unlock()
			return nil, err
		}
		e.adopt(b)
		return e, nil
	}
}

func (f *file) extentAt(index int64) *extent {
	o := &f.owned
	o.mu.Lock()
	defer o.mu.Unlock()
	e := o.extents[index]
	if e == nil {
		if o.extents == nil {
			o.extents = map[int64]*extent{}
		}
		e = &extent{file: f, index: index, early: o.early[index]}
		o.extents[index] = e
	}
	return e
}

// held returns the file's extents on this node, lowest first.
func (f *file) held() []*extent {
	f.owned.mu.Lock()
	defer f.owned.mu.Unlock()
	return slices.SortedFunc(maps.Values(f.owned.extents), func(a, b *extent) int { return cmp.Compare(a.index, b.index) })
}

// adopt moves the extent into b, from a smaller buffer if it had one.
func (e *extent) adopt(b *buffer.Buffer) {
	if old := e.buf; old != nil {
		for lo, hi := range old.Runs(0, len(old.Data)) {
			copy(b.Data[lo:hi], old.Data[lo:hi])
			b.Mark(lo, hi)
		}
		e.free()
	}
	e.buf = b
	e.dirty.Store(b.Dirty() > 0)
	e.used.Store(time.Now().UnixNano())
	e.file.node.memory.lend(e)
}

// free gives up the buffer, dirty or not.
func (e *extent) free() {
	if e.buf == nil {
		return
	}
	e.file.node.memory.release(e, e.buf)
	e.buf, e.loaded, e.served, e.ahead, e.key = nil, false, 0, false, 0
	e.fill.Store(0)
	e.spent.Store(false)
	e.dirty.Store(false)
}

// unlock unlocks the extent, which ends if it has no buffer and expects none.
func (e *extent) unlock() {
	if e.buf == nil && e.asking == nil && !e.gone {
		e.gone = true
		o := &e.file.owned
		o.mu.Lock()
		delete(o.extents, e.index)
		o.mu.Unlock()
	}
	e.mu.Unlock()
}

func (e *extent) write(fr *fragment, p *payload) {
	b := e.buf
	for _, s := range fr.Runs {
		for off, i := int(s.Off), int64(0); i < s.Count; off, i = off+int(s.Step), i+1 {
			p.read(b.Data[off : off+int(s.Len)])
			b.Mark(off, off+int(s.Len))
		}
	}
}

// unlockAfterWrite unlocks the extent, and has it flushed if no more of it is to come.
func (e *extent) unlockAfterWrite() {
	if e.buf.Dirty() == 0 && !e.loaded {
		e.free()
	} else if e.buf.Dirty() > 0 {
		fill := int64(e.buf.Dirty() + e.early)
		e.spent.Store(false)
		e.dirty.Store(true)
		e.used.Store(time.Now().UnixNano())
		if e.fill.Swap(fill) != fill && fill >= e.file.extent {
			e.file.node.memory.completed(e, e.early > 0)
		}
	}
	e.unlock()
}

// discard frees the extents that start at or past an offset, without flushing them.
func (f *file) discard(from int64) {
	for _, e := range f.held() {
		if e.index*f.extent >= from {
			e.mu.Lock()
			e.free()
			e.unlock()
		}
	}
}
