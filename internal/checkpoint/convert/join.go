package convert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/layout"
)

// Join makes a global file and its description in To from each set of block files in From.
func Join(ctx context.Context, o Options) ([]Result, error) {
	if err := o.validate(); err != nil {
		return nil, err
	}
	blocks := func(a *rules.Array) rules.Pattern { return a.Blocks }
	names, err := o.find(blocks)
	if err != nil {
		return nil, err
	}
	joins := map[string]*join{}
	var problems []error
	for _, name := range names {
		block, ok := o.Rules.Match(name)
		if !ok || !o.wanted(block.File) {
			continue
		}
		if block.Err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", filepath.Join(o.From, name), block.Err))
			continue
		}
		if joins[block.File] == nil {
			joins[block.File] = &join{Options: o, name: block, found: map[int64]string{}}
		}
		if err := joins[block.File].add(block, filepath.Join(o.From, name)); err != nil {
			problems = append(problems, err)
		}
	}
	if len(joins)+len(problems) == 0 {
		return nil, o.nothingFound("blocks", blocks)
	}
	// ckpt.9 comes before ckpt.10.
	sorted := slices.SortedFunc(maps.Values(joins), func(a, b *join) int {
		return cmp.Or(cmp.Compare(len(a.name.File), len(b.name.File)), strings.Compare(a.name.File, b.name.File))
	})
	var sources []string
	for _, j := range sorted {
		problems = append(problems, j.examine(ctx)...)
		sources = append(sources, j.paths...)
	}
	if err := refusal(append(problems, o.suspects(sources)...)); err != nil {
		return nil, err
	}
	var all []conversion
	for _, j := range sorted {
		all = append(all, conversion{j.name, j.run})
	}
	return o.convertAll(ctx, all)
}

// A join is one checkpoint on its way from block files to a global file.
type join struct {
	Options
	name   rules.Name
	digits int
	found  map[int64]string // by rank

	// Set by examine, for each block file.
	paths []string
	infos []fs.FileInfo

	prefixes [][]byte
}

func (j *join) add(block rules.Name, path string) error {
	if other, twice := j.found[block.Rank]; twice {
		return fmt.Errorf("%s and %s are the same block of %s; move one away", other, path, block.File)
	}
	j.found[block.Rank], j.digits = path, max(j.digits, block.Digits)
	return nil
}

func (j *join) final() string { return filepath.Join(j.To, j.name.File) }

// examine returns every reason that names and sizes give to refuse the checkpoint.
func (j *join) examine(ctx context.Context) []error {
	a, n := j.name.Array, fileCount(j.name.Array)
	if len(j.found) < n {
		return []error{j.missing()}
	}
	j.paths, j.infos = make([]string, n), make([]fs.FileInfo, n)
	problems := make([]error, n)
	stopped := inParallel(ctx, n, func(i int) error {
		path := j.found[int64(i)]
		info, err := os.Stat(path)
		if want := fileSize(a, i); err == nil && (info.Size() != want || !info.Mode().IsRegular()) {
			err = fmt.Errorf("%s has %d bytes where the rule gives %d: it is damaged, or the rule does not describe it", path, info.Size(), want)
		}
		j.paths[i], j.infos[i], problems[i] = path, info, err
		return nil
	})
	target := inParent(j.final(), description.CheckTarget)
	if errors.Is(target, fs.ErrNotExist) {
		target = nil
	}
	return slices.DeleteFunc(append(problems, stopped, target), func(err error) bool { return err == nil })
}

// missing names the absent ranks as ranges, at a cost that grows only with the blocks that are there.
func (j *join) missing() error {
	const shown = 16
	a := j.name.Array
	var ranges []string
	var example string
	next := int64(0)
	for _, rank := range append(slices.Sorted(maps.Keys(j.found)), a.Ranks()) {
		if rank == next+1 {
			ranges = append(ranges, fmt.Sprint(next+a.FirstRank))
		} else if rank > next {
			ranges = append(ranges, fmt.Sprintf("%d-%d", next+a.FirstRank, rank-1+a.FirstRank))
		}
		if rank > next && example == "" {
			example = filepath.Join(j.From, j.name.Block(next, j.digits))
		}
		next = rank + 1
	}
	if len(ranges) > shown {
		ranges = append(ranges[:shown], "...")
	}
	return fmt.Errorf("%s: %d of %d blocks are missing, starting with %s (rank %s)",
		j.name.File, a.Ranks()-int64(len(j.found)), a.Ranks(), example, strings.Join(ranges, ", "))
}

func (j *join) run(ctx context.Context, ws *windows) (sum description.Sums, err error) {
	out, err := createHidden(j.final(), j.infos[0].Mode())
	if err != nil {
		return sum, err
	}
	defer os.Remove(out.Name()) // gone already, if all went well
	sum, err = j.fill(ctx, ws, out)
	if err = errors.Join(err, out.Close()); err != nil {
		return sum, err
	}
	d := j.name.Array.Description(sum, j.prefixes, j.digits)
	err = inParent(j.final(), func(dir *backing.Dir, file string) error {
		return description.Publish(dir, filepath.Base(out.Name()), file, d, nil)
	})
	if _, both := os.Lstat(filepath.Join(j.To, j.name.Block(0, j.digits))); err == nil && both == nil {
		j.Log.Warn().Str("file", j.final()).Msg("block files lie beside it; move them away before a restart, which refuses to choose between the two")
	}
	return sum, err
}

func (j *join) fill(ctx context.Context, ws *windows, out *os.File) (sum description.Sums, err error) {
	a := j.name.Array
	if err := j.copyHeader(out); err != nil {
		return sum, err
	}
	if a.Prefix > 0 {
		if a.Prefix*a.Ranks() > description.MaxSize {
			return sum, exit.Errorf(exit.Usage, "prefix: %d of %d bytes each are over the limit of %d for a description", a.Ranks(), a.Prefix, description.MaxSize)
		}
		j.prefixes = slices.Collect(slices.Chunk(make([]byte, a.Prefix*a.Ranks()), int(a.Prefix)))
	}
	files := newBlockFiles(a, j.paths, os.O_RDONLY)
	defer files.abandon()
	sum, err = ws.each(ctx, func(w *window) error {
		err := w.eachShare(func(s share) error {
			return files.with(s, func(f *os.File, base int64) error { return j.gather(w, s, f, base) })
		})
		if err == nil {
			_, err = out.WriteAt(w.bytes, w.off)
			startStoring(out, w.off, int64(len(w.bytes)))
		}
		return err
	})
	if err == nil {
		err = inParallel(ctx, len(j.paths), func(i int) error { return unchanged(j.paths[i], j.infos[i]) })
	}
	if err == nil {
		// A checkpoint is as old as its last block, however late it is joined, or it would pass for the latest.
		last := slices.MaxFunc(j.infos, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
		err = os.Chtimes(out.Name(), time.Time{}, last.ModTime())
	}
	if err == nil {
		err = out.Sync()
	}
	return sum, err
}

// gather reads a block's share into its places in the window.
func (j *join) gather(w *window, s share, f *os.File, base int64) error {
	var bad error
	sink := geometry.Sink{
		Sites: func(v *layout.View, packed int64, p []byte) error {
			geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { copy(w.bytes[off-w.off:], p[from:to]) })
			return nil
		},
		Copies: func(v *layout.View, packed int64, p []byte) (err error) {
			geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) {
				if err == nil {
					err = w.part.CompareCopy(s.rank, off, w.bytes[off-w.off:][:to-from], p[from:to])
				}
			})
			return err
		},
		Prefix: func(off int64, p []byte) { copy(j.prefixes[s.rank][off:], p) },
		Marker: func(off int64, right bool) {
			if !right && bad == nil {
				bad = fmt.Errorf("%s, rank %d: %w", f.Name(), s.rank+j.name.Array.FirstRank, s.BadMarker(off))
			}
		},
	}
	for off := s.from; off < s.to && bad == nil; off += int64(len(w.piece)) {
		p := w.piece[:min(int64(len(w.piece)), s.to-off)]
		if err := readFull(f, p, base+off); err != nil {
			return err
		}
		if err := s.Write(off, p, sink); err != nil {
			return cmp.Or(bad, err) // a wrong marker explains why copies differ
		}
	}
	return bad
}

// copyHeader carries over the bytes before the payload, from the file of that name beside the blocks or
// else from the one that is being replaced.
func (j *join) copyHeader(out *os.File) error {
	size := j.name.Array.Offset
	if size == 0 {
		_, err := out.Write(j.name.Array.Header())
		return err
	}
	header, err := os.Open(filepath.Join(j.From, j.name.File))
	if errors.Is(err, fs.ErrNotExist) {
		header, err = os.Open(j.final())
	}
	var n int64
	if err == nil {
		defer header.Close()
		n, err = io.CopyN(out, header, size)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) {
		j.Log.Warn().Str("file", j.final()).Int64("offset", size).Int64("found", n).
			Msg("no file of this name holds the whole header, so the rest of it is zeros")
		return nil
	}
	return err
}

// inParent calls do with the directory that holds a file, and the file's name there.
func inParent(path string, do func(dir *backing.Dir, file string) error) error {
	dir, err := backing.OpenDir(filepath.Dir(path), backing.Options{})
	if err != nil {
		return err
	}
	defer dir.Close()
	return do(dir, filepath.Base(path))
}
