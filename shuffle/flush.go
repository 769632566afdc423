package shuffle

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

const (
	flushesAtOnce = 4
	// fewRuns is the most runs that are written one by one, to save reading the holes between them.
	fewRuns = 8
	// maxEarly bounds a file's notes on extents that were flushed before they were full.
	maxEarly = 32 << 10
)

// evict flushes the extent and frees its buffer.
func (e *extent) evict() {
	e.mu.Lock()
	defer e.unlock()
	if e.buf == nil {
		return
	}
	f, o := e.file, &e.file.owned
	if dirty := e.buf.Dirty(); dirty > 0 {
		e.early += dirty
		if int64(dirty) < f.extent {
			f.tally.add(Counters{PartialFlushes: 1}, time.Now(), untimed)
		}
		o.mu.Lock()
		if int64(e.early) >= f.extent {
			e.early = 0
			delete(o.early, e.index)
		} else {
			if o.early == nil || len(o.early) >= maxEarly {
				o.early = map[int64]int{}
			}
			o.early[e.index] = e.early
		}
		o.mu.Unlock()
		e.flush()
	}
	e.free()
}

// flush writes the dirty bytes to the backing file. An error sticks to the file.
func (e *extent) flush() {
	f := e.file
	began := time.Now()
	writes, bytes, err := e.writeOut()
	f.tally.add(Counters{WritesOut: writes, BytesOut: bytes}, began, inBacking)
	f.owned.touch()
	if err != nil {
		_ = f.fail(err)
	}
	e.buf.Clean()
	e.dirty.Store(false)
}

func (e *extent) writeOut() (writes, bytes int64, err error) {
	f, b := e.file, e.buf
	start := e.index * f.extent
	lo, hi := b.Span()
	runs := 0
	for range b.Runs(lo, hi) {
		if runs++; runs > fewRuns {
			break
		}
	}
	whole := runs > fewRuns
	if whole && !e.loaded {
		if err := e.fillHoles(lo, hi); errors.Is(err, errUnreadable) {
			whole = false
		} else if err != nil {
			return 0, 0, err
		}
	}
	s, err := f.storageFor(unix.O_WRONLY)
	if err != nil {
		return 0, 0, err
	}
	f.owned.freshen(s)
	writeAt := s.WriteBulk
	if f.info().Placement.Direct(e.index) {
		writeAt = s.WriteDirect
	}
	raise(&f.owned.flushedTo, start+int64(hi))
	if whole {
		n, err := writeAt(b.Data[lo:hi], start+int64(lo))
		return 1, int64(n), err
	}
	for lo, hi := range b.Runs(lo, hi) {
		n, err := writeAt(b.Data[lo:hi], start+int64(lo))
		if writes, bytes = writes+1, bytes+int64(n); err != nil {
			return writes, bytes, err
		}
	}
	return writes, bytes, nil
}

// drain flushes all that this node holds of the file, and makes it visible to other nodes or durable.
func (f *file) drain(durable bool) error {
	o := &f.owned
	o.storing.Lock()
	defer o.storing.Unlock()
	if o.closed {
		return f.err()
	}
	_ = each(f.held(), flushesAtOnce, func(e *extent) error {
		e.mu.Lock()
		defer e.unlock()
		if e.buf != nil && e.buf.Dirty() > 0 {
			e.flush()
			if e.loaded && f.err() == nil {
				e.spend()
			} else {
				e.free()
			}
		}
		return nil
	})
	o.mu.Lock()
	o.early = nil
	o.mu.Unlock()

	settle, sync := o.unsettled.Swap(false), durable && o.unsynced.Swap(false)
	if !settle && !sync {
		return f.err()
	}
	defer f.tally.add(Counters{}, time.Now(), inBacking)
	s, err := f.storageFor(unix.O_WRONLY)
	targets := []storage{s}
	if _, own := f.fds.get(); own != nil && storage(own) != s {
		targets = append(targets, own) // it truncates through its own descriptor even so
	}
	for _, s := range targets {
		if err == nil && sync {
			err = s.Sync()
		}
		if err == nil && settle {
			err = s.Settle()
		}
	}
	if err != nil {
		return f.fail(err)
	}
	return f.err()
}

// trim readies an owner for a new epoch in which the file has that size: it holds nothing afterwards,
// and no flush of its own can land later.
func (f *file) trim(size int64) error {
	f.discard(size)
	err := f.drain(false)
	f.discard(0)
	f.forgive(nil)
	return err
}
