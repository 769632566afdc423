package storage

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Record is what a File needs to know of the job's view of it.
type Record interface {
	Info() *proto.Info
	// Attach asks the home for the latest.
	Attach() (proto.Info, error)
	// Fail makes an error stick to the file, and returns the first that did.
	Fail(error) error
}

// device is a backing.File, or a keeper.
type device interface {
	ReadBulk(p []byte, off int64) (int, error)
	WriteBulk(p []byte, off int64) (int, error)
	WriteDirect(p []byte, off int64) (int, error)
	Sync() error
	WriteBack() error
	Commit() error
	Flush() error
	DropCache()
}

// How far this node's changes to the backing file have got.
const (
	untouched = iota
	durable
	visible // to other nodes
	cached  // only in this node's cache
)

// File is one node's access to one backing file, for the life of a record.
type File struct {
	*Descriptors
	record Record
	state  atomic.Int32

	committing sync.Mutex
	closed     bool

	choosing   sync.Mutex
	usesKeeper bool

	dropping sync.Mutex
	fresh    atomic.Uint64 // the epoch in which the backing's cache was last dropped, or 0
}

// NewFile holds the record's descriptors until Close.
func (t *Table) NewFile(r Record) *File { return &File{Descriptors: t.Hold(r.Info().Ino), record: r} }

// ReadAt reads bytes that this node will not want again.
func (f *File) ReadAt(p []byte, off int64) (int, error) {
	d, err := f.freshDevice(unix.O_RDONLY)
	if err != nil {
		return 0, err
	}
	return d.ReadBulk(p, off)
}

// WriteAt writes them, past the page cache if direct.
func (f *File) WriteAt(p []byte, off int64, direct bool) (int, error) {
	d, err := f.freshDevice(unix.O_WRONLY)
	if err != nil {
		return 0, err
	}
	defer f.Changed()
	if direct {
		return d.WriteDirect(p, off)
	}
	return d.WriteBulk(p, off)
}

// Changed follows every change that this node makes to the backing file.
func (f *File) Changed() { f.state.Store(cached) }

// Unsynced reports whether this node has made a change that is not known to be durable.
func (f *File) Unsynced() bool { return f.state.Load() > durable }

// Commit makes this node's changes visible to other nodes, and durable if asked.
func (f *File) Commit(sync bool) error {
	if sync {
		return f.advance(durable, device.Sync)
	}
	return f.advance(visible, func(device) error { return nil })
}

// WriteBack is this node's part in a sync on Lustre. One node must then call CommitForAll.
func (f *File) WriteBack() error { return f.advance(durable, device.WriteBack) }

// CommitForAll makes durable what any node has written back.
func (f *File) CommitForAll() error {
	f.committing.Lock()
	defer f.committing.Unlock()
	if f.closed {
		return proto.ErrRetired
	}
	d, err := f.device(unix.O_WRONLY)
	if err != nil {
		return err
	}
	return d.Commit()
}

func (f *File) advance(to int32, store func(device) error) error {
	f.committing.Lock()
	defer f.committing.Unlock()
	was := f.state.Load()
	if f.closed || was <= to {
		return nil
	}
	was = f.state.Swap(to)
	d, err := f.device(unix.O_WRONLY)
	targets := []device{d}
	if _, own := f.Get(); own != nil && device(own) != d {
		targets = append(targets, own) // a node that uses the keeper still truncates through its own descriptor
	}
	for _, d := range targets {
		if err == nil {
			err = store(d)
		}
		if err == nil && was == cached {
			err = d.Flush()
		}
	}
	return err
}

// Close returns an error only if it may have lost something that this node wrote.
func (f *File) Close() error {
	f.committing.Lock()
	defer f.committing.Unlock()
	f.closed = true
	if err := f.Drop(); f.state.Load() != untouched {
		return err
	}
	return nil
}

// freshDevice drops the backing's cache if it may be from an earlier epoch. A write needs that too: NFS
// sends a whole page if it has the rest, and a dirty page cannot be dropped.
func (f *File) freshDevice(access int) (device, error) {
	d, err := f.device(access)
	i := f.record.Info()
	isNew := i.Exclusive && i.Epoch == 1 && i.Start.Size == 0 // so nothing of it is cached
	if epoch := i.Epoch; err == nil && !isNew && f.fresh.Load() != epoch {
		f.dropping.Lock()
		defer f.dropping.Unlock()
		if f.fresh.Load() != epoch {
			d.DropCache()
			f.fresh.Store(epoch)
		}
	}
	return d, err
}

// device returns this node's own descriptor. If the node cannot open the file, which may have been
// renamed, unlinked or made read-only, it returns the keeper.
func (f *File) device(access int) (device, error) {
	f.choosing.Lock()
	defer f.choosing.Unlock()
	// Caches are not coherent, so a node that has used the keeper must not change back to its own descriptor.
	if !f.usesKeeper {
		if d := f.own(access); d != nil {
			return d, nil
		}
		if _, writer := f.Get(); writer != nil {
			if err := writer.Flush(); err != nil {
				return nil, f.record.Fail(err)
			}
		}
		f.usesKeeper = true
		f.fresh.Store(0) // the keeper has another cache
	}
	i, err := f.record.Attach()
	if err != nil && access == unix.O_RDONLY {
		return nil, err
	} else if err != nil {
		i = *f.record.Info() // the keeper may have outlived the home
	}
	k := keeper{f.table.wire, i.Writer, i.Ino}
	if access != unix.O_RDONLY || i.Reader == i.Writer {
		return k, nil
	}
	if i.Reader == proto.Nobody {
		return nil, proto.ErrUnreadable
	}
	if i.Writer != proto.Nobody {
		if err := k.Flush(); err != nil {
			return nil, f.record.Fail(err)
		}
	}
	k.node = i.Reader
	k.DropCache()
	return k, nil
}

// own returns this node's descriptor, which it opens by the file's path if need be; or nil.
func (f *File) own(access int) device {
	pick := func() device {
		reader, writer := f.Get()
		if access == unix.O_RDONLY {
			return reader
		}
		return writer
	}
	if pick() == nil {
		b, granted, st, err := f.table.Open(f.record.Info().Path, access, 0)
		if err == nil && st.Ino == f.ino {
			_ = f.Adopt(b, granted) // closes b only if it is spare and unused
		} else if err == nil {
			_ = b.Close()
		}
	}
	return pick()
}

// Alter makes a change through this node's descriptor, and measures the file.
func (d *Descriptors) Alter(c proto.Change) (m proto.Measure, err error) {
	b := d.Either()
	if b == nil {
		return m, proto.ErrRetired
	}
	switch c.Kind {
	case proto.ChangeSize:
		err = b.Truncate(c.Size)
	case proto.ChangeRange:
		err = b.Allocate(c.Mode, c.Off, c.Size)
	case proto.ChangeTime:
		now := unix.Timespec{Nsec: unix.UTIME_NOW}
		_ = b.Inode().SetTimes(now, now) // a filesystem that refuses has lost no data
	}
	if err != nil {
		return m, err
	}
	began := time.Now().UnixNano()
	st, err := b.Stat()
	return proto.MeasureOf(&st, began), err
}
