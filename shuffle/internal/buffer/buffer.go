// Package buffer holds the bytes of one extent and records, by the byte, which of them are dirty.
//
// Its memory is mapped outside the Go heap, so that the garbage collector's headroom does not count
// against the budget and so that freeing a buffer gives its pages back at once.
package buffer

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Buffer is not safe for concurrent use. Bytes that were never written hold anything.
type Buffer struct {
	Data []byte // aligned to a page

	mapped  []byte // holds the marks
	offered bool
	marks
}

// Cost returns the most memory that a buffer of size bytes takes.
func Cost(size int) int64 { return int64(size + 8*markWords(size)) }

func mmap(size, flags int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|flags)
	return b, os.NewSyscallError("mmap", err)
}

// New maps a clean buffer. Its pages are filled in at once, which saves a fault for each. It does not ask
// for huge ones: a hypervisor takes free huge pages back, and their first touch doubled the time of a burst.
func New(size int) (*Buffer, error) {
	data, err := mmap(size, unix.MAP_POPULATE)
	if err != nil {
		return nil, err
	}
	mapped, err := mmap(8*markWords(size), 0)
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(data))
	}
	words := unsafe.Slice((*uint64)(unsafe.Pointer(&mapped[0])), len(mapped)/8)
	return &Buffer{Data: data, mapped: mapped, marks: newMarks(size, words)}, nil
}

// Offer lets the system take a clean buffer's pages if it needs them, and reports whether that is news.
// The buffer stays usable: a page that was taken comes back when it is next written.
func (b *Buffer) Offer() bool {
	if b.offered {
		return false
	}
	b.offered = true
	_, _ = unix.Madvise(b.Data, unix.MADV_FREE), unix.Madvise(b.mapped, unix.MADV_DONTNEED) // at worst the pages stay
	return true
}

// Reclaim precedes the next use of a buffer, and reports whether it had been offered.
func (b *Buffer) Reclaim() (offered bool) {
	offered, b.offered = b.offered, false
	return offered
}

// Free unmaps the buffer.
func (b *Buffer) Free() {
	_, _ = unix.Munmap(b.Data), unix.Munmap(b.mapped) // these fail only for memory that New did not map
	*b = Buffer{}
}
