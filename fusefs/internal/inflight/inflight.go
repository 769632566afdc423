// Package inflight bounds the memory of the writes that the kernel has handed over.
//
// The kernel has one queue of requests for a mount. A write that is left in it holds up every call behind
// it, so each write is taken at once, although go-fuse gives it a buffer of the largest size. A fixed number
// of large writes keep their buffers and go ahead. The bytes of any more wait in a temporary file, and their
// buffers' pages go back to the system. Small writes never wait here.
package inflight

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// BufferSize is the most that one write holds.
	BufferSize = 1 << 20

	small = 64 << 10

	// heapStep is how many buffers the daemon's limit on its heap allows for, and how many more each raise does.
	heapStep = 32
)

// writes is the writes in progress in one mount.
type writes struct {
	fuse.RawFileSystem
	fail func(error)

	large chan struct{} // has an element for each large write that is going ahead
	count atomic.Int64

	raising sync.Mutex
	allowed atomic.Int64 // the buffers that the limit on the heap allows for
}

// Bound returns fs with its writes bounded, for a daemon with the given --memory. If a temporary file
// loses a write, it calls fail, since applications ignore errors.
func Bound(fs fuse.RawFileSystem, memory int64, fail func(error)) fuse.RawFileSystem {
	w := &writes{RawFileSystem: fs, fail: fail, large: make(chan struct{}, max(memory/16/BufferSize, 64))}
	w.allowed.Store(heapStep)
	return w
}

// Writev gets its bytes in one piece, which the rest of the request's buffer follows.
func (w *writes) Writev(cancel <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	p, count := data[0], w.count.Add(1)
	defer w.count.Add(-1)
	if count > w.allowed.Load() {
		w.raiseHeapLimit(count)
	}
	if len(p) <= small {
		if count > heapStep {
			release(p[len(p):cap(p)]) // an earlier, larger write may have filled it
		}
		return w.RawFileSystem.Writev(cancel, in, data)
	}
	var file *os.File
	select {
	case w.large <- struct{}{}:
	default:
		file = moveOut(p) // without a temporary file the bytes wait in memory
		w.large <- struct{}{}
	}
	defer func() {
		if w.count.Load() > int64(cap(w.large)) { // the write that takes over has a buffer of its own
			release(p[:cap(p)])
		}
		<-w.large
	}()
	if file != nil {
		_, err := file.ReadAt(p, 0)
		if err = errors.Join(err, file.Close()); err != nil {
			w.fail(fmt.Errorf("a write that had to wait was lost: %w", err))
			return 0, fuse.EIO
		}
	}
	return w.RawFileSystem.Writev(cancel, in, data)
}

// raiseHeapLimit keeps the collector from running without pause. It counts whole buffers, whatever has
// become of their pages.
func (w *writes) raiseHeapLimit(buffers int64) {
	w.raising.Lock()
	defer w.raising.Unlock()
	for w.allowed.Load() < buffers {
		w.allowed.Add(heapStep)
		if limit := debug.SetMemoryLimit(-1); limit < math.MaxInt64-heapStep*BufferSize {
			debug.SetMemoryLimit(limit + heapStep*BufferSize)
		}
	}
}

// moveOut moves bytes to a file that has no name, or returns nil. Lustre, NFS and lexfs itself refuse to make
// such a file, so it is local.
func moveOut(p []byte) *os.File {
	for _, dir := range []string{os.TempDir(), "/tmp"} {
		fd, err := unix.Open(dir, unix.O_TMPFILE|unix.O_EXCL|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
		if err != nil {
			continue
		}
		file := os.NewFile(uintptr(fd), dir)
		if _, err := file.Write(p); err == nil {
			release(p[:cap(p)])
			return file
		}
		_ = file.Close() // p still has the bytes
	}
	return nil
}

// release gives the whole pages within p back to the system. They read as zeros afterwards.
func release(p []byte) {
	page := os.Getpagesize()
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(p))) % uintptr(page))
	if whole := (len(p) - skip) / page * page; whole > 0 {
		_ = unix.Madvise(p[skip:skip+whole], unix.MADV_DONTNEED) // if it fails, the pages stay
	}
}
