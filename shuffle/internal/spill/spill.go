// Package spill keeps the dirty bytes of extents on a node's own disk while they do not fit in memory.
//
// They go to one file that has no name, so it is private and ends with the process. The file is a log: each
// time an extent leaves memory its dirty runs are appended as a segment, and are read once, when the extent
// is flushed or loaded. File.syncing is taken before File.mu.
package spill

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
)

const (
	block      = 4096 // segments begin on one, so that freeing a segment frees its blocks
	headerSize = 8    // before each run: where it begins and ends in its extent
	bufferSize = 128 << 10
	retryAfter = 10 * time.Second
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	writers    = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, bufferSize) }}
	readers    = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, bufferSize) }}
	errChanged = errors.New("they have changed on the disk")
)

// File is a daemon's spill file. It is safe for concurrent use. A nil File takes nothing.
type File struct {
	file        *os.File
	maxSegments int
	warn        func(error) // of the first failure

	syncing      sync.Mutex
	syncFailures atomic.Int64

	mu       sync.Mutex
	end      int64
	segments int
	failed   time.Time
}

// Segment is where some runs of one extent lie in the file.
type Segment struct {
	off, size int64
	sum       uint32
}

// Create makes a spill file in dir, and dir itself if need be. maxSegments bounds the caller's notes on it.
func Create(dir string, maxSegments int, warn func(error)) (*File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(dir, "lexfs-spill-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &File{file: file, maxSegments: maxSegments, warn: warn}, nil
}

// Close frees all that the file holds.
func (f *File) Close() {
	if f != nil {
		_ = f.file.Close() // nobody will read it again
	}
}

// Put stores a buffer's dirty bytes. If it reports false, they must go somewhere else.
func (f *File) Put(b *buffer.Buffer) (s Segment, ok bool) {
	if f == nil {
		return s, false
	}
	s.size = int64(b.Dirty())
	for range b.Runs(b.Span()) {
		s.size += headerSize
	}
	f.mu.Lock()
	if ok = f.segments < f.maxSegments && time.Since(f.failed) > retryAfter; ok {
		s.off, f.end, f.segments = f.end, f.end+blocks(s.size), f.segments+1
	}
	f.mu.Unlock()
	if !ok {
		return s, false
	}
	err := f.write(&s, b)
	if err != nil {
		f.mu.Lock()
		if f.failed.IsZero() {
			f.warn(err)
		}
		f.failed = time.Now()
		f.mu.Unlock()
		f.Free(s)
	}
	return s, err == nil
}

func blocks(size int64) int64 { return (size + block - 1) / block * block }

func (f *File) write(s *Segment, b *buffer.Buffer) error {
	failures, sum, w := f.syncFailures.Load(), crc32.New(castagnoli), writers.Get().(*bufio.Writer)
	defer writers.Put(w)
	w.Reset(io.MultiWriter(sum, io.NewOffsetWriter(f.file, s.off)))
	var header [headerSize]byte
	for lo, hi := range b.Runs(b.Span()) {
		binary.LittleEndian.PutUint64(header[:], uint64(lo)<<32|uint64(hi))
		_, _ = w.Write(header[:]) // Flush returns the first error
		_, _ = w.Write(b.Data[lo:hi])
	}
	if err := w.Flush(); err != nil {
		return err
	}
	s.sum = sum.Sum32()

	// A failing disk takes a write and loses it later, so wait for the disk while the bytes are still in
	// memory. The kernel reports such an error once for the whole file, perhaps to another writer.
	f.syncing.Lock()
	defer f.syncing.Unlock()
	if err := unix.SyncFileRange(int(f.file.Fd()), s.off, s.size, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT); err != nil {
		f.syncFailures.Add(1)
		return os.NewSyscallError("sync_file_range", err)
	}
	if f.syncFailures.Load() != failures {
		return unix.EIO
	}
	return nil
}

// Restore lays a segment under a buffer's dirty bytes, which are newer. After an error the buffer holds
// bytes that cannot be trusted.
func (f *File) Restore(s Segment, b *buffer.Buffer) error {
	sum, r := crc32.New(castagnoli), readers.Get().(*bufio.Reader)
	defer readers.Put(r)
	r.Reset(io.TeeReader(io.NewSectionReader(f.file, s.off, s.size), sum))
	err := readRuns(r, s.size, b)
	if err == nil && sum.Sum32() != s.sum {
		err = errChanged
	}
	if err != nil {
		return fmt.Errorf("bytes spilled to %s cannot be read back: %w", f.file.Name(), err)
	}
	return nil
}

func readRuns(r *bufio.Reader, size int64, b *buffer.Buffer) error {
	var header [headerSize]byte
	for size > 0 {
		if _, err := io.ReadFull(r, header[:]); err != nil {
			return err
		}
		bounds := binary.LittleEndian.Uint64(header[:])
		at, end := int(bounds>>32), int(uint32(bounds))
		if at >= end || end > len(b.Data) {
			return errChanged
		}
		size -= int64(headerSize + end - at)
		for lo, hi := range b.Holes(at, end) {
			_, _ = r.Discard(lo - at) // the read after it fails too
			if _, err := io.ReadFull(r, b.Data[lo:hi]); err != nil {
				return err
			}
			b.Mark(lo, hi)
			at = hi
		}
		if _, err := r.Discard(end - at); err != nil {
			return err
		}
	}
	return nil
}

// Free gives a segment's space back. A filesystem that cannot punch holes gets it back with the last one.
func (f *File) Free(s Segment) {
	_ = unix.Fallocate(int(f.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, s.off, blocks(s.size))
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.segments--; f.segments == 0 {
		_, f.end = f.file.Truncate(0), 0 // at worst the old bytes are overwritten
	}
}
