package owner

import (
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
)

// spill moves the extent's dirty bytes to the spill file, if that takes them. The small buffer of a small
// file is not worth it.
func (f *File) spill(e *extent) bool {
	if int64(len(e.buf.Data)) < f.extent {
		return false
	}
	segment, ok := f.owner.cfg.Spill.Put(e.buf)
	if ok {
		e.segments, e.spilled = append(e.segments, segment), e.spilled+e.buf.Dirty()
		f.meter.Add(counters.Counters{BytesSpilled: int64(e.buf.Dirty())}, time.Now(), meter.Untimed)
	}
	return ok
}

// restore brings all of the extent's spilled bytes back into its buffer. It precedes every flush and every
// load, so the backing file gets each byte's versions in order. If they are lost, so is the file.
func (f *File) restore(e *extent) error {
	defer e.dropSegments()
	for _, segment := range slices.Backward(e.segments) {
		if err := f.owner.cfg.Spill.Restore(segment, e.buf); err != nil {
			e.buf.Clean()
			return f.record.Fail(err)
		}
	}
	return nil
}

func (e *extent) dropSegments() {
	for _, segment := range e.segments {
		e.owner.cfg.Spill.Free(segment)
	}
	e.segments, e.spilled = nil, 0
}
