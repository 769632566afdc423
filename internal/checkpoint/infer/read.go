package infer

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Small files are read whole. Large ones are read only in the pages that samples touch.
const (
	smallFile = 256 << 10
	pageSize  = 1 << 10
	maxCached = 128 << 20
	maxOpen   = 64
)

// A reader caches pages of many files. After an error it gives zeros, so the search need not check each read.
type reader struct {
	open   []*file
	files  []*file // those with pages
	cached int
	total  int64 // bytes read
	err    error
}

type file struct {
	*reader
	path string
	size int64

	handle *os.File
	pages  map[int64][]byte
	last   []byte // the page that was used last, which starts at lastAt
	lastAt int64
}

// from returns the bytes from off to the end of their page. Past the end of the file it returns a zero.
func (f *file) from(off int64) []byte {
	if i := off - f.lastAt; i >= 0 && i < int64(len(f.last)) {
		return f.last[i:]
	}
	if off < 0 || off >= f.size {
		return []byte{0}
	}
	start, n := int64(0), f.size
	if n > smallFile {
		start = off - off%pageSize
		n = min(pageSize, f.size-start)
	}
	page := f.pages[start]
	if page == nil {
		page = f.load(start, n)
	}
	f.last, f.lastAt = page, start
	return page[off-start:]
}

func (f *file) load(off, n int64) []byte {
	if f.cached > maxCached {
		for _, other := range f.files {
			other.pages, other.last = nil, nil
		}
		f.files, f.cached = nil, 0
	}
	if f.pages == nil {
		f.pages, f.files = map[int64][]byte{}, append(f.files, f)
	}
	page := make([]byte, n)
	f.pages[off], f.cached, f.total = page, f.cached+len(page), f.total+n
	if f.handle == nil && f.err == nil {
		if len(f.open) == maxOpen {
			f.close()
		}
		if f.handle, f.err = os.Open(f.path); f.err == nil {
			f.open = append(f.open, f)
			_ = unix.Fadvise(int(f.handle.Fd()), 0, 0, unix.FADV_RANDOM) // only advice, against reading ahead
		}
	}
	if f.err == nil {
		if _, err := f.handle.ReadAt(page, off); err != nil {
			f.err = fmt.Errorf("reading %s: %w", f.path, err)
		}
	}
	return page
}

func (r *reader) close() {
	for _, f := range r.open {
		r.err, f.handle = cmp.Or(r.err, f.handle.Close()), nil
	}
	r.open = nil
}

// head returns the first n bytes, or all of a shorter file.
func (f *file) head(n int64) (p []byte) {
	for n = min(n, f.size); int64(len(p)) < n; {
		p = append(p, f.from(int64(len(p)))...)
	}
	return p[:n]
}

func (f *file) whole() span { return span{file: f, size: f.size} }

// A span is some of a file's bytes, without the record markers among them.
type span struct {
	file        *file
	start, size int64
	skip        int64                 // bytes after start that are not in the span
	locate      func(off int64) int64 // from start, where markers are in the way; otherwise nil
}

func (s span) slice(off, n int64) span {
	s.skip, s.size = s.skip+off, n
	return s
}

// word returns n bytes at off, at most 8, as a little-endian number.
func (s *span) word(off, n int64) uint64 {
	off += s.skip
	if s.locate == nil {
		if p := s.file.from(s.start + off); len(p) >= 8 {
			return binary.LittleEndian.Uint64(p) & (^uint64(0) >> (64 - 8*n))
		}
	}
	var word uint64
	for i := range n {
		at := off + i
		if s.locate != nil {
			at = s.locate(at)
		}
		word |= uint64(s.file.from(s.start + at)[0]) << (8 * i)
	}
	return word
}
