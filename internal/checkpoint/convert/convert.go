// Package convert turns block files into global files, and back, with no mount.
//
// Both ways, workers take the global file one window at a time, so it is read or written in large pieces
// and summed as it goes by. A window holds one contiguous range of each block that it touches.
//
// Every checkpoint is examined before any is written. Output has a hidden name until it is whole and synced.
package convert

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/checkpoint/check"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/glob"
)

// Options says what to convert.
type Options struct {
	From, To string
	Rules    *rules.Rules
	Only     string                  // a glob for the global files' names; empty for all
	State    string                  // where jobs kept their state, if not in their backing directory
	Progress func(done, total int64) // called from several goroutines; may be nil
	Log      zerolog.Logger

	window int64 // bytes in a window, where tests need small ones
}

// Result is one converted checkpoint.
type Result struct {
	File     string               `json:"file"` // relative to the directory that holds it
	Blocks   int64                `json:"blocks"`
	Bytes    int64                `json:"bytes"`
	Checksum description.Checksum `json:"scidac"`
}

// A conversion is a checkpoint that has been examined and found fit.
type conversion struct {
	name rules.Name
	run  func(context.Context, *windows) (description.Sums, error)
}

// convertAll returns the checkpoints that it finished, even with an error.
func (o Options) convertAll(ctx context.Context, all []conversion) ([]Result, error) {
	var done atomic.Int64
	var total int64
	for _, c := range all {
		total += c.name.Array.Payload()
	}
	var results []Result
	for _, c := range all {
		a := c.name.Array
		sum, err := c.run(ctx, newWindows(a, o.window, func(n int64) {
			if o.Progress != nil {
				o.Progress(done.Add(n), total)
			}
		}))
		if err != nil {
			return results, fmt.Errorf("%s: %w", c.name.File, err)
		}
		results = append(results, Result{File: c.name.File, Blocks: a.Ranks(), Bytes: a.FileSize(), Checksum: sum.Total()})
	}
	return results, nil
}

func (o Options) validate() error {
	if o.Rules == nil || len(o.Rules.Arrays) == 0 {
		return exit.Errorf(exit.Usage, "the rules have no [[array]], so there is nothing to convert")
	}
	if _, err := glob.Check(o.Only); err != nil {
		return exit.Errorf(exit.Usage, "--only: %w", err)
	}
	if info, err := os.Stat(o.From); err != nil {
		return exit.Errorf(exit.Usage, "%w", err)
	} else if !info.IsDir() {
		return exit.Errorf(exit.Usage, "%s is not a directory; give the directory that the rules' names are relative to", o.From)
	}
	if info, err := os.Stat(o.To); err == nil && !info.IsDir() {
		return exit.Errorf(exit.Usage, "%s is not a directory; the rules name the files that go in it", o.To)
	}
	for _, dir := range []string{o.From, o.To} {
		if check.InMount(dir) {
			return exit.Errorf(exit.Usage, "%s is in a lexfs mount, and convert works on the real files; run it before or after the job", dir)
		}
	}
	return nil
}

// suspects keeps a file that a job left damaged from passing into output that looks sound.
func (o Options) suspects(sources []string) []error {
	files, err := check.Suspects(sources, check.Options{State: o.State, Log: o.Log})
	if err != nil {
		return []error{err}
	}
	var problems []error
	for _, f := range files {
		problems = append(problems, fmt.Errorf("%s is %s: %s; if you know it to be whole, convert a copy", f.Path, f.Status, f.Reason))
	}
	return problems
}

func (o Options) wanted(file string) bool {
	return o.Only == "" || doublestar.MatchUnvalidated(path.Clean(o.Only), file)
}

// find lists the names under From that have the shape of one of the rules' patterns. It follows links, and
// enters only directories that could lead to a match.
func (o Options) find(pattern func(*rules.Array) rules.Pattern) ([]string, error) {
	var names []string
	seen := map[string]bool{}
	var descend func(dir string, elements []string) error
	descend = func(dir string, elements []string) error {
		entries, err := os.ReadDir(filepath.Join(o.From, dir))
		for _, entry := range entries {
			name := path.Join(dir, entry.Name())
			if !couldMatch(elements[0], entry.Name()) {
				continue
			}
			isDir := entry.IsDir()
			if entry.Type() == fs.ModeSymlink {
				info, err := os.Stat(filepath.Join(o.From, name))
				isDir = err == nil && info.IsDir()
			}
			if len(elements) > 1 && isDir {
				err = errors.Join(err, descend(name, elements[1:]))
			} else if len(elements) == 1 && !isDir && !seen[name] {
				names, seen[name] = append(names, name), true
			}
		}
		return err
	}
	for _, a := range o.Rules.Arrays {
		if err := descend(".", strings.Split(pattern(a).String(), "/")); err != nil {
			return nil, err
		}
	}
	return names, nil
}

func couldMatch(element, name string) bool {
	literal, _, open := strings.Cut(element, "{")
	return name == literal || open && strings.HasPrefix(name, literal) && !strings.HasPrefix(name, ".lexfs-")
}

func (o Options) nothingFound(key string, pattern func(*rules.Array) rules.Pattern) error {
	var patterns []string
	for _, a := range o.Rules.Arrays {
		patterns = append(patterns, fmt.Sprintf("%q", pattern(a)))
	}
	if o.Only != "" {
		patterns[len(patterns)-1] += fmt.Sprintf(" and --only %q", o.Only)
	}
	return exit.Errorf(exit.Usage, "no file in %s matches the rules' %s %s", o.From, key, strings.Join(patterns, ", "))
}

var errNothingWritten = errors.New("Nothing was written. Put that right, or choose other checkpoints with --only") //nolint:staticcheck // it is a line of its own

// refusal explains the first few problems. Its exit status is the first one's.
func refusal(problems []error) error {
	const shown = 20
	if len(problems) == 0 {
		return nil
	}
	if more := len(problems) - shown; more > 0 {
		problems = append(problems[:shown], fmt.Errorf("and %d more", more))
	}
	return errors.Join(append(problems, errNothingWritten)...)
}

// createHidden makes an empty file beside final, and any directories above it.
func createHidden(final string, mode fs.FileMode) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(final), 0o777); err != nil {
		return nil, err
	}
	return os.OpenFile(partial.Name("convert", final), os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm()|0o600)
}

// unchanged catches a source that a job was still writing.
func unchanged(name string, before fs.FileInfo) error {
	after, err := os.Stat(name)
	if err == nil && (!os.SameFile(before, after) || after.Size() != before.Size() || !after.ModTime().Equal(before.ModTime())) {
		return changed(name)
	}
	return err
}

func changed(name string) error {
	return fmt.Errorf("%s changed while it was being read; convert it once nothing writes to it", name)
}
