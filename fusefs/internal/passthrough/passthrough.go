// Package passthrough serves the files that each node reads and writes directly in the backing.
package passthrough

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/layout"
)

// File is an open passthrough file. Its methods mean what shuffle.Handle's do, and take only the identity view.
type File struct {
	backing.File
	report func(error) // fails the job, since applications ignore errors
	failed atomic.Pointer[error]

	dirty    atomic.Bool // written since the last flush
	flushing sync.Mutex

	mu        sync.RWMutex
	appending bool // the descriptor's O_APPEND, which the application may change at any time
}

// New takes over a backing file that was opened with the given flags. Its first error goes to report.
func New(f backing.File, flags int, report func(error)) *File {
	return &File{File: f, appending: flags&unix.O_APPEND != 0, report: report}
}

// Fail makes an error, if any, stick to the handle, and returns the first that did.
func (f *File) Fail(err error) error {
	if err != nil && f.failed.CompareAndSwap(nil, new(err)) {
		f.report(err)
	}
	if first := f.failed.Load(); first != nil {
		return *first
	}
	return nil
}

// unlessRefused makes an error stick only if the backing failed, and not if it merely refused, as it may an fallocate mode.
func (f *File) unlessRefused(err error) error {
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return f.Fail(err)
	}
	return err
}

func (f *File) Truncate(size int64) error { return f.unlessRefused(f.File.Truncate(size)) }

func (f *File) Allocate(mode uint32, off, n int64) error {
	return f.unlessRefused(f.File.Allocate(mode, off, n))
}

func (f *File) Read(_ *layout.View, off int64, p []byte) (int, error) {
	n, err := f.ReadAt(p, off)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

func (f *File) Write(_ *layout.View, off int64, p []byte) error { return f.write(p, off, false) }

func (f *File) Append(p []byte) (int64, error) { return 0, f.write(p, 0, true) }

func (f *File) write(p []byte, off int64, appending bool) error {
	if err := f.Fail(nil); err != nil {
		return err
	}
	f.mu.RLock()
	if f.appending == appending {
		defer f.mu.RUnlock()
	} else {
		f.mu.RUnlock()
		f.mu.Lock()
		defer f.mu.Unlock()
		if err := f.SetAppend(appending); err != nil {
			return f.Fail(err)
		}
		f.appending = appending
	}
	_, err := f.WriteAt(p, off)
	f.dirty.Store(true)
	return f.Fail(err)
}

func (f *File) Deliver() error {
	err := f.Close()
	f.DropCache()
	return err
}

// Close is close(2) of one descriptor. The backing file stays open until Release.
func (f *File) Close() error {
	f.flushing.Lock()
	defer f.flushing.Unlock()
	if !f.dirty.Swap(false) {
		return f.Fail(nil)
	}
	return f.Fail(f.Flush())
}

func (f *File) Abandon() error { return f.Close() }
func (f *File) Sync() error    { return f.Fail(f.File.Sync()) }
func (f *File) Release() error { return errors.Join(f.Close(), f.Fail(f.File.Close())) }
