package compare

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"sort"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/layout"
)

// converted compares a real block file with what a restart would read from the other run's global file.
func (c *comparison) converted(ctx context.Context, name string, block rules.Name) error {
	if block.Err != nil {
		return c.differ(name, "%v", block.Err)
	}
	f := &blockFile{Name: block}
	if size := c.Tree.Files[name].Size(); size != f.size() {
		return c.differ(name, "%d bytes by its rule instead of %d", f.size(), size)
	}
	var described *description.Description
	text, err := os.ReadFile(c.other.path(block.File + description.Suffix))
	if err == nil {
		described, err = description.Parse(text)
	} else if errors.Is(err, os.ErrNotExist) {
		err = nil
	}
	if err == nil {
		f.prefix, err = block.Array.Agree(described, c.other.Files[block.File].Size())
	}
	if err != nil {
		return c.differ(name, "cannot be read from %s: %v", block.File, err)
	}
	global, err := os.Open(c.other.path(block.File))
	if err != nil {
		return err
	}
	defer global.Close()
	f.global = &sieve{file: global}
	return c.bytes(ctx, name, f, f.size(), f)
}

// blockFile is a block name seen through its rule: one rank's block, or all of them end to end.
type blockFile struct {
	rules.Name
	global *sieve
	prefix func(rank int64) []byte
}

func (f blockFile) size() int64 {
	if f.Array.Shared() {
		return f.Array.Start(f.Array.Ranks())
	}
	return f.Array.BlockSize(f.Rank)
}

// cut calls visit with each block's part of p, which lies at off, and with that part's offset in the block.
func (f blockFile) cut(p []byte, off int64, visit func(b *geometry.Block, rank int64, p []byte, off int64) error) error {
	for len(p) > 0 {
		rank, at := f.Rank, off
		if f.Array.Shared() {
			rank = f.Array.Locate(off)
			at -= f.Array.Start(rank)
		}
		b, err := f.Array.Block(rank)
		if err != nil {
			return err
		}
		n := min(int64(len(p)), b.Size()-at)
		if err := visit(b, rank, p[:n], at); err != nil {
			return err
		}
		p, off = p[n:], off+n
	}
	return nil
}

func (f blockFile) ReadAt(p []byte, off int64) (int, error) {
	err := f.cut(p, off, func(b *geometry.Block, rank int64, p []byte, off int64) error {
		_, err := b.Read(off, p, f.prefix(rank), f.global.fetch)
		return err
	})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// maskGhosts takes the XOR of two versions of the file, and clears ghost sites from both ends of it
// until it finds a difference in something that the rule stores.
func (f blockFile) maskGhosts(xor []byte, off int64) error {
	if !f.Array.HasHalo() {
		return nil
	}
	return f.cut(xor, off, func(b *geometry.Block, _ int64, xor []byte, off int64) (err error) {
		counts := func(from, to int) (found bool) {
			note := func(p []byte) { found = found || len(bytes.TrimLeft(p, "\x00")) > 0 }
			err = errors.Join(err, b.Write(off+int64(from), xor[from:to], geometry.Sink{
				Sites:  func(_ *layout.View, _ int64, p []byte) error { note(p); return nil },
				Prefix: func(_ int64, p []byte) { note(p) },
				Marker: func(at int64, _ bool) { note(xor[at-off:][:1]) },
			}))
			return found
		}
		if !counts(0, len(xor)) {
			clear(xor)
			return err
		}
		clear(xor[:sort.Search(len(xor), func(i int) bool { return counts(0, i+1) })])
		clear(xor[sort.Search(len(xor), func(i int) bool { return !counts(i, len(xor)) }):])
		return err
	})
}

// sieve reads runs from a file, and saves short ones a system call each.
type sieve struct {
	file   io.ReaderAt
	off    int64
	window []byte
	room   [32 << 10]byte
}

func (s *sieve) fetch(v *layout.View, packed int64, p []byte) (err error) {
	geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) {
		if err == nil {
			err = s.read(p[from:to], off)
		}
	})
	return err
}

func (s *sieve) read(p []byte, off int64) error {
	if len(p) > len(s.room)/16 {
		return readAll(s.file, p, off)
	}
	if off < s.off || off+int64(len(p)) > s.off+int64(len(s.window)) {
		n, err := s.file.ReadAt(s.room[:], off)
		if s.off, s.window = off, s.room[:n]; n < len(p) {
			return err
		}
	}
	copy(p, s.window[off-s.off:])
	return nil
}
