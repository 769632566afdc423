package shuffle

import (
	"cmp"
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// smallFile is the size up to which each node reads a file that nobody is writing by itself.
const smallFile = 1 << 20

// Read fills p from a packed offset of a view. It returns fewer bytes, and no error, at the end of the
// file. A read that fails loses nothing, so its error does not stick to the file.
func (h *Handle) Read(v *layout.View, packed int64, p []byte) (int, error) {
	return h.read(v, packed, len(p), func(n int) (int, error) {
		if n, done, err := h.readUnderLease(v, packed, p[:n]); done || err != nil {
			return n, err
		}
		return h.fetch(v, packed, p[:n], readFlags(v))
	})
}

func readFlags(v *layout.View) proto.Flags {
	if v == layout.Identity {
		return 0
	}
	return proto.OfBlock
}

// read surrounds the work of a read of up to n bytes.
func (h *Handle) read(v *layout.View, packed int64, n int, work func(n int) (int, error)) (int, error) {
	f := h.file
	if !h.reads {
		return 0, unix.EBADF
	}
	if packed < 0 {
		return 0, unix.EINVAL
	}
	began := time.Now()
	f.gate.RLock()
	defer f.gate.RUnlock()
	if h.blocks {
		f.deliver() // batches of blocks have no claims by which an owner could recall them
	}
	if err := f.Err(); err != nil {
		return 0, err
	}
	n = int(max(min(int64(n), v.Len()-packed), 0))
	if f.within(v, packed, n) < n && !f.Info().Quiet {
		if _, err := f.refreshSize(); err != nil {
			return 0, err
		}
	}
	n, err := work(n)
	if err = cmp.Or(err, f.Err()); err != nil {
		return 0, err
	}
	f.meter.Add(counters.Counters{Reads: 1, BytesRead: int64(n)}, began, meter.Untimed)
	return n, nil
}

// within returns how many of n packed bytes lie within the file, as far as this node knows.
func (f *file) within(v *layout.View, packed int64, n int) int {
	return int(max(min(v.Below(f.size.Load())-packed, int64(n)), 0))
}

// fetch asks the owners.
func (h *Handle) fetch(v *layout.View, packed int64, p []byte, flags proto.Flags) (int, error) {
	f, t := h.file, h.newTransfer()
	defer t.Done()
	for {
		n, end := f.within(v, packed, len(p)), int64(0)
		for at := 0; at < n; {
			chunk := t.Fit(v, packed+int64(at), n-at)
			if err := t.Read(flags, t.Cut(v, packed+int64(at), chunk), p[at:]); err != nil {
				return 0, err
			}
			at, end = at+chunk, max(end, t.End())
		}
		// A write that has just made the file longer must not be seen without its end.
		if parallel.Raise(&f.size, end); n == len(p) || v.Below(end)-packed <= int64(n) {
			return n, nil
		}
	}
}

// readUnderLease serves a read without a message of its own, if nobody is writing the file.
func (h *Handle) readUnderLease(v *layout.View, packed int64, p []byte) (n int, done bool, err error) {
	f := h.file
	lease := f.Info()
	if !lease.Quiet {
		return 0, false, nil
	}
	switch p = p[:f.within(v, packed, len(p))]; {
	case len(p) == 0:
		done = true
	case v == layout.Identity && lease.Stored && f.size.Load() <= smallFile:
		done, err = f.readOwn(lease.Version, packed, p)
	default:
		done = h.ahead.read(h, lease.Version, v, packed, p)
	}
	return len(p), done && f.Info().Version == lease.Version, err
}

// readOwn reads through this node's descriptor.
func (f *file) readOwn(version uint64, off int64, p []byte) (done bool, err error) {
	reader, _ := f.storage.Get()
	if f.freshAt.Load() != version {
		reader.DropCache()
		f.freshAt.Store(version)
	}
	if _, err := reader.ReadAt(p, off); errors.Is(err, io.EOF) {
		return false, nil
	} else if err != nil {
		return false, proto.AsFault(f.node.cfg.Node, err)
	}
	return true, nil
}
