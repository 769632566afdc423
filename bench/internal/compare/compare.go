// Package compare finds where the files that two runs of a job left behind differ. Block files that
// went through a rule are cut out of their global file again, so that like is compared with like.
package compare

import (
	"bytes"
	"cmp"
	"context"
	"crypto/subtle"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// Tree is what lies under a directory, by relative path.
type Tree struct {
	Dir   string
	Files map[string]fs.FileInfo
}

// List reads a tree. It follows no links.
func List(dir string) (Tree, error) {
	t := Tree{dir, map[string]fs.FileInfo{}}
	return t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && path != dir {
			t.Files[path[len(dir)+1:]] = info
		}
		return err
	})
}

func (t Tree) path(name string) string { return filepath.Join(t.Dir, name) }

func (t Tree) regular(name string) bool {
	return t.Files[name] != nil && t.Files[name].Mode().IsRegular()
}

// Difference is how a file departs from the reference run's.
type Difference struct {
	Path   string `json:"path"`
	Detail string `json:"detail"`
	// Offset and Length enclose the bytes that differ. Length is 0 if it is not a matter of bytes.
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

func inBytes(path string, first, end int64) Difference {
	detail := fmt.Sprintf("bytes differ from offset %d to %d", first, end-1)
	if first == end-1 {
		detail = fmt.Sprintf("the byte at offset %d differs", first)
	}
	return Difference{path, detail, first, end - first}
}

// Enclose is the difference that covers two of the same file.
func (d Difference) Enclose(e Difference) Difference {
	switch {
	case d.Length == 0:
		return d
	case e.Length == 0:
		return e
	}
	return inBytes(d.Path, min(d.Offset, e.Offset), max(d.Offset+d.Length, e.Offset+e.Length))
}

// Reference is the run, made without lexfs, to which the others are compared.
type Reference struct {
	Tree
	Rules   *rules.Rules
	Ignores []Ignore
}

// Outcome is the result of one comparison.
type Outcome struct {
	Files       int
	Bytes       int64
	Differences []Difference
}

// Compare compares another run with the reference. If converted, that run's blocks went through the rules.
func (r Reference) Compare(ctx context.Context, other Tree, converted bool) (Outcome, error) {
	c := comparison{Reference: r, other: other, globals: map[string]int64{}, a: make([]byte, chunk), b: make([]byte, chunk)}
	names := map[string]fs.FileInfo{}
	maps.Copy(names, other.Files)
	maps.Copy(names, r.Files)
	for name := range r.Files {
		if block, ok := r.Rules.Match(name); converted && ok && r.regular(name) && other.regular(block.File) {
			c.globals[block.File] = block.Array.Offset
			delete(names, block.File+description.Suffix)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if err := c.name(ctx, name); err != nil {
			return c.Outcome, fmt.Errorf("comparing %s: %w", name, err)
		}
	}
	return c.Outcome, nil
}

const chunk = 1 << 20

type comparison struct {
	Reference
	Outcome
	other   Tree
	globals map[string]int64 // the length of the header of each global file that stands for blocks
	a, b    []byte
}

func (c *comparison) differ(name, format string, args ...any) error {
	c.Differences = append(c.Differences, Difference{Path: name, Detail: fmt.Sprintf(format, args...)})
	return nil
}

func (c *comparison) name(ctx context.Context, name string) error {
	want, got := c.Tree.Files[name], c.other.Files[name]
	block, isBlock := c.Rules.Match(name)
	_, converted := c.globals[block.File]
	header, isGlobal := c.globals[name]
	switch {
	case ignoresAll(c.Ignores, name), isBlock && ignoresAll(c.Ignores, block.File):
		return nil
	case isGlobal && c.regular(name):
		return c.files(ctx, name, min(header, want.Size()), nil)
	case isGlobal:
		return nil
	case converted && c.regular(name):
		return c.converted(ctx, name, block)
	case want == nil:
		return c.differ(name, "not left by the first direct run")
	case got == nil:
		return c.differ(name, "missing")
	case want.Mode().Type() != got.Mode().Type():
		return c.differ(name, "another kind of file")
	case want.Mode().Type() == fs.ModeSymlink:
		return c.links(name)
	case !want.Mode().IsRegular():
		return nil
	case want.Size() != got.Size():
		return c.differ(name, "%d bytes instead of %d", got.Size(), want.Size())
	case isBlock && block.Err == nil && (blockFile{Name: block}).size() == want.Size():
		return c.files(ctx, name, want.Size(), &blockFile{Name: block})
	}
	return c.files(ctx, name, want.Size(), nil)
}

func (c *comparison) links(name string) error {
	want, err1 := os.Readlink(c.path(name))
	got, err2 := os.Readlink(c.other.path(name))
	if err := cmp.Or(err1, err2); err != nil || want == got {
		return err
	}
	return c.differ(name, "points to %q instead of %q", got, want)
}

func (c *comparison) files(ctx context.Context, name string, size int64, block *blockFile) error {
	got, err := os.Open(c.other.path(name))
	if err != nil {
		return err
	}
	defer got.Close()
	return c.bytes(ctx, name, got, size, block)
}

// bytes compares the first size bytes of a file. In a block file, the ghost sites that its rule drops do not count.
func (c *comparison) bytes(ctx context.Context, name string, got io.ReaderAt, size int64, block *blockFile) error {
	want, err := os.Open(c.path(name))
	if err != nil {
		return err
	}
	defer want.Close()
	c.Files++
	c.Bytes += size
	first, end := int64(-1), int64(0)
	for off := int64(0); off < size; off += chunk {
		n := min(chunk, size-off)
		a, b := c.a[:n], c.b[:n]
		if err := cmp.Or(ctx.Err(), readAll(want, a, off), readAll(got, b, off)); err != nil {
			return err
		}
		if bytes.Equal(a, b) {
			continue
		}
		subtle.XORBytes(a, a, b)
		mask(c.Ignores, name, a, off)
		if block != nil {
			if err := block.maskGhosts(a, off); err != nil {
				return err
			}
		}
		if a = bytes.TrimRight(a, "\x00"); len(a) > 0 {
			if end = off + int64(len(a)); first < 0 {
				first = end - int64(len(bytes.TrimLeft(a, "\x00")))
			}
		}
	}
	if first >= 0 {
		c.Differences = append(c.Differences, inBytes(name, first, end))
	}
	return nil
}

func readAll(r io.ReaderAt, p []byte, off int64) error {
	if n, err := r.ReadAt(p, off); n < len(p) {
		return cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return nil
}
