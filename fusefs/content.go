package fusefs

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// content is the bytes of an open file. The methods mean what shuffle.Handle's do. Only shuffled files
// are given any view but the identity.
type content interface {
	Read(v *layout.View, packed int64, p []byte) (int, error)
	Write(v *layout.View, packed int64, p []byte) error
	Append(p []byte) (off int64, err error)
	Truncate(size int64) error
	Allocate(mode uint32, off, n int64) error
	Stat() (unix.Stat_t, error)
	Inode() backing.Inode
	Deliver() error
	Flush() error
	// Abandon is Flush for a writer that was killed, and so may not have finished.
	Abandon() error
	Sync() error
	Release() error
}

// shuffled is an ordinary file.
type shuffled struct{ *shuffle.Handle }

func (s shuffled) Abandon() error {
	s.Interrupt()
	return s.Flush()
}

// block is one rank's block of a checkpoint.
type block struct{ *checkpoint.Block }

func (b block) Read(_ *layout.View, off int64, p []byte) (int, error) { return b.ReadAt(p, off) }

func (b block) Write(_ *layout.View, off int64, p []byte) error {
	_, err := b.WriteAt(p, off)
	return err
}

func (b block) Append(p []byte) (int64, error) {
	st, err := b.Stat()
	if err != nil {
		return 0, err
	}
	return st.Size, b.Write(nil, st.Size, p)
}

// Allocate has no space to reserve, but must not pretend to have zeroed anything.
func (b block) Allocate(mode uint32, _, _ int64) error {
	if mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
		return unix.EOPNOTSUPP
	}
	return nil
}

func (b block) Inode() backing.Inode { return "" }
func (b block) Deliver() error       { return nil }
func (b block) Abandon() error       { return b.Interrupt() }

// passthrough is a file that goes straight to the backing.
type passthrough struct {
	backing.File
	report func(error) // fails the job, since applications ignore errors
	failed atomic.Pointer[error]

	dirty    atomic.Bool // written since it was last settled
	settling sync.Mutex

	mu        sync.RWMutex
	appending bool // the descriptor's O_APPEND, which the application may change at any time
}

// checked makes an error stick to the handle, and returns the first that did.
func (f *passthrough) checked(err error) error {
	if err != nil && f.failed.CompareAndSwap(nil, new(err)) {
		f.report(err)
	}
	if first := f.failed.Load(); first != nil {
		return *first
	}
	return nil
}

// reshaped tells a failure of the backing from a mere refusal, such as of an fallocate mode.
func (f *passthrough) reshaped(err error) error {
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return f.checked(err)
	}
	return err
}

func (f *passthrough) Truncate(size int64) error { return f.reshaped(f.File.Truncate(size)) }

func (f *passthrough) Allocate(mode uint32, off, n int64) error {
	return f.reshaped(f.File.Allocate(mode, off, n))
}

func (f *passthrough) Read(_ *layout.View, off int64, p []byte) (int, error) {
	n, err := f.ReadAt(p, off)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

func (f *passthrough) Write(_ *layout.View, off int64, p []byte) error { return f.write(p, off, false) }

func (f *passthrough) Append(p []byte) (int64, error) { return 0, f.write(p, 0, true) }

func (f *passthrough) write(p []byte, off int64, appending bool) error {
	if err := f.checked(nil); err != nil {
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
			return f.checked(err)
		}
		f.appending = appending
	}
	_, err := f.WriteAt(p, off)
	f.dirty.Store(true)
	return f.checked(err)
}

func (f *passthrough) Deliver() error {
	err := f.Flush()
	f.DropCache()
	return err
}

func (f *passthrough) Flush() error {
	f.settling.Lock()
	defer f.settling.Unlock()
	if !f.dirty.Swap(false) {
		return f.checked(nil)
	}
	return f.checked(f.Settle())
}

func (f *passthrough) Abandon() error { return f.Flush() }
func (f *passthrough) Sync() error    { return f.checked(f.File.Sync()) }
func (f *passthrough) Release() error { return errors.Join(f.Flush(), f.checked(f.Close())) }
