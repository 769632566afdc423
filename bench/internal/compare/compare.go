// Package compare finds where the files that two runs of a job left behind differ. Block files that
// went through a rule are cut out of their global file again, so that like is compared with like.
package compare

import (
	"cmp"
	"context"
	"fmt"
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

// Reference is the run, made without lexfs, to which the others are compared.
type Reference struct {
	Tree
	Rules        *rules.Rules
	Ignores      []Ignore
	Commands     []Command
	IgnoreGhosts bool // differences in ghost sites are still found, but their bytes do not count as compared
}

// Outcome is the result of one comparison.
type Outcome struct {
	Files       int
	Bytes       int64
	Judged      int // files given to a command, which are not among Files and Bytes
	Differences []Difference
}

// Compare compares another run with the reference. If converted, that run's blocks went through the rules.
func (r Reference) Compare(ctx context.Context, other Tree, converted bool) (Outcome, error) {
	c := comparison{Reference: r, other: other, globals: map[string]int64{}, a: make([]byte, chunk), b: make([]byte, chunk), kinds: make([]byte, chunk)}
	names := map[string]fs.FileInfo{}
	maps.Copy(names, other.Files)
	maps.Copy(names, r.Files)
	for name := range r.Files {
		if block, ok := r.Rules.Match(name); converted && ok && r.regular(name) && other.regular(block.File) {
			c.globals[block.File] = block.Array.Offset
			delete(names, block.File+description.Suffix)
		}
		if previous := name + rules.PreviousSuffix; converted && r.Rules.KeepsPrevious(name) && r.Files[previous] == nil {
			delete(names, previous)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if err := c.name(ctx, name); err != nil {
			return c.Outcome, fmt.Errorf("comparing %s: %w", name, err)
		}
	}
	return c.Outcome, nil
}

type comparison struct {
	Reference
	Outcome
	other       Tree
	globals     map[string]int64 // the length of the header of each global file that stands for blocks
	a, b, kinds []byte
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
	command, judged := c.command(name)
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
	case judged:
		return c.judge(ctx, command, name, c.other.path(name))
	case want.Size() != got.Size():
		return c.differ(name, "%d bytes instead of %d", got.Size(), want.Size())
	case isBlock && block.Err == nil && block.Array.NameSize(block.Rank) == want.Size():
		return c.files(ctx, name, want.Size(), &blockFile{Name: block})
	}
	return c.files(ctx, name, want.Size(), nil)
}

// command finds the first that matches a file.
func (c *comparison) command(name string) (Command, bool) {
	for _, command := range c.Commands {
		if c.Covers(command.Pattern, name) {
			return command, true
		}
	}
	return Command{}, false
}

// Covers reports whether a pattern matches a file or, if that is a block, its global file.
func (r Reference) Covers(p Pattern, name string) bool {
	block, isBlock := r.Rules.Match(name)
	return p.Matches(name) || isBlock && p.Matches(block.File)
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
