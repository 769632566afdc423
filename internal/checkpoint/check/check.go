// Package check says whether files can be trusted, from their descriptions and from what jobs recorded.
//
// It works in two steps. A survey looks at names, records and descriptions. It needs the hidden names, so
// for a path inside a live mount that mount's daemon makes it. Then each described file is read and summed.
package check

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
)

// Status is the verdict on a file.
type Status string

// The verdicts.
const (
	Complete    Status = "complete"    // its checksum matches
	Unverified  Status = "unverified"  // nothing is recorded
	Incomplete  Status = "incomplete"  // in flight in a live or dead job
	Interrupted Status = "interrupted" // its writer was cut short
	Corrupt     Status = "corrupt"     // it is not what its description says
	Unreadable  Status = "unreadable"  // this user, or this lexfs, cannot tell
)

// Good reports whether nothing speaks against the file.
func (s Status) Good() bool { return s == Complete || s == Unverified }

// File is the verdict on one file.
type File struct {
	Path     string                `json:"path"`
	Status   Status                `json:"status"`
	Reason   string                `json:"reason,omitempty"`
	Bytes    int64                 `json:"bytes"`
	Modified time.Time             `json:"modified,omitzero"`
	Checksum *description.Checksum `json:"scidac,omitempty"` // of the bytes that are there
	Values   map[string]string     `json:"values,omitzero"`  // of the placeholders in its name
}

// Options says where to look for records.
type Options struct {
	State string // where jobs kept their state, if not in their backing directory
	// Ask has the daemon of a live mount call Answer. Without it, a path in a mount is an error.
	Ask      func(mountpoint string, request []byte) ([]byte, error)
	Progress func(done, total int64) // called from several goroutines; may be nil
	Log      zerolog.Logger
}

// filesAtOnce keeps a directory of small files moving. A large file has several readers of its own.
const filesAtOnce = 4

// Paths checks files, and every regular file under directories, and returns them in the order of their paths.
func Paths(paths []string, o Options) ([]File, error) {
	c, err := newChecker(o)
	if err != nil {
		return nil, err
	}
	found, missing, err := c.find(paths)
	if err != nil {
		return nil, err
	}
	if len(missing) > 0 {
		if _, err := os.Stat(missing[0]); err == nil {
			return nil, exit.Errorf(exit.Usage, "%s is not a regular file or a directory; for a block name, check the checkpoint's file", missing[0])
		}
		return nil, exit.Errorf(exit.Usage, "%s does not exist", missing[0])
	}
	if len(found) == 0 {
		o.Log.Warn().Strs("paths", paths).Msg("there are no files to check")
	}
	return c.concludeAll(found)
}

func (c *checker) concludeAll(found []finding) ([]File, error) {
	meter := meter{report: c.Progress}
	for _, f := range found {
		meter.total += f.payload()
	}
	files := make([]File, len(found))
	var readers errgroup.Group
	readers.SetLimit(filesAtOnce)
	for i, f := range found {
		readers.Go(func() (err error) {
			files[i], err = c.conclude(f, &meter)
			return err
		})
	}
	err := readers.Wait()
	return slices.DeleteFunc(files, func(f File) bool { return f.Status == "" }), err
}

// Suspects returns those of the files that a job has recorded as incomplete or interrupted. It reads none.
func Suspects(paths []string, o Options) (suspects []File, err error) {
	c, err := newChecker(o)
	if err != nil {
		return nil, err
	}
	found, _, err := c.find(paths)
	for _, f := range found {
		if f.File.Status == Incomplete || f.File.Status == Interrupted {
			suspects = append(suspects, f.File)
		}
	}
	return suspects, err
}

// InMount reports whether a path, which need not exist yet, lies in a lexfs mount.
func InMount(path string) bool {
	resolved, err := resolve(path)
	if gone(err) && filepath.Dir(path) != path {
		return InMount(filepath.Dir(path))
	} else if err != nil {
		return false
	}
	_, mounted := readMounts().holding(resolved)
	return mounted
}

// conclude finishes the verdict on a file, which is empty if the file has gone. A live job may replace a file
// while it is read, so a mismatch counts only if a second look finds the same file and description.
func (c *checker) conclude(f finding, m *meter) (File, error) {
	for range 4 {
		verdict := f.verify(m)
		if verdict.Status != Corrupt && verdict.Status != Unreadable || f.Unseen {
			return verdict, nil
		}
		again, _, err := c.find([]string{f.File.Path})
		if err != nil || len(again) == 0 {
			return File{}, err
		}
		if f.same(again[0]) {
			return verdict, nil
		}
		f = again[0]
	}
	return f.File.judged(Incomplete, "it keeps changing while it is read"), nil
}

func (f File) judged(status Status, format string, args ...any) File {
	f.Status, f.Reason = status, fmt.Sprintf(format, args...)
	return f
}

func (f finding) same(g finding) bool {
	return f.Inode == g.Inode && f.File.Modified.Equal(g.File.Modified) && f.File.Bytes == g.File.Bytes &&
		f.File.Status == g.File.Status && (f.Described == nil) == (g.Described == nil) &&
		(f.Described == nil || f.Described.Checksum == g.Described.Checksum)
}

func (f finding) payload() int64 {
	if f.Described == nil {
		return 0
	}
	return f.Described.Payload()
}

func (f finding) verify(m *meter) File {
	if f.Described == nil {
		return f.File
	}
	file, err := os.Open(f.File.Path)
	if err != nil {
		return f.File.judged(Unreadable, "%v", err)
	}
	defer file.Close()
	sums, err := description.SumParts(metered{file, m}, f.Described)
	if err != nil {
		return f.File.judged(Corrupt, "it cannot be read to its end: %v", err)
	}
	f.File.Checksum = new(sums.Total())
	if err := cmp.Or(f.Described.CheckSums(sums), f.Described.CheckHeader(file)); err != nil {
		return f.File.judged(Corrupt, "%v", err)
	}
	f.File.Status = Complete
	return f.File
}

// Err gives the exit status for a list of verdicts.
func Err(files []File) error {
	var bad, unreadable int
	for _, f := range files {
		if f.Status == Unreadable {
			unreadable++
		} else if !f.Status.Good() {
			bad++
		}
	}
	switch {
	case bad > 0:
		return exit.Errorf(exit.Data, "%d of %d files cannot be trusted; --latest finds the newest that can", bad, len(files))
	case unreadable > 0:
		return exit.Errorf(exit.Unable, "%d of %d files could not be checked", unreadable, len(files))
	}
	return nil
}

type meter struct {
	report func(done, total int64)
	total  int64
	done   atomic.Int64
}

type metered struct {
	io.ReaderAt
	*meter
}

func (r metered) ReadAt(p []byte, off int64) (int, error) {
	n, err := r.ReaderAt.ReadAt(p, off)
	if r.report != nil {
		r.report(min(r.done.Add(int64(n)), r.total), r.total)
	}
	return n, err
}

func gone(err error) bool { return errors.Is(err, fs.ErrNotExist) }

// newer orders by time, and within one tick of the clock by name, with ckpt.10 after ckpt.9 and a
// file after its kept copy.
func newer(a, b finding) int {
	x, y := a.File, b.File
	p, q := strings.TrimSuffix(x.Path, rules.PreviousSuffix), strings.TrimSuffix(y.Path, rules.PreviousSuffix)
	return -cmp.Or(x.Modified.Compare(y.Modified), cmp.Compare(len(p), len(q)), strings.Compare(p, q), cmp.Compare(len(y.Path), len(x.Path)))
}
