package shuffle

import (
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// An owner loads its next extent before it is asked for, and one more for each loadsPerAhead that it
	// has loaded, so that a short read does not pay for memory that only a long one needs.
	loadsPerAhead = 16
	maxAhead      = 4
	// A read of up to smallRead bytes may be a stray one, for a header. It loads its extent only if
	// strayReads came before it.
	smallRead  = 64 << 10
	strayReads = 2
)

// miss counts the small reads of an extent that is not loaded.
type miss struct {
	index int64
	count int
}

// fetch copies a fragment's runs into p: the file's bytes, with the dirty ones laid over them.
func (f *file) fetch(fr *fragment, flags byte, p []byte) error {
	if err := f.attach(); err != nil {
		return err
	}
	if err := f.err(); err != nil {
		return err
	}
	start := fr.Extent * f.extent
	if f.isStray(fr, flags) {
		if err := f.readBacking(p, start+fr.Runs[0].Off); err != nil {
			return f.fail(err)
		}
		return f.err()
	}
	length := f.lengthOf(fr.Extent)
	e, err := f.lock(fr.Extent, max(length, int(fr.End())), patiently)
	if err != nil {
		return f.fail(err)
	}
	defer e.unlock()
	if !e.ahead && !e.dirty.Load() && (flags&flagView != 0 || e.served+fr.Len > length/16) {
		e.ahead = true
		f.readAheadOf(fr.Extent, flags)
	}
	if !e.loaded && !e.buf.Covers(int(fr.Runs[0].Off), int(fr.End())) {
		e.load()
	}
	if err := f.err(); err != nil {
		return err
	}
	for _, s := range fr.Runs {
		for off, i := s.Off, int64(0); i < s.Count; off, i = off+s.Step, i+1 {
			p = p[copy(p, e.buf.Data[off:off+s.Len]):]
		}
	}
	e.afterRead(fr.Len, length, flags)
	return nil
}

// lengthOf returns how much of an extent lies within the file, as far as this node knows.
func (f *file) lengthOf(index int64) int {
	return int(max(min(max(f.size.Load(), f.owned.high.Load())-index*f.extent, f.extent), 0))
}

// isStray reports whether a fragment is best read straight from the backing file. If its extent has no
// buffer, every write to it that has returned was flushed. One that is being made may be seen in part,
// so this is only for files that nobody is writing.
func (f *file) isStray(fr *fragment, flags byte) bool {
	o := &f.owned
	if flags&flagView != 0 || fr.Len > smallRead || len(fr.Runs) > 1 || fr.Runs[0].Count > 1 || f.extent <= smallRead || o.high.Load() > 0 {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	m := &o.misses[fr.Extent/int64(f.node.cfg.Nodes)%int64(len(o.misses))]
	if m.index != fr.Extent {
		*m = miss{index: fr.Extent}
	}
	if o.extents[fr.Extent] != nil || m.count >= strayReads {
		m.count = 0
		return false
	}
	m.count++
	return true
}

func (e *extent) afterRead(n, length int, flags byte) {
	e.served += n
	e.used.Store(time.Now().UnixNano())
	if e.buf.Dirty() > 0 {
		return
	}
	node := e.file.node
	switch consumed := e.served >= length; {
	case flags&flagView == 0:
		if e.spend(); consumed && e.key == 0 {
			node.cache.offer(e)
		}
	case consumed:
		// Blocks do not overlap, so nobody will ask again; and a warm buffer is cheaper than a new one.
		e.free()
		node.memory.progressed(e)
	default:
		e.spent.Store(false)
		e.fill.Store(int64(e.served))
	}
}

// spend makes a clean extent the first to go when memory is short.
func (e *extent) spend() {
	e.fill.Store(0)
	if !e.spent.Swap(true) {
		e.file.node.memory.wake()
	}
}

// load makes the whole buffer true. An error sticks to the file.
func (e *extent) load() {
	f := e.file
	began := time.Now()
	if err := e.fillHoles(0, len(e.buf.Data)); err != nil {
		_ = f.fail(err)
		return
	}
	e.loaded = true
	f.tally.add(Counters{Loads: 1, BytesLoaded: int64(f.lengthOf(e.index))}, began, inBacking)
}

// fillHoles gives the clean bytes between lo and hi the file's contents.
func (e *extent) fillHoles(lo, hi int) error {
	f, b := e.file, e.buf
	start := e.index * f.extent
	if b.Dirty() == 0 {
		return f.readBacking(b.Data[lo:hi], start+int64(lo))
	}
	chunk := f.node.scratch.take()
	defer f.node.scratch.give(chunk)
	for at := lo; at < hi; at += len(*chunk) {
		end := min(at+len(*chunk), hi)
		if b.Covers(at, end) {
			continue
		}
		if err := f.readBacking((*chunk)[:end-at], start+int64(at)); err != nil {
			return err
		}
		for lo, hi := range b.Holes(at, end) {
			copy(b.Data[lo:hi], (*chunk)[lo-at:])
		}
	}
	return nil
}

// readBacking fills p from the backing file, with zeros where the file has nothing.
func (f *file) readBacking(p []byte, off int64) error {
	floor, n := f.info().Floor, 0
	if want := min(max(floor, f.owned.flushedTo.Load())-off, int64(len(p))); want > 0 {
		s, err := f.storageFor(unix.O_RDONLY)
		if err != nil {
			return err
		}
		f.owned.freshen(s)
		n, err = s.ReadBulk(p[:want], off)
		if errors.Is(err, io.EOF) && off+int64(n) < floor {
			return fmt.Errorf("the backing file ends at %d, short of %d: it was truncated from outside the mount while open", off+int64(n), floor)
		} else if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	clear(p[n:])
	return nil
}

// readAheadOf loads this owner's next extents, if memory is free for them.
func (f *file) readAheadOf(index int64, flags byte) {
	n, placement := f.node, &f.info().Placement
	depth := min(1+f.tally.loads()/loadsPerAhead, maxAhead)
	last := min((f.info().Floor-1)/f.extent, index+4*depth*int64(n.cfg.Nodes))
	for next, found := index+1, int64(0); next <= last && found < depth; next++ {
		if placement.Owner(next) != n.cfg.Node {
			continue
		}
		found++
		f.owned.mu.Lock()
		absent := f.owned.extents[next] == nil
		f.owned.mu.Unlock()
		if absent {
			n.spawn(func() { f.loadAhead(next, flags) })
		}
	}
}

func (f *file) loadAhead(index int64, flags byte) {
	if !f.gate.TryRLock() {
		return
	}
	defer f.gate.RUnlock()
	f.mu.Lock()
	forgotten := f.forgotten
	f.mu.Unlock()
	if forgotten {
		return
	}
	e, _ := f.lock(index, int(f.extent), ifPlenty) // it is only a guess
	if e == nil {
		return
	}
	defer e.unlock()
	if !e.loaded && e.buf.Dirty() == 0 {
		e.load()
		if flags&flagView == 0 {
			e.spend()
		}
	}
}
