// Package previous keeps the last whole copy of the files that keep_previous names, as NAME.prev.
//
// A name's home, picked by a hash of the name, does the keeping, one request at a time. Ranks that all empty
// the file therefore keep it once: each of them waits for the first, and then finds nothing to keep.
//
// The cheap way moves no bytes. The file gets NAME.prev as a second name, and an empty file takes NAME, which
// is never absent. It is used when nobody has the file open. Somebody may open it just then, so every open
// is followed by a question to the home, and is made again if it got the old file. Otherwise the file is copied.
package previous

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

var (
	methodKeep   = wire.NewMethod[keepRequest, wire.None]("previous.keep")
	methodOpened = wire.NewMethod[openRequest, opened]("previous.opened")
	methodWrote  = wire.NewMethod[written, wire.None]("previous.wrote")
)

// staleFor is how long a backing filesystem's client may take to see that a name has a new file.
const staleFor = 90 * time.Second

// Config is what Files works with.
type Config struct {
	Rules   *rules.Rules // may be nil
	Node    *shuffle.Node
	Wire    *wire.Endpoint
	Backing *backing.Dir
	Job     string
	Log     zerolog.Logger
}

// Files is one node's way to the files that keep_previous names. A node's ranks share its messages.
type Files struct {
	Config
	home *home

	keeps   coalesce.Group[keepRequest, wire.None]
	opens   coalesce.Group[openRequest, opened]
	reports coalesce.Group[version, wire.None]

	mu         sync.Mutex
	unreported map[version]written
}

// New registers the home's handlers, so it must be called before the endpoint has peers.
func New(c Config) *Files {
	f := &Files{Config: c, home: &home{Config: c, names: map[string]*name{}}, unreported: map[version]written{}}
	methodKeep.Serve(c.Wire, f.home.keep)
	methodOpened.Serve(c.Wire, f.home.opened)
	methodWrote.Serve(c.Wire, f.home.wrote)
	return f
}

// An Action is what is about to happen to a file.
type Action uint8

// The actions before which a file is kept.
const (
	Empty     Action = iota // by its name
	EmptyOpen               // through a descriptor, so the name must keep its inode
	Remove                  // or replace by a rename
)

type keepRequest struct {
	Path   string
	Action Action
}

// Before keeps a file if the rules name it and it is whole. After an error, which fails the job, the caller
// must leave the file alone.
func (f *Files) Before(a Action, path string) error {
	if !f.Rules.KeepsPrevious(path) {
		return nil
	}
	r := keepRequest{path, a}
	_, err := f.keeps.Do(r, func() (wire.None, error) { return methodKeep.Call(f.Wire, f.Wire.Home(path, 0), r) })
	return f.reportUnkept(path, err)
}

func (c *Config) reportUnkept(path string, err error) error {
	if err != nil {
		c.Node.Report(path, fmt.Errorf("it could not be kept as %s, so it was left as it is: %w", path+rules.PreviousSuffix, err))
	}
	return err
}

type openRequest struct {
	Path    string
	Writing uint64 // the inode that was opened, if the opener may change it
}

// opened is the home's word on a name, once no keeping is under way.
type opened struct {
	Kept    uint64 // the inode that has lost the name, or 0
	Emptied uint64 // how often the file has been emptied or removed
	Old     int64  // how much of it holds an earlier dump
}

// Open is shuffle.Node.Open. It also returns a WriteCounter, if the rules name the file.
func (f *Files) Open(path string, flags int, mode uint32, options shuffle.OpenOptions) (*shuffle.Handle, *WriteCounter, error) {
	if !f.Rules.KeepsPrevious(path) {
		h, err := f.Node.Open(path, flags, mode, options)
		return h, nil, err
	}
	h, o, err := f.openCurrent(path, flags, mode, options)
	if err == nil && flags&unix.O_TRUNC != 0 {
		defer h.Release() //nolint:errcheck // it wrote nothing, and only keeps the name from changing hands
		h, err = f.Node.Open(path, flags&^unix.O_EXCL, mode, options)
		o.Old = 0
	}
	return h, &WriteCounter{files: f, version: version{path, o.Emptied}, old: o.Old}, err
}

// openCurrent leaves out O_TRUNC, since what it opens at first may be the kept copy.
func (f *Files) openCurrent(path string, flags int, mode uint32, options shuffle.OpenOptions) (*shuffle.Handle, opened, error) {
	for began := time.Now(); ; time.Sleep(time.Since(began) / 4) {
		h, err := f.Node.Open(path, flags&^unix.O_TRUNC, mode, options)
		if err != nil {
			return nil, opened{}, err
		}
		r := openRequest{Path: path}
		if flags&(unix.O_ACCMODE|unix.O_TRUNC) != unix.O_RDONLY {
			r.Writing = h.Ino()
		}
		o, err := f.opens.Do(r, func() (opened, error) { return methodOpened.Call(f.Wire, f.Wire.Home(path, 0), r) })
		if err == nil && (o.Kept != h.Ino() || flags&unix.O_EXCL != 0) {
			return h, o, nil
		}
		if err = cmp.Or(err, h.Release()); err != nil || time.Since(began) > staleFor {
			return nil, o, cmp.Or(err, error(unix.ESTALE))
		}
	}
}

// A WriteCounter counts what one open file writes, so that the job can warn of a file that is rewritten in place.
// The methods of a nil WriteCounter do nothing.
type WriteCounter struct {
	files        *Files
	version      version
	old          int64
	all, inPlace atomic.Int64
}

// version is a name between one emptying and the next.
type version struct {
	Path    string
	Emptied uint64
}

type written struct {
	Version      version
	All, InPlace int64
}

// Wrote counts n bytes at a packed offset of a view.
func (c *WriteCounter) Wrote(v *layout.View, off, n int64) {
	if c != nil {
		c.all.Add(n)
		c.inPlace.Add(max(min(v.Below(c.old)-off, n), 0))
	}
}

// Appended counts n bytes at the end of the file.
func (c *WriteCounter) Appended(n int64) {
	if c != nil {
		c.all.Add(n)
	}
}

// Report hands the counts to the name's home.
func (c *WriteCounter) Report() {
	if c == nil || c.all.Load() == 0 {
		return
	}
	f := c.files
	f.mu.Lock()
	w := f.unreported[c.version]
	f.unreported[c.version] = written{c.version, w.All + c.all.Swap(0), w.InPlace + c.inPlace.Swap(0)}
	f.mu.Unlock()
	_, _ = f.reports.Do(c.version, func() (wire.None, error) { // an error costs only the warning
		f.mu.Lock()
		w, due := f.unreported[c.version]
		delete(f.unreported, c.version)
		f.mu.Unlock()
		if !due {
			return wire.None{}, nil
		}
		return methodWrote.Call(f.Wire, f.Wire.Home(w.Version.Path, 0), w)
	})
}

// Warnings returns what this node has warned of as a home.
func (f *Files) Warnings() []string {
	f.home.mu.Lock()
	defer f.home.mu.Unlock()
	return f.home.warnings[:len(f.home.warnings):len(f.home.warnings)]
}
