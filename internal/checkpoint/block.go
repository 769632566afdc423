package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/shuffle"
)

// Block is an open block name: one rank's block, or a shared file of all of them. It is safe for
// concurrent use.
type Block struct {
	mount  *Mount
	path   string
	name   rules.Name
	target target
	flags  int
	writer writer
	reader reader

	end atomic.Int64 // past the last byte written, until it is handed in

	mu      sync.Mutex
	parts   map[int64]*part // by rank
	current *part           // the one that sum is for
	sum     *description.Accumulator
	store   geometry.Sink
	unsum   geometry.Sink
	hidden  map[string]*shuffle.Handle
	err     error
}

// Open opens a block name with the flags of open(2). Nothing is begun by merely opening a name that exists.
func (m *Mount) Open(path string, flags int, mode uint32) (*Block, error) {
	name, ok := m.config.Rules.Match(path)
	if !ok {
		return nil, unix.EINVAL
	}
	b := &Block{mount: m, path: path, name: name, target: m.target(name), flags: flags,
		writer: writer{Handle: m.handles.Add(1), Mode: mode, Digits: name.Digits}}
	b.reader.block = b
	if b.writable() {
		b.prepare()
		m.mu.Lock()
		m.writers[b.target.Key] = append(m.writers[b.target.Key], b)
		m.mu.Unlock()
	}
	if err := b.open(); err != nil {
		return nil, m.explain(path, cmp.Or(err, b.Release()))
	}
	return b, nil
}

func (b *Block) writable() bool { return b.flags&unix.O_ACCMODE != unix.O_RDONLY }

func (b *Block) open() error {
	if b.flags&unix.O_CREAT != 0 {
		_, real, err := b.mount.real(b.path)
		exclusive := b.flags&unix.O_EXCL != 0
		switch {
		case err != nil:
			return err
		case real && exclusive:
			return unix.EEXIST
		case !real && (exclusive || b.flags&unix.O_TRUNC == 0):
			if err := b.resize(resizeRequest{Exclusive: exclusive}); err != nil {
				return err
			}
		}
	}
	if !b.writable() {
		return b.reader.open()
	}
	if b.flags&unix.O_TRUNC != 0 {
		return b.resize(resizeRequest{Truncate: true})
	}
	return nil
}

// Truncate sets the size. Bytes that it cuts off must be written again, and bytes that it adds do not count
// as written.
func (b *Block) Truncate(size int64) error {
	return b.mount.explain(b.path, b.resize(resizeRequest{Truncate: true, Size: size}))
}

func (b *Block) resize(r resizeRequest) error {
	if b.name.Err != nil {
		return b.refuse()
	}
	if r.Truncate && (b.target.Rank != allRanks || r.Size < blockFileSize(b.name.Array, 0)) {
		if _, err := b.mount.look(lookRequest{target: b.target, Writers: true}, true); err != nil {
			return err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.handIn(allRanks, paused); err != nil {
		return err
	}
	r.target, r.Writer = b.target, b.writer
	if p := b.parts[b.target.Rank]; p != nil {
		r.Writer.Ticket = p.ticket
	}
	reply, err := askHome(b.mount, methodResize, r)
	switch {
	case err != nil:
		return b.lose(err)
	case reply.Exists:
		return unix.EEXIST
	}
	b.reader.stale.Store(true)
	if reply.Ticket == 0 {
		return nil
	}
	p, err := b.part(b.target.Rank)
	if err == nil {
		p.ticket, p.open = reply.Ticket, true
	}
	return err
}

// refuse fails the job for a write to a name outside the grid, whose data would be in no checkpoint.
func (b *Block) refuse() error {
	err := fmt.Errorf("%w: %w", b.name.Err, unix.EINVAL)
	b.mount.config.Node.Report(b.path, err)
	return err
}

// lose fails the job for data that no generation took, since applications ignore such errors.
func (b *Block) lose(err error) error {
	b.mount.config.Node.Report(b.name.File, fmt.Errorf("%s cannot be written: %s", b.path, err.Error()))
	return err
}

// Stat is fstat(2).
func (b *Block) Stat() (unix.Stat_t, error) {
	b.mu.Lock()
	if p := b.parts[b.target.Rank]; p != nil && p.active {
		defer b.mu.Unlock()
		return b.mount.attributes(b.name, lookReply{Size: max(p.size, b.end.Load()), Mode: p.mode, Mtime: time.Now().UnixNano()}), nil
	}
	b.mu.Unlock()
	if st, ok := b.reader.stat(); ok {
		return st, nil
	}
	st, err := b.mount.Stat(b.path)
	if errors.Is(err, unix.ENOENT) {
		st, err = b.mount.attributes(b.name, lookReply{Mode: 0o600}), nil
		st.Nlink = 0
	}
	return st, err
}

// Sync makes what was written to the block durable, in the hidden file until it is published.
func (b *Block) Sync() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.hidden) == 0 && b.err == nil && b.name.Err == nil {
		return b.syncOthers()
	}
	for _, file := range b.hidden {
		if err := file.Sync(); err != nil && b.err == nil {
			b.err = err
		}
	}
	return b.err
}

// syncOthers is for a handle that was opened only to sync what an earlier one wrote.
func (b *Block) syncOthers() error {
	now, err := askHome(b.mount, methodLook, lookRequest{target: b.target})
	if err != nil || now.Hidden == "" {
		return err
	}
	if err = b.mount.config.Node.SyncPath(now.Hidden); errors.Is(err, unix.ENOENT) {
		_, err = askHome(b.mount, methodSettle, b.target) // it is being published
	}
	return err
}

// Flush is each close. The one that completes a checkpoint publishes it.
func (b *Block) Flush() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.mount.explain(b.path, b.handIn(allRanks, closed))
}

// Interrupt takes the place of Flush for a process that is being killed, whose block may not be final.
func (b *Block) Interrupt() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.handIn(allRanks, paused)
}

// pause hands in for another handle's sake. An error sticks to this one.
func (b *Block) pause(rank int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	_ = b.handIn(rank, paused)
}

// Release ends the handle.
func (b *Block) Release() error {
	m := b.mount
	b.mu.Lock()
	err := b.handIn(allRanks, abandoned)
	for _, file := range b.hidden {
		err = errors.Join(err, file.Release())
	}
	b.hidden = nil
	b.mu.Unlock()

	m.mu.Lock()
	k := b.target.Key
	if m.writers[k] = slices.DeleteFunc(m.writers[k], func(o *Block) bool { return o == b }); len(m.writers[k]) == 0 {
		delete(m.writers, k)
	}
	m.mu.Unlock()
	return errors.Join(err, b.reader.release())
}
