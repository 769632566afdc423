package checkpoint

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/shuffle"
)

// Block is an open block name: one rank's block, or a shared file of all of them. It is safe for
// concurrent use.
type Block struct {
	mount   *Mount
	id      uint64
	path    string
	name    rules.Name
	target  home.Target
	flags   int
	mode    uint32
	caller  process.Caller // who opened it
	holders *holders       // nil unless it is open for writing
	reader  reader

	end atomic.Int64 // past the last byte written, until it is handed in

	mu     sync.Mutex
	shares map[int64]*share // by rank
	hidden map[string]*shuffle.Handle
	ending home.Ending // how its shares end if no further close comes
	killed bool        // a holder was killed, and nobody has written since
	err    error
	// The rest is for the bytes on their way (write.go).
	current      *share // the one that summer is for
	summer       *description.Summer
	store, unsum geometry.Sink
}

// Open opens a block name for a thread, with the flags of open(2). Nothing is begun by merely opening a name
// that exists.
func (m *Mount) Open(path string, flags int, mode, thread uint32) (*Block, error) {
	name, ok := m.config.Rules.Match(path)
	if !ok {
		return nil, unix.EINVAL
	}
	b := &Block{mount: m, id: m.handles.Add(1), path: path, name: name, target: m.target(name), flags: flags, mode: mode,
		caller: m.config.Processes.Describe(thread), ending: home.Killed}
	b.reader.block = b
	if flags&unix.O_ACCMODE != unix.O_RDONLY {
		b.prepare()
		b.holders = m.hold(path, b.caller.ID().Pid)
		m.mu.Lock()
		m.writers[b.target.Key] = append(m.writers[b.target.Key], b)
		m.mu.Unlock()
	}
	if err := b.open(); err != nil {
		return nil, cmp.Or(err, b.Release())
	}
	return b, nil
}

func (b *Block) open() error {
	create, exclusive := b.flags&unix.O_CREAT != 0, b.flags&unix.O_EXCL != 0
	truncate := b.holders != nil && b.flags&unix.O_TRUNC != 0
	var err error
	switch real := b.mount.knownReal(b.path).Path != ""; {
	case create && exclusive && real:
		return unix.EEXIST
	case create && !real && (exclusive || !truncate):
		err = b.resize(home.RegisterRequest{Create: true, Exclusive: exclusive, Truncate: truncate})
	case truncate:
		err = b.resize(home.RegisterRequest{Truncate: true})
	}
	if err != nil || b.holders != nil {
		return err
	}
	// A reader that has created the name is not going to write to it.
	if err := b.signOff(home.Closed); err != nil {
		return err
	}
	return b.mount.explain(b.path, b.reader.open())
}

// Truncate sets the size. Bytes that it cuts off must be written again, and bytes that it adds do not count
// as written.
func (b *Block) Truncate(size int64) error {
	return b.resize(home.RegisterRequest{Truncate: true, Size: size})
}

// Stat is fstat(2).
func (b *Block) Stat() (unix.Stat_t, error) {
	b.mu.Lock()
	if s := b.shares[b.target.Rank]; s != nil && s.state == active {
		defer b.mu.Unlock()
		return attributes(b.name, home.LookReply{Size: max(s.size, b.end.Load()), Mode: s.mode, Mtime: time.Now().UnixNano()}), nil
	}
	b.mu.Unlock()
	if st, ok := b.reader.stat(); ok {
		return st, nil
	}
	st, err := b.mount.Stat(b.path)
	if errors.Is(err, unix.ENOENT) {
		st, err = attributes(b.name, home.LookReply{Mode: 0o600}), nil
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
	now, err := askHome(b.mount, methodLook, home.LookRequest{Target: b.target})
	if err != nil || now.Hidden == "" {
		return err
	}
	if err = b.mount.config.Node.SyncPath(now.Hidden); errors.Is(err, unix.ENOENT) {
		_, err = askHome(b.mount, methodAwaitFile, b.target) // it is being published
	}
	return err
}

// WrittenBy is told before a thread changes the block, unless that thread was the last to.
func (b *Block) WrittenBy(thread uint32) {
	if b.holders != nil {
		b.mount.addHolder(b.holders, thread)
	}
}

// Close is each close(2) of a descriptor. Only the last by the processes that opened or wrote the file finishes
// its block, and publishes the checkpoint if that completes it. If one of them is being killed, the block may
// not be final.
func (b *Block) Close(thread uint32, killed bool) error {
	readErr := b.reader.report()
	if b.holders == nil {
		return readErr
	}
	holder, last := b.mount.closing(b.holders, thread)
	if !holder {
		return readErr
	}
	b.mu.Lock()
	if b.killed = b.killed || killed; b.killed {
		b.ending = home.Killed
	} else {
		b.ending = home.Closed
	}
	ending, err := b.ending, b.err
	b.mu.Unlock()
	if last || killed {
		err = b.signOff(ending)
	}
	return cmp.Or(err, readErr)
}

// Release ends the handle.
func (b *Block) Release() error {
	m := b.mount
	b.mu.Lock()
	err := b.handIn(home.AllRanks, b.ending)
	for _, file := range b.hidden {
		err = errors.Join(err, file.Release())
	}
	b.hidden = nil
	b.mu.Unlock()

	if b.holders != nil {
		m.unhold(b.holders)
		m.mu.Lock()
		remove(m.writers, b.target.Key, b)
		m.mu.Unlock()
	}
	return errors.Join(err, b.reader.report(), b.reader.release())
}
