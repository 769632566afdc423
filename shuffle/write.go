package shuffle

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

// Write writes p at a packed offset of a view. It keeps no reference to p. When it returns, every node
// can read the bytes; those of a block, after Close.
func (h *Handle) Write(v *layout.View, packed int64, p []byte) error {
	if err := checkRange(v, packed, len(p)); err != nil {
		return err
	}
	_, err := h.write(len(p), v != layout.Identity, func(t *transfer.Transfer) (int, error) {
		if h.out.add(t, v, packed, p) {
			return len(p), nil
		}
		return len(p), h.writeNow(t, v, packed, p)
	})
	return err
}

func checkRange(v *layout.View, packed int64, n int) error {
	if packed < 0 || int64(n) > v.Len()-packed {
		return fmt.Errorf("%d bytes at %d lie outside the view: %w", n, packed, unix.EFBIG)
	}
	return nil
}

// writeNow returns when the owners have p.
func (h *Handle) writeNow(t *transfer.Transfer, v *layout.View, packed int64, p []byte) error {
	f := h.file
	h.out.deliver()
	for len(p) > 0 {
		n := t.Fit(v, packed, len(p))
		if err := t.Write(0, t.Cut(v, packed, n), p); err != nil {
			return err
		}
		parallel.Raise(&f.size, t.End()) // with other nodes' writes, so that a read of those need not ask the size
		packed, p = packed+int64(n), p[n:]
	}
	return nil
}

// reached makes the file long enough for a fragment that was written.
func (f *file) reached(fr *layout.Fragment) { parallel.Raise(&f.size, fr.Extent*f.extent+fr.End()) }

// Append writes p at the end of the file, and returns where that was.
func (h *Handle) Append(p []byte) (off int64, err error) {
	f := h.file
	_, err = h.write(len(p), false, func(t *transfer.Transfer) (int, error) {
		h.out.deliver()
		if off, err = askHome(f, proto.BeginAppend, none{}); err != nil {
			return 0, err
		}
		defer askHome(f, proto.EndAppend, none{}) //nolint:errcheck // a dead home fails the file by itself
		// Other appends wait for this one, but ordinary writes do not, so the owner has the last word.
		for {
			if int64(len(p)) > layout.Identity.Len()-off {
				return 0, unix.EFBIG
			}
			n := min(int64(min(len(p), proto.MaxPayload)), f.extent-off%f.extent)
			if written, end, err := t.Append(t.Cut(layout.Identity, off, int(n)), p); err != nil {
				return 0, err
			} else if !written {
				off = end
				continue
			}
			parallel.Raise(&f.size, off+n)
			return len(p), h.writeNow(t, layout.Identity, off+n, p[n:])
		}
	})
	return off, err
}

// write surrounds the work of a write, which returns how many bytes it took. Some of them may have been
// applied when it fails, so any error sticks.
func (h *Handle) write(n int, viewed bool, work func(*transfer.Transfer) (int, error)) (int, error) {
	f := h.file
	if !h.writes {
		return 0, unix.EBADF
	}
	if n == 0 {
		return 0, f.Err()
	}
	began := time.Now()
	if err := h.beginWrite(); err != nil {
		return 0, err
	}
	t := h.newTransfer()
	n, err := work(t)
	if t.Done(); err != nil || f.Err() != nil {
		err = f.failAndWait(cmp.Or(err, f.Err()))
	}
	if h.endWrite(); err != nil {
		return 0, err
	}
	c := counters.Counters{WritesIn: 1, BytesIn: int64(n)}
	if viewed {
		c.ViewBytes = c.BytesIn
	}
	if f.meter.Add(c, began, meter.Busy); h.synced {
		return n, h.Sync()
	}
	return n, nil
}

// beginWrite enters the gate, and makes sure that the home knows of this writer.
func (h *Handle) beginWrite() error {
	f := h.file
	f.gate.RLock()
	f.mu.Lock()
	if h.finished {
		f.mu.Unlock()
		h.resume()
		f.mu.Lock()
	}
	if err := cmp.Or(f.Err(), f.node.refuseWrites(h.blocks)); err != nil {
		f.mu.Unlock()
		f.gate.RUnlock()
		return f.refused(err)
	}
	if h.state != unclosed {
		f.unclosed++
		h.lastWrite, h.pause = time.Now(), 0
	}
	h.state, h.justClosed, h.changed = unclosed, false, true
	h.calls++
	f.calls++
	active := f.state == writing
	f.mu.Unlock()
	if !active {
		if err := f.activate(); err != nil {
			h.endWrite()
			return f.refused(f.failAndWait(err))
		}
	}
	return nil
}

// activate asks the home for leave to write, once for all the handles that begin together.
func (f *file) activate() error {
	f.activating.Lock()
	defer f.activating.Unlock()
	f.mu.Lock()
	if f.state == writing {
		f.mu.Unlock()
		return nil
	}
	f.activation++
	p := f.progress(false) // the last report may still be on its way, so this repeats it
	f.mu.Unlock()
	i, err := askHome(f, proto.Activate, p)
	if err != nil {
		return err
	}
	f.learn(i)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.route.ClearWrittenTo()
	f.state, f.modified = writing, time.Now()
	return f.Err()
}

func (h *Handle) endWrite() {
	f := h.file
	now := time.Now()
	f.mu.Lock()
	h.pause = max(h.pause, now.Sub(h.lastWrite))
	h.lastWrite, f.modified = now, now
	h.calls--
	f.calls--
	f.mu.Unlock()
	f.gate.RUnlock()
}
