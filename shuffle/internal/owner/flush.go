package owner

import (
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
)

const (
	flushesAtOnce = 4
	// A write to the backing is reckoned to cost as much as callCost more bytes would. Up to fewRuns runs
	// are always written one by one.
	callCost = 8 << 10
	fewRuns  = 8
	// maxEarly bounds a file's notes on extents that were flushed before they were full.
	maxEarly = 32 << 10
)

// evict frees the extent's buffer. short says that somebody is waiting for the memory, and burst that the
// application should not wait for the backing. Dirty bytes are spilled during a burst, or to wait for the
// rest of their extent. Otherwise they are flushed.
func (e *extent) evict(short, burst bool) {
	e.mu.Lock()
	defer e.unlock()
	defer e.free()
	if e.buf == nil || e.buf.Dirty() == 0 {
		return
	}
	f := e.writer
	waits := e.written() < f.extent && (short || e.spilled > 0)
	if (burst || waits) && f.spill(e) || f.restore(e) != nil {
		return
	}
	if e.noteEarly(f.extent); short && e.early > 0 {
		f.meter.Add(counters.Counters{PartialFlushes: 1}, time.Now(), meter.Untimed)
	}
	f.flush(e)
}

// noteEarly remembers how much of the extent has been flushed, so that the rest need not wait for it.
func (e *extent) noteEarly(size int64) {
	t := e.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.early += e.buf.Dirty(); int64(e.early) >= size {
		e.early = 0
		delete(t.early, e.index)
		return
	}
	if t.early == nil || len(t.early) >= maxEarly {
		t.early = map[int64]int{}
	}
	t.early[e.index] = e.early
}

// flush writes an extent's dirty bytes to the backing file. An error sticks to the file.
func (f *File) flush(e *extent) {
	began, b, i := time.Now(), e.buf, f.record.Info()
	start, direct := e.index*f.extent, !i.Exclusive && i.Placement.Direct(e.index)
	var done counters.Counters
	write := func(lo, hi int) bool {
		n, err := f.storage.WriteAt(b.Data[lo:hi], start+int64(lo), direct)
		if done.WritesOut, done.BytesOut = done.WritesOut+1, done.BytesOut+int64(n); err != nil {
			_ = f.record.Fail(err)
		}
		return err == nil
	}
	lo, hi := b.Span()
	// If the holes cannot be read, writing run by run is slower and just as right.
	whole := e.cheaperWhole(lo, hi) && (e.loaded || f.fillHoles(e, lo, hi) == nil)
	parallel.Raise(&f.flushedTo, start+int64(hi))
	if whole {
		write(lo, hi)
	} else {
		b.Runs(lo, hi)(write)
	}
	f.meter.Add(done, began, meter.InBacking)
	b.Clean()
}

// cheaperWhole reports whether to fill the holes from the backing file and write one piece. That saves
// calls, but an extent that ranks fill in turn would be read and written again for each of them.
func (e *extent) cheaperWhole(lo, hi int) bool {
	enough := fewRuns
	if span := hi - lo; 3*e.buf.Dirty() < 2*span {
		enough = max(enough, (2*span-e.buf.Dirty())/callCost)
	}
	for range e.buf.Runs(lo, hi) {
		if enough--; enough < 0 {
			return true
		}
	}
	return false
}

// Drain flushes all that this node holds of the file, and makes it visible to other nodes or durable.
func (f *File) Drain(durable bool) error {
	f.draining.Lock()
	defer f.draining.Unlock()
	t := f.table.Load()
	if err := parallel.Each(t.sorted(), flushesAtOnce, f.drain); err != nil {
		return f.record.Fail(err)
	}
	if t != nil {
		t.mu.Lock()
		t.early = nil
		t.mu.Unlock()
	}
	began := time.Now()
	err := f.storage.Commit(durable)
	if t != nil && t.end.Load() > 0 {
		f.meter.Add(counters.Counters{}, began, meter.InBacking)
	}
	if err != nil {
		return f.record.Fail(err)
	}
	return f.record.Err()
}

func (f *File) drain(e *extent) (err error) {
	if e.mu.Lock(); e.buf == nil && e.spilled > 0 {
		e.mu.Unlock()
		if e, err = f.lock(e.table, e.index, int(f.extent), patiently); err != nil {
			return err
		}
	}
	defer e.unlock()
	if e.buf == nil {
		return nil
	}
	if err = f.restore(e); e.buf.Dirty() > 0 {
		f.flush(e)
	} else if e.loaded {
		return nil
	}
	if e.loaded && f.record.Err() == nil {
		e.setIdle()
	} else {
		e.free()
	}
	return err
}
