package shuffle

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

// handleState is how far a handle has got with writing.
type handleState int

const (
	unwritten handleState = iota
	unclosed              // it wrote since its last close or sync
	written               // it wrote, and has closed or synced since
)

// Handle is one open of a file. It is safe for concurrent use until Release.
type Handle struct {
	file           *file
	id             uint32
	reads, writes  bool
	blocks, synced bool
	released       atomic.Bool
	out            outbox
	ahead          readAhead
	// closing is held by a close or a sync, so that a second one does not return before the first's work is done.
	closing sync.Mutex

	// These are guarded by file.mu.
	state      handleState
	changed    bool // it has written or resized the file since its last close
	justClosed bool // its last call was a close, so its release may be on the way
	finished   bool // it is not among the file's writers any more
	calls      int  // writes in progress
	lastWrite  time.Time
	pause      time.Duration // the longest from the end of one unclosed write to the end of the next
}

func (h *Handle) newTransfer() *transfer.Transfer { return h.file.route.Begin(h.id) }

// Ino returns the backing file's inode number.
func (h *Handle) Ino() uint64 { return h.file.Info().Ino }

// Inode reaches the backing file's attributes.
func (h *Handle) Inode() backing.Inode {
	h.file.exposed.Store(true)
	return h.file.storage.Either().Inode()
}

// Size returns the size of the file, with every write that has returned on any node.
func (h *Handle) Size() (int64, error) {
	f := h.file
	f.gate.RLock()
	defer f.gate.RUnlock()
	_, err := f.refreshSize()
	return f.size.Load(), err
}

// refreshSize brings f.size up to date. It returns the time of the last write if some are not stored.
func (f *file) refreshSize() (modified int64, err error) {
	if i := f.Info(); i.Quiet && i.Stored || f.Err() != nil {
		return 0, nil
	}
	reply, err := f.sizes.Do(none{}, func() (proto.SizeReply, error) { return askHome(f, proto.Size, none{}) })
	if err != nil {
		return 0, err
	}
	if f.learn(reply.Info); reply.Info.Stored {
		return 0, nil
	}
	return reply.Modified, nil
}

// Stat is fstat(2), with the current size.
func (h *Handle) Stat() (unix.Stat_t, error) {
	f := h.file
	f.gate.RLock()
	defer f.gate.RUnlock()
	modified, err := f.refreshSize()
	if err != nil {
		return unix.Stat_t{}, err
	}
	return f.node.StatOpen(f.storage.Either(), f.Info(), f.size.Load(), modified)
}

// Truncate is ftruncate(2).
func (h *Handle) Truncate(size int64) error {
	if !h.writes || size < 0 {
		return unix.EINVAL
	}
	return h.reshape(proto.Change{Kind: proto.ChangeSize, Size: size})
}

func (h *Handle) reshape(c proto.Change) error {
	f := h.file
	if err := errors.Join(f.Err(), f.node.refuseWrites(h.blocks)); err != nil {
		return f.refused(err)
	}
	h.resume()
	f.mu.Lock()
	h.changed = true
	f.mu.Unlock()
	_, err := f.changes.Do(c, func() (none, error) { return askHome(f, proto.Reshape, c) })
	if proto.LosesData(err) {
		return f.refused(f.failAndWait(err))
	}
	return err
}

// Allocate is fallocate(2).
func (h *Handle) Allocate(mode uint32, off, n int64) error {
	if !h.writes {
		return unix.EBADF
	}
	if mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
		return h.reshape(proto.Change{Kind: proto.ChangeRange, Mode: mode, Off: off, Size: n})
	}
	// Allocating changes no byte and never shrinks the file, so other nodes can go on.
	if err := h.beginWrite(); err != nil {
		return err
	}
	defer h.endWrite()
	f := h.file
	_, writer := f.storage.Get()
	if err := writer.Allocate(mode, off, n); proto.LosesData(err) {
		return f.failAndWait(err)
	} else if err != nil || mode != 0 {
		return err
	}
	parallel.Raise(&f.size, off+n)
	f.storage.Changed()
	f.route.NoteWrittenTo(f.node.cfg.Node)
	return nil
}

// Interrupt records that the handle's writer was killed.
func (h *Handle) Interrupt() { _ = h.file.interrupt(true) } // an error has failed the file instead

func (f *file) interrupt(stopped bool) error {
	if _, err := askHome(f, proto.Interrupt, stopped); err != nil && !errors.Is(err, unix.EIDRM) {
		return f.failAndWait(err)
	}
	return nil
}
