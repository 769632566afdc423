package convert

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/layout"
)

// Split makes block files in To, for the rule's grid, from each global file in From.
func Split(ctx context.Context, o Options) ([]Result, error) {
	if err := o.validate(); err != nil {
		return nil, err
	}
	files := func(a *rules.Array) rules.Pattern { return a.File }
	names, err := o.find(files)
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	var all []conversion
	var sources []string
	var problems []error
	for _, name := range names {
		file, ok := o.Rules.MatchFile(name)
		described, isJSON := strings.CutSuffix(name, description.Suffix)
		if _, isDescription := o.Rules.MatchFile(described); !ok || isJSON && isDescription || !o.wanted(name) {
			continue
		}
		s := &split{Options: o, name: file, source: filepath.Join(o.From, name)}
		if block, ok := o.Rules.Match(file.Block(0, 0)); !ok || block.File != name {
			problems = append(problems, exit.Errorf(exit.Usage, "%s: the rules would not take %s for a block of it, so their patterns are ambiguous", s.source, file.Block(0, 0)))
		}
		if _, _, err := s.examine(); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", s.source, err))
		}
		all, sources = append(all, conversion{file, s.run}), append(sources, s.source)
	}
	if len(all) == 0 {
		return nil, o.nothingFound("file", files)
	}
	if err := refusal(append(problems, o.suspects(sources)...)); err != nil {
		return nil, err
	}
	return o.convertAll(ctx, all)
}

// A split is one checkpoint on its way from a global file to block files.
type split struct {
	Options
	name   rules.Name
	source string
	info   fs.FileInfo
}

// examine returns the file's description, which may be nil, and its ranks' prefixes.
func (s *split) examine() (d *description.Description, prefix func(rank int64) []byte, err error) {
	resolved, err := filepath.EvalSymlinks(s.source)
	if err != nil {
		return nil, nil, err
	}
	if s.info, err = os.Stat(resolved); err != nil {
		return nil, nil, err
	}
	err = inParent(resolved, func(dir *backing.Dir, file string) (err error) {
		d, err = description.Read(dir, file)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	if d != nil && d.Size() != s.info.Size() {
		return nil, nil, fmt.Errorf("it is corrupt: it has %d bytes but its description gives %d", s.info.Size(), d.Size())
	}
	if prefix, err = s.name.Array.Agree(d, s.info.Size()); err != nil && d != nil {
		err = exit.Errorf(exit.Usage, "%w", err)
	}
	return d, prefix, err
}

func (s *split) run(ctx context.Context, ws *windows) (sum description.Sums, err error) {
	// Examining again keeps only one checkpoint's prefixes in memory at a time.
	d, prefix, err := s.examine()
	if err != nil {
		return sum, err
	}
	finals := make([]string, fileCount(s.name.Array))
	hidden := make([]string, len(finals))
	defer func() {
		if err != nil {
			for _, name := range hidden {
				_ = os.Remove(name) // some were never made, and lexfs clean removes the rest
			}
		}
	}()
	digits := 0
	if d != nil {
		digits = d.RankDigits
	}
	err = inParallel(ctx, len(finals), func(i int) error {
		finals[i] = filepath.Join(s.To, s.name.Block(int64(i), digits))
		if info, err := os.Lstat(finals[i]); err == nil && info.IsDir() {
			return fmt.Errorf("the directory %s is in the way of a block; move it away", finals[i])
		}
		f, err := createHidden(finals[i], s.info.Mode())
		if err != nil {
			return err
		}
		hidden[i] = f.Name()
		return f.Close()
	})
	if err != nil {
		return sum, err
	}
	if sum, err = s.fill(ctx, ws, hidden, prefix); err != nil {
		return sum, err
	}
	if d != nil {
		if err := d.CheckSums(sum); err != nil {
			return sum, fmt.Errorf("it is corrupt: %w; no block was kept, so use an older checkpoint", err)
		}
	}
	err = inParallel(ctx, len(hidden), func(i int) error { return os.Chtimes(hidden[i], time.Time{}, s.info.ModTime()) })
	if err != nil {
		return sum, err
	}
	return sum, publishBlocks(ctx, hidden, finals)
}

func (s *split) fill(ctx context.Context, ws *windows, hidden []string, prefix func(int64) []byte) (description.Sums, error) {
	in, err := os.Open(s.source)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	if err := s.name.Array.Outline().CheckHeader(in); err != nil {
		return nil, err
	}
	files := newBlockFiles(s.name.Array, hidden, os.O_WRONLY)
	defer files.abandon()
	sum, err := ws.each(ctx, func(w *window) error {
		if err := readFull(in, w.bytes, w.off); err != nil {
			return err
		}
		sites := siteReader{file: in, window: cached{w.off, w.bytes}}
		return w.eachShare(func(b share) error {
			return files.with(b, func(f *os.File, base int64) error {
				for off := b.from; off < b.to; off += int64(len(w.piece)) {
					p := w.piece[:min(int64(len(w.piece)), b.to-off)]
					if _, err := b.Read(off, p, prefix(b.rank), sites.fetch); err != nil {
						return err
					}
					if _, err := f.WriteAt(p, base+off); err != nil {
						return err
					}
				}
				return nil
			})
		})
	})
	if err == nil {
		err = unchanged(s.source, s.info)
	}
	return sum, err
}

// publishBlocks gives the blocks their names. All older blocks go first, so that a crash cannot leave a
// full set made of two checkpoints.
func publishBlocks(ctx context.Context, hidden, finals []string) error {
	if err := syncAll(ctx, hidden); err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	dirs := make([]string, len(finals))
	err := inParallel(ctx, len(finals), func(i int) error {
		dirs[i] = filepath.Dir(finals[i])
		if err := os.Remove(finals[i]); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	slices.Sort(dirs)
	dirs = slices.Compact(dirs)
	if err := syncAll(ctx, dirs); err != nil {
		return err
	}
	if err := inParallel(ctx, len(finals), func(i int) error { return os.Rename(hidden[i], finals[i]) }); err != nil {
		return err
	}
	return syncAll(ctx, dirs)
}

func syncAll(ctx context.Context, paths []string) error {
	return inParallel(ctx, len(paths), func(i int) error {
		f, err := os.Open(paths[i])
		if err != nil {
			return err
		}
		return errors.Join(f.Sync(), f.Close())
	})
}

// sieve is how far ahead to read for ghost sites that lie outside the window.
const sieve = 64 << 10

// A siteReader serves a block's sites from the window, and its halo from wherever that lies.
type siteReader struct {
	file          *os.File
	window, ahead cached
}

type cached struct {
	off   int64
	bytes []byte
}

func (c *cached) read(p []byte, off int64) bool {
	at := off - c.off
	if at < 0 || at+int64(len(p)) > int64(len(c.bytes)) {
		return false
	}
	copy(p, c.bytes[at:])
	return true
}

func (r *siteReader) fetch(v *layout.View, packed int64, p []byte) (err error) {
	v.Walk(packed, int64(len(p)), func(s layout.Stride) {
		for off := s.Off; off < s.End() && err == nil; off, p = off+s.Step, p[s.Len:] {
			switch run := p[:s.Len]; {
			case r.window.read(run, off) || r.ahead.read(run, off):
			case s.Step > sieve/4:
				err = readFull(r.file, run, off)
			default:
				n := min(sieve, s.End()-off)
				r.ahead = cached{off, slices.Grow(r.ahead.bytes[:0], sieve)[:n]}
				err = readFull(r.file, r.ahead.bytes, off)
				copy(run, r.ahead.bytes)
			}
		}
	})
	return err
}
