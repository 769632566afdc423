package compare

import (
	"context"
	"errors"
	"io"
	"os"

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
	size := block.Array.NameSize(block.Rank)
	if want := c.Tree.Files[name].Size(); want != size {
		return c.differ(name, "%d bytes by its rule instead of %d", size, want)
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
	if command, ok := c.command(name); ok {
		return c.judgeCopy(ctx, command, name, io.NewSectionReader(f, 0, size))
	}
	return c.bytes(ctx, name, f, size, f)
}

// blockFile is a block name seen through its rule: one rank's block, or all of them end to end.
type blockFile struct {
	rules.Name
	global *sieve
	prefix func(rank int64) []byte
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

// markGhosts marks the ghost sites among some bytes at off.
func (f blockFile) markGhosts(kinds []byte, off int64) error {
	if !f.Array.HasHalo() {
		return nil
	}
	return f.cut(kinds, off, func(b *geometry.Block, _ int64, kinds []byte, off int64) error {
		return b.GhostRuns(off, int64(len(kinds)), func(at, n int64) { mark(kinds[at-off:][:n], ghost) })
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
