package owner

import (
	"time"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/buffer"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Write moves a message's payload into its extents, one fragment at a time, and returns how many bytes
// it has applied and the end of the furthest write. It stops short, with no error, if the payload is cut
// off, if an append would not be at the end, or rather than wait long for memory.
func (f *File) Write(from int, m *proto.Message, payload buffer.Source) (done int, end int64, err error) {
	t, w := f.current(), forFlushes
	if m.Flags&proto.MayWait != 0 {
		w = patiently
	}
	for i := 0; i < len(m.Fragments) && done == m.Fragments[i].At; i++ {
		fr := &m.Fragments[i]
		e, err := f.lockUnclaimed(fr, int(fr.End()), w, access{from, m.Handle, m.Flags, true})
		if err != nil {
			return done, 0, f.record.Fail(err)
		}
		if e == nil {
			break
		}
		start := fr.Extent * f.extent
		if err = f.record.Err(); err == nil && (m.Flags&proto.AtEnd == 0 || t.end.Load() <= start+fr.Runs[0].Off) {
			n, reached := e.buf.Scatter(fr.Runs, fr.Len, payload)
			if done += n; n > 0 {
				parallel.Raise(&t.end, start+int64(reached))
			}
		}
		if f.unlockAfterWrite(e); err != nil {
			return done, 0, err
		}
	}
	f.modified.Store(time.Now().UnixNano())
	return done, t.end.Load(), nil
}

func (f *File) unlockAfterWrite(e *extent) {
	defer e.unlock()
	if e.buf.Dirty() == 0 {
		if !e.loaded {
			e.free()
		}
		return
	}
	f.noteDirty(e)
}

// noteDirty tells memory how full an extent has become, and has it flushed if no more of it is to come.
func (f *File) noteDirty(e *extent) {
	fill := e.written()
	e.writer = f
	if e.use.Swap(dirty) != dirty {
		f.owner.memory.dirtied()
	}
	e.lastUsed.Store(time.Now().UnixNano())
	if grown := fill - e.fill.Swap(fill); grown != 0 {
		f.owner.memory.advanced.Add(max(grown, 0))
		if fill >= f.extent {
			f.owner.memory.completed(e, e.early > 0)
		}
	}
}

// Reserve waits until an extent has a buffer, for a sender whose write found none. The sender holds no
// connection meanwhile, so the fragments that will free memory can get in. It reports whether memory is
// ample again.
func (f *File) Reserve(room proto.Room) (ample bool, err error) {
	if room.Extent < 0 || room.Len <= 0 || int64(room.Len) > f.extent {
		return false, proto.ErrMalformed
	}
	e, err := f.lock(f.current(), room.Extent, room.Len, patiently)
	if err != nil {
		return false, f.record.Fail(err)
	}
	e.mu.Unlock()
	return f.owner.memory.ample(), nil
}

// lockUnclaimed is lock, once every claim on the fragment's bytes has been recalled. Claims are looked at
// under the extent's lock, so that a read cannot see a later write and miss an earlier one in a batch.
func (f *File) lockUnclaimed(fr *layout.Fragment, n int, w wait, by access) (*extent, error) {
	for {
		e, err := f.lock(f.current(), fr.Extent, n, w)
		if e == nil {
			return nil, err
		}
		c := f.claims.inTheWayOf(fr, by)
		if c == nil {
			return e, nil
		}
		e.mu.Unlock()
		if err := f.record.Recall(c.node, c.serial); err != nil {
			return nil, f.record.Fail(err)
		}
		f.Unclaim(c.node, c.serial)
	}
}
