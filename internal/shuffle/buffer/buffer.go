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

const hugePage = 2 << 20

// Buffer is not safe for concurrent use. Bytes that were never written hold anything.
type Buffer struct {
	Data []byte // aligned to a page

	mapped []byte // holds the marks
	marks
}

// Cost returns the most memory that a buffer of size bytes takes.
func Cost(size int) int64 { return int64(size + 8*markWords(size)) }

func mmap(size int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return b, os.NewSyscallError("mmap", err)
}

// New maps a clean buffer.
func New(size int) (*Buffer, error) {
	data, err := mmap(size)
	if err != nil {
		return nil, err
	}
	mapped, err := mmap(8 * markWords(size))
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(data))
	}
	if size >= hugePage { // the hint keeps a mapping from merging with its neighbours, and their number is limited
		_ = unix.Madvise(data, unix.MADV_HUGEPAGE)
	}
	words := unsafe.Slice((*uint64)(unsafe.Pointer(&mapped[0])), len(mapped)/8)
	return &Buffer{Data: data, mapped: mapped, marks: newMarks(size, words)}, nil
}

// Free unmaps the buffer.
func (b *Buffer) Free() {
	_, _ = unix.Munmap(b.Data), unix.Munmap(b.mapped) // these fail only for memory that New did not map
	*b = Buffer{}
}
