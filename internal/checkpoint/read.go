package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// A reader finds a block's bytes in one of three places. It keeps to a real file or a published one, as
// a descriptor keeps to a file that was replaced, until its own handle writes. An unpublished block may
// change, so the home is asked for each read.
type reader struct {
	block *Block
	stale atomic.Bool
	// anyGhosts lets ghost sites be read before the neighbours have written them.
	anyGhosts bool

	mu      sync.Mutex
	rank    int64
	shape   *geometry.Block // nil until the first look
	draft   bool            // shape is for a hidden file
	found   home.LookReply
	real    bool
	file    *shuffle.Handle
	reading reading
	source  string // the name by which file was opened
}

// ReadAt is short, with a nil error, only at the end of the file.
func (b *Block) ReadAt(p []byte, off int64) (int, error) {
	r := &b.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	done := 0
	for done < len(p) {
		n, err := r.read(p[done:], off+int64(done))
		if err != nil {
			return 0, b.mount.explain(b.path, err)
		}
		if n == 0 {
			break
		}
		done += n
	}
	return done, nil
}

// open refuses at once what no read could get.
func (r *reader) open() error {
	b := r.block
	// Of a shared file, the first block stands for all.
	return r.find(home.LookRequest{Target: home.Target{Key: b.target.Key, Rank: max(b.target.Rank, 0)}, Read: true})
}

func (r *reader) stat() (unix.Stat_t, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.stale.Load():
	case r.real:
		st, err := r.file.Stat()
		return st, err == nil
	case r.found.Published && r.block.target.Rank != home.AllRanks:
		return attributes(r.block.name, r.found), true
	}
	return unix.Stat_t{}, false
}

// read reads from one block.
func (r *reader) read(p []byte, off int64) (int, error) {
	a, t, start := r.block.name.Array, r.block.target, int64(0)
	if t.Rank == home.AllRanks {
		t.Rank = min(a.Locate(off), a.Ranks()-1)
		start = a.Start(t.Rank)
	}
	fixed := r.real || r.found.Published && r.shape != nil && (r.rank == t.Rank || off >= a.NameSize(t.Rank))
	if r.stale.Swap(false) || !fixed || !r.real && off >= r.found.Size && r.found.Size < a.NameSize(t.Rank) {
		if err := r.find(home.LookRequest{Target: t, Read: true, Off: off - start, N: int64(len(p))}); err != nil {
			return 0, err
		}
	}
	if r.real {
		return r.file.Read(layout.Identity, off, p)
	}
	if off >= r.found.Size {
		return 0, nil
	}
	p, off = p[:min(int64(len(p)), r.found.Size-off)], off-start
	if rest := r.shape.Size() - off; rest > 0 {
		p = p[:min(int64(len(p)), rest)]
	}
	switch {
	case r.found.Published:
		n, err := r.shape.Read(off, p, r.found.Prefix, r.fetch)
		if err != nil {
			return 0, err
		}
		return n, r.sum(p[:n], off)
	case r.found.Hidden == "":
		clear(p)
		return len(p), nil
	}
	return r.readUnpublished(p[:min(int64(len(p)), r.found.Known-off)], off)
}

func (r *reader) fetch(v *layout.View, packed int64, p []byte) error {
	n, err := r.file.Read(v, packed, p)
	if err == nil && n < len(p) {
		err = fmt.Errorf("%s was cut short while its blocks were being read", r.source)
	}
	return err
}

// sparse reads a hidden file, which has zeros past its end.
func sparse(file *shuffle.Handle) geometry.Transfer {
	return func(v *layout.View, packed int64, p []byte) error {
		n, err := file.Read(v, packed, p)
		clear(p[n:])
		return err
	}
}

// readUnpublished gives zeros for what has not been written, as a file with holes does.
func (r *reader) readUnpublished(p []byte, off int64) (int, error) {
	for _, s := range r.found.Covered {
		if !r.anyGhosts && r.shape.Ghosts(s[0], s[1]-s[0]) {
			return 0, fmt.Errorf("its ghost sites come from other ranks' blocks, so they cannot be read until %s is complete: %w",
				r.block.name.File, unix.ENODATA)
		}
	}
	if _, err := r.shape.Read(off, p, r.found.Prefix, sparse(r.file)); err != nil {
		return 0, err
	}
	for _, hole := range r.found.Covered.Gaps(off, off+int64(len(p))) {
		clear(p[hole[0]-off : hole[1]-off])
	}
	return len(p), nil
}

var errMoved = errors.New("this node does not see the file that the checkpoint's home does")

// find looks for the block and opens the file that holds it. Publishing may come between the two, and a
// node's cache of the backing directory may lag.
func (r *reader) find(request home.LookRequest) error {
	for pause := time.Millisecond; ; pause *= 2 {
		err := r.findOnce(request)
		if err != nil {
			r.found, r.real = home.LookReply{}, false
		}
		if !errors.Is(err, errMoved) || pause > 4*time.Second {
			return err
		}
		time.Sleep(pause)
	}
}

func (r *reader) findOnce(request home.LookRequest) (err error) {
	b, m := r.block, r.block.mount
	if r.found, r.real = (home.LookReply{}), false; b.name.Err == nil {
		request.Launch = b.launch()
		if r.found, err = m.look(request, true); err != nil {
			return err
		}
		shape := b.name.Array.Block
		if r.found.Hidden != "" {
			shape = b.name.Array.Draft
		}
		if r.shape == nil || r.rank != request.Rank || r.draft != (r.found.Hidden != "") {
			if r.shape, err = shape(request.Rank); err != nil {
				return err
			}
		}
		r.rank, r.draft = request.Rank, r.found.Hidden != ""
	}
	if r.found.Hidden != "" {
		return r.use(r.found.Hidden, 0)
	}
	_, real, err := m.real(b.path)
	switch {
	case err != nil:
		return err
	case real && r.found.Published:
		return r.refuse(fmt.Errorf("both %s and %s exist, and either may be the one to restart from; remove one of them: %w", b.path, b.name.File, unix.EEXIST))
	case r.found.Published:
		return r.use(b.name.File, r.found.Ino)
	case r.found.Exists:
		return nil
	case real:
		r.real = true
		return r.use(b.path, 0)
	case r.found.Foreign:
		return fmt.Errorf("another launch left %s unfinished, and there is no older dump to restart from: %w", b.name.File, unix.ENODATA)
	}
	return unix.ENOENT
}

// use opens a file, unless it is open already. A published one must have the inode that the home checked.
func (r *reader) use(source string, ino uint64) (err error) {
	if r.file != nil && r.source == source && (ino == 0 || r.file.Ino() == ino) {
		return nil
	}
	if err := r.close(); err != nil {
		return err
	}
	c, o := r.block.mount.config, shuffle.OpenOptions{}
	if c.RowsPlacement && !r.real {
		o.Rows = r.block.name.Array.Rows()
	}
	r.source = source
	r.file, err = c.Node.Open(source, unix.O_RDONLY, 0, o)
	if errors.Is(err, unix.ENOENT) || err == nil && ino != 0 && r.file.Ino() != ino {
		return cmp.Or(r.close(), fmt.Errorf("%s: %w", source, errMoved))
	}
	return err
}

func (r *reader) close() (err error) {
	if r.file != nil {
		err, r.file = r.file.Release(), nil
	}
	return err
}

func (r *reader) release() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.close()
}
