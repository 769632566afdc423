package shuffle

import (
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
)

// smallFile is the size up to which each node reads a file that nobody is writing by itself.
const smallFile = 1 << 20

// Read fills p from a packed offset of a view. It returns fewer bytes, and no error, at the end of the file.
func (h *Handle) Read(v *layout.View, packed int64, p []byte) (n int, err error) {
	f := h.file
	if !h.reads {
		return 0, unix.EBADF
	}
	if packed < 0 {
		return 0, unix.EINVAL
	}
	p = p[:max(min(int64(len(p)), v.Len()-packed), 0)]
	began := time.Now()
	f.gate.RLock()
	defer f.gate.RUnlock()
	if err := f.deliver(); err != nil {
		return 0, err
	}
	done := false
	if v == layout.Identity {
		n, done, err = h.readUnderLease(packed, p)
	}
	if !done && err == nil {
		n, err = f.read(v, packed, p, v != layout.Identity)
	}
	if err != nil {
		return 0, err
	}
	f.tally.add(Counters{Reads: 1, BytesRead: int64(n)}, began, untimed)
	return n, nil
}

// read asks the owners.
func (f *file) read(v *layout.View, packed int64, p []byte, block bool) (int, error) {
	within := func(size int64) int { return int(max(min(v.Below(size)-packed, int64(len(p))), 0)) }
	if within(f.size.Load()) < len(p) && !f.info().Quiet {
		if _, err := f.refreshSize(); err != nil {
			return 0, err
		}
	}
	var flags byte
	if block {
		flags = flagView
	}
	t := newTransfer()
	defer t.done()
	for {
		n, high := within(f.size.Load()), int64(0)
		for at := 0; at < n; {
			chunk := chunkOf(v, packed+int64(at), n-at)
			t.deal(f, 0, 0, t.cutter.Cut(v, packed+int64(at), int64(chunk), f.extent), p[at:])
			reached, err := t.read(f, flags)
			if err != nil {
				return 0, err
			}
			at, high = at+chunk, max(high, reached)
		}
		// A write that has just made the file longer must not be seen without its end.
		if raise(&f.size, high); within(high) <= n {
			return n, f.err()
		}
	}
}

// readUnderLease serves a read without a message of its own, if nobody is writing the file.
func (h *Handle) readUnderLease(off int64, p []byte) (n int, done bool, err error) {
	f := h.file
	lease, size := f.info(), f.size.Load()
	if !lease.Quiet {
		return 0, false, nil
	}
	p = p[:max(min(int64(len(p)), size-off), 0)]
	switch {
	case len(p) == 0:
		done = true
	case lease.Stored && size <= smallFile:
		done, err = f.readOwn(lease.Version, off, p)
	default:
		done, err = h.ahead.read(f, lease.Version, off, p)
	}
	return len(p), done && f.info().Version == lease.Version, err
}

// readOwn reads through this node's descriptor.
func (f *file) readOwn(version uint64, off int64, p []byte) (done bool, err error) {
	reader, _ := f.fds.get()
	if f.freshAt.Load() != version {
		reader.DropCache()
		f.freshAt.Store(version)
	}
	if _, err := reader.ReadAt(p, off); errors.Is(err, io.EOF) {
		return false, nil
	} else if err != nil {
		return false, f.failNow(err)
	}
	return true, nil
}
