package owner

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
	"github.com/lexfs/lexfs/shuffle/internal/spill"
)

// use is what an extent's buffer is being kept for. It tells memory which one to take away first.
type use = int32

const (
	idle     use = iota // clean, and nobody is known to want it
	expected            // clean, and the readers of other blocks have yet to come
	dirty
)

// extent is an owner's buffer for one extent. Its lock is held through a transfer, a flush or a load,
// so there is never more than one version of it.
type extent struct {
	owner *Owner
	table *table
	index int64

	mu        sync.Mutex
	buf       *buffer.Buffer
	writer    *File           // whose bytes are dirty
	asking    chan struct{}   // closed when somebody's wait for a buffer ends
	loaded    bool            // its clean bytes equal the file's
	early     int             // bytes of it that an earlier buffer held, and had to flush
	segments  []spill.Segment // its older dirty bytes, the oldest first
	spilled   int             // how many those are
	served    int             // bytes read from it
	readAhead bool            // it has started the loading of the next ones
	removed   bool            // from its table

	cost int64 // of its buffer; guarded by memory.mu

	// memory reads these without the lock.
	use      atomic.Int32
	fill     atomic.Int64 // how far it is towards being full, or read to its end
	lastUsed atomic.Int64 // in nanoseconds since 1970
}

// sizeFor returns the size of buffer for the first n bytes of an extent. A small file gets a small one.
func (f *File) sizeFor(index int64, n int) int {
	for size := 16 << 10; index == 0 && int64(size) < f.extent/4; size *= 4 {
		if n <= size {
			return size
		}
	}
	return int(f.extent)
}

// lock returns an extent, locked, with a buffer of at least n bytes; or nil if w does not allow the wait.
func (f *File) lock(t *table, index int64, n int, w wait) (*extent, error) {
	memory := f.owner.memory
	for {
		e := t.at(f.owner, index)
		e.mu.Lock()
		if e.buf != nil && len(e.buf.Data) >= n {
			return e, nil
		}
		if asking := e.asking; e.removed || asking != nil {
			e.mu.Unlock()
			if asking != nil && (w == ifPlenty || w == forFlushes && !memory.servesAllSoon()) {
				return nil, nil
			} else if asking != nil {
				<-asking
			}
			continue
		}
		if e.asking = make(chan struct{}); e.spilled > 0 {
			n = int(f.extent)
		}
		e.mu.Unlock()

		b, err := memory.acquire(request{e, f.sizeFor(index, n), f.meter}, w)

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

// adopt moves the extent into b, from a smaller buffer if it had one.
func (e *extent) adopt(b *buffer.Buffer) {
	writer := e.writer
	if old := e.buf; old != nil {
		for lo, hi := range old.Runs(0, len(old.Data)) {
			copy(b.Data[lo:hi], old.Data[lo:hi])
			b.Mark(lo, hi)
		}
		e.free()
	}
	e.buf, e.writer = b, writer
	if e.use.Store(expected); b.Dirty() > 0 {
		e.use.Store(dirty)
	}
	e.lastUsed.Store(time.Now().UnixNano())
	e.owner.memory.lend(e)
}

// written returns how many bytes the extent has had towards being full. Overwrites may count twice.
func (e *extent) written() int64 { return int64(e.buf.Dirty() + e.spilled + e.early) }

// free gives up the buffer, dirty or not.
func (e *extent) free() {
	if e.buf != nil {
		e.owner.memory.release(e, e.buf)
		e.buf, e.writer, e.loaded, e.served, e.readAhead = nil, nil, false, 0, false
		e.fill.Store(0)
	}
}

func (e *extent) discard() {
	e.mu.Lock()
	defer e.unlock()
	e.free()
	e.dropSegments()
}

// setIdle makes a clean extent the first to go when memory is short.
func (e *extent) setIdle() {
	e.writer = nil
	e.fill.Store(0)
	if e.use.Swap(idle) != idle {
		e.owner.memory.wake()
	}
}

// unlock unlocks the extent, which ends if it holds nothing and expects no buffer.
func (e *extent) unlock() {
	if e.buf == nil && e.asking == nil && e.spilled == 0 && !e.removed {
		e.removed = true
		e.table.remove(e)
	}
	e.mu.Unlock()
}
