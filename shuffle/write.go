package shuffle

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
)

// Write writes p at a packed offset of a view. It keeps no reference to p.
//
// The write is cut into fragments, and each owner is sent its share, all at once, straight from p. The
// owner copies the runs into its extents (owner.go) and flushes each as soon as it is full (flush.go).
// When Write returns every node can read the bytes, unless they wait in a batch (batch.go).
func (h *Handle) Write(v *layout.View, packed int64, p []byte) error {
	if packed < 0 || int64(len(p)) > v.Len()-packed {
		return fmt.Errorf("%d bytes at %d lie outside the view: %w", len(p), packed, unix.EFBIG)
	}
	return h.write(len(p), v != layout.Identity, func(t *transfer) error { return h.writeChunks(t, v, packed, p, true) })
}

func (h *Handle) writeChunks(t *transfer, v *layout.View, packed int64, p []byte, mayBatch bool) error {
	f := h.file
	for len(p) > 0 {
		n := chunkOf(v, packed, len(p))
		fragments := t.cutter.Cut(v, packed, int64(n), f.extent)
		if !mayBatch || !h.addToBatch(fragments, p[:n]) {
			if err := f.deliver(); err != nil {
				return err
			}
			t.deal(f, h.id, f.sessionOfWrite(h), fragments, p)
			if err := t.write(f); err != nil {
				return err
			}
		}
		last := &fragments[len(fragments)-1]
		raise(&f.size, last.Extent*f.extent+last.End())
		packed, p = packed+int64(n), p[n:]
	}
	return nil
}

// Append writes p at the end of the file, and returns where that was.
func (h *Handle) Append(p []byte) (off int64, err error) {
	f := h.file
	err = h.write(len(p), false, func(t *transfer) error {
		if err := f.deliver(); err != nil {
			return err
		}
		if off, err = homeAppend.ask(f.node, f.id, none{}); err != nil {
			return err
		}
		defer homeAppended.ask(f.node, f.id, none{}) //nolint:errcheck // a dead home fails the file by itself
		// Other appends wait for this one, but ordinary writes do not, so the owner has the last word.
		for {
			if int64(len(p)) > layout.Identity.Len()-off {
				return unix.EFBIG
			}
			n := min(int64(min(len(p), maxChunk)), f.extent-off%f.extent)
			t.deal(f, h.id, f.sessionOfWrite(h), t.cutter.Cut(layout.Identity, off, n, f.extent), p)
			high, applied, err := t.writeAtEnd(f)
			if err != nil {
				return err
			}
			if applied {
				raise(&f.size, off+n)
				return h.writeChunks(t, layout.Identity, off+n, p[n:], false)
			}
			off = high
		}
	})
	return off, err
}

// write surrounds the work of a write. Some of its bytes may have been applied when it fails, so any
// error sticks.
func (h *Handle) write(n int, viewed bool, work func(*transfer) error) error {
	f := h.file
	if !h.writes {
		return unix.EBADF
	}
	if n == 0 {
		return f.err()
	}
	began := time.Now()
	if err := h.beginWrite(); err != nil {
		return err
	}
	t := newTransfer()
	err := work(t)
	t.done()
	if err != nil {
		err = f.failNow(err)
	}
	h.endWrite()
	if err != nil {
		return err
	}
	c := Counters{WritesIn: 1, BytesIn: int64(n)}
	if viewed {
		c.ViewBytes = c.BytesIn
	}
	f.tally.add(c, began, busy)
	if h.synced {
		return h.Sync()
	}
	return nil
}

// beginWrite enters the gate and sees to it that the home knows of this writer.
func (h *Handle) beginWrite() error {
	f := h.file
	f.gate.RLock()
	f.mu.Lock()
	err := f.err()
	if err == nil {
		err = f.node.refuseWrites(h.blocks)
	}
	if err != nil {
		f.mu.Unlock()
		f.gate.RUnlock()
		return f.refused(err)
	}
	if !h.dirty {
		f.dirty++
	}
	h.dirty, h.wrote, h.flushed = true, true, false
	h.writing++
	f.writing++
	known := f.active && f.announced
	f.mu.Unlock()
	if !known {
		if err := f.activate(); err != nil {
			h.endWrite()
			return f.refused(f.failNow(err))
		}
	}
	return nil
}

func (f *file) activate() error {
	f.talk.Lock()
	defer f.talk.Unlock()
	f.mu.Lock()
	known := f.active && f.announced
	f.mu.Unlock()
	if known {
		return nil
	}
	i, err := homeActivate.ask(f.node, f.id, none{})
	if err != nil {
		return err
	}
	f.learn(i)
	f.mu.Lock()
	f.active, f.announced = true, true
	f.mu.Unlock()
	return f.err()
}

func (h *Handle) endWrite() {
	f := h.file
	now := time.Now()
	f.mu.Lock()
	h.lastWrite, f.modified = now, now
	h.writing--
	f.writing--
	f.mu.Unlock()
	f.gate.RUnlock()
}

// chunkOf returns how many of n packed bytes one message can carry.
func chunkOf(v *layout.View, packed int64, n int) int {
	n = min(n, maxChunk)
	size := int(min(v.ShortestRun(), maxChunk)) * maxStrides
	for size < n {
		strides := 0
		v.Walk(packed, int64(min(2*size, n)), func(layout.Stride) { strides++ })
		if strides > maxStrides {
			break
		}
		size *= 2
	}
	return min(size, n)
}
