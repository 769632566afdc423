package owner

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/buffer"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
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

// Read sends a message's runs to out: the file's bytes, with the dirty ones laid over them. It returns
// the end of the furthest write. A read that fails loses nothing, so its error does not stick.
func (f *File) Read(m *proto.Message, out buffer.Sink) (end int64, err error) {
	t := f.current()
	for i := 0; i < len(m.Fragments) && err == nil; i++ {
		if err = f.record.Err(); err == nil {
			err = f.read(t, &m.Fragments[i], m.Flags, out)
		}
	}
	return t.end.Load(), err
}

func (f *File) read(t *table, fr *layout.Fragment, flags proto.Flags, out buffer.Sink) error {
	start, ofBlock := fr.Extent*f.extent, flags&proto.OfBlock != 0
	if !ofBlock && f.isStray(t, fr) {
		return f.readStray(t, start+fr.Runs[0].Off, fr.Len, out)
	}
	length := f.lengthOf(t, fr.Extent)
	e, err := f.lockUnclaimed(fr, max(length, int(fr.End())), patiently, access{})
	if err != nil {
		return err
	}
	defer e.unlock()
	if !e.readAhead && e.buf.Dirty() == 0 && (ofBlock || e.served+fr.Len > length/16) {
		e.readAhead = true
		f.readAheadOf(t, fr.Extent, ofBlock)
	}
	if !e.loaded && !e.buf.Covers(int(fr.Runs[0].Off), int(fr.End())) {
		if err := f.load(e); err != nil {
			return err
		}
	}
	if err := f.record.Err(); err != nil { // a flush that failed may have left the backing file behind
		return err
	}
	err = e.buf.Gather(fr.Runs, fr.Len, out)
	e.afterRead(fr.Len, length, ofBlock)
	return err
}

// lengthOf returns how much of an extent lies within the file, as far as this node knows.
func (f *File) lengthOf(t *table, index int64) int {
	return int(max(min(max(f.record.Info().Size, t.end.Load())-index*f.extent, f.extent), 0))
}

// isStray reports whether a fragment is best read straight from the backing file. That takes no lock, so
// it is only for files of which this owner has had no write and has granted no claim.
func (f *File) isStray(t *table, fr *layout.Fragment) bool {
	if fr.Len > smallRead || len(fr.Runs) > 1 || fr.Runs[0].Count > 1 || f.extent <= smallRead || f.claims.count.Load() > 0 || t.end.Load() > 0 {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	m := &t.misses[fr.Extent/int64(f.record.Info().Placement.Nodes)%int64(len(t.misses))]
	if m.index != fr.Extent {
		*m = miss{index: fr.Extent}
	}
	if t.extents[fr.Extent] != nil || m.count >= strayReads {
		m.count = 0
		return false
	}
	m.count++
	return true
}

func (f *File) readStray(t *table, off int64, n int, out buffer.Sink) error {
	p := make([]byte, n)
	if _, err := f.readBacking(t, p, off); err != nil {
		return err
	}
	return out.Write([][]byte{p})
}

func (e *extent) afterRead(n, length int, ofBlock bool) {
	e.served += n
	e.lastUsed.Store(time.Now().UnixNano())
	switch {
	case e.buf.Dirty() > 0:
	case !ofBlock:
		e.setIdle()
	case e.served >= length:
		e.setIdle()
		e.owner.memory.finished(e)
	default:
		e.use.Store(expected)
		e.fill.Store(int64(e.served))
		e.owner.memory.advanced.Add(int64(n))
	}
}

// load makes the whole buffer equal to the file.
func (f *File) load(e *extent) error {
	began := time.Now()
	err := f.restore(e)
	if e.buf.Dirty() > 0 {
		f.noteDirty(e)
	}
	if err == nil {
		err = f.fillHoles(e, 0, len(e.buf.Data))
	}
	if err != nil {
		if e.buf.Dirty() == 0 {
			e.free()
		}
		return err
	}
	e.loaded = true
	e.table.loads.Add(1)
	f.meter.Add(counters.Counters{Loads: 1}, began, meter.InBacking)
	return nil
}

// fillHoles gives the clean bytes between lo and hi the file's contents.
func (f *File) fillHoles(e *extent, lo, hi int) (err error) {
	b, start, loaded := e.buf, e.index*f.extent, 0
	defer func() { f.meter.Add(counters.Counters{BytesLoaded: int64(loaded)}, time.Now(), meter.Untimed) }()
	if b.Dirty() == 0 {
		loaded, err = f.readBacking(e.table, b.Data[lo:hi], start+int64(lo))
		return err
	}
	scratch := <-f.owner.scratch
	if scratch == nil {
		scratch = make([]byte, f.owner.cfg.Scratch)
	}
	defer func() { f.owner.scratch <- scratch }()
	for at := lo; at < hi; at += len(scratch) {
		end := min(at+len(scratch), hi)
		if b.Covers(at, end) {
			continue
		}
		n, err := f.readBacking(e.table, scratch[:end-at], start+int64(at))
		if loaded += n; err != nil {
			return err
		}
		for lo, hi := range b.Holes(at, end) {
			copy(b.Data[lo:hi], scratch[lo-at:])
		}
	}
	return nil
}

// readBacking fills p from the backing file, with zeros where the file has nothing. It returns how many
// bytes the file had.
func (f *File) readBacking(t *table, p []byte, off int64) (n int, err error) {
	size := t.version.measure.Size
	if want := min(max(size, f.flushedTo.Load())-off, int64(len(p))); want > 0 {
		n, err = f.storage.ReadAt(p[:want], off)
		if errors.Is(err, io.EOF) && off+int64(n) < size {
			return n, fmt.Errorf("the backing file ends at %d, short of %d: it was truncated from outside the mount while open", off+int64(n), size)
		} else if err != nil && !errors.Is(err, io.EOF) {
			return n, err
		}
	}
	clear(p[n:])
	return n, nil
}

// readAheadOf loads this owner's next extents, if memory is free for them.
func (f *File) readAheadOf(t *table, index int64, ofBlock bool) {
	i := f.record.Info()
	depth := min(1+t.loads.Load()/loadsPerAhead, maxAhead)
	last := min((t.version.measure.Size-1)/f.extent, index+4*depth*int64(i.Placement.Nodes))
	for next, found := index+1, int64(0); next <= last && found < depth; next++ {
		if i.Owner(next) != f.owner.cfg.Node {
			continue
		}
		if found++; !t.has(next) {
			f.owner.cfg.Tasks.Go(func() { f.loadAhead(t, next, ofBlock) })
		}
	}
}

// loadAhead is only a guess, so it gives up at any obstacle.
func (f *File) loadAhead(t *table, index int64, ofBlock bool) {
	if !f.loading.TryRLock() {
		return
	}
	defer f.loading.RUnlock()
	if f.forgotten || f.table.Load() != t {
		return
	}
	e, _ := f.lock(t, index, int(f.extent), ifPlenty)
	if e == nil {
		return
	}
	defer e.unlock()
	if !e.loaded && e.buf.Dirty() == 0 && e.spilled == 0 && f.load(e) == nil && !ofBlock {
		e.setIdle()
	}
}
