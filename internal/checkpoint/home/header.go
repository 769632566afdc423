package home

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/process"
)

// Under a rule with an offset, the application writes the header to the final name itself: before its blocks,
// after them, or both. The header belongs to the latest generation that its writer has reached, and the
// published file gets its own back as soon as the writer closes. One that is written between two generations
// stays with the earlier until the later begins. It then moves, if the earlier had its header first too.

const (
	// maxHeader bounds a header that the home keeps in memory. A larger one stays where it was written.
	maxHeader = 16 << 20

	// headerPatience is how long publishing waits for the final name to be closed.
	headerPatience = 4 * time.Second
)

// A Header is the start of the file that has the final name.
type Header struct {
	Bytes   []byte // nil if there is no file
	Mtime   unix.Timespec
	Payload bool // the file goes on past the header
}

type headerState struct {
	writers  int
	closed   chan struct{} // closed when writers falls to 0
	wrote    bool
	own      Header // what the published file had when the first writer came
	shown    []byte // what that writer found in its place
	restored func() // to be called once the file has its own back
	pending  *pendingHeader
}

// A pendingHeader is the last that was written, until its writer begins another block.
type pendingHeader struct {
	process process.ID
	bytes   []byte
	owner   *generation // nil for the published file
	before  Header      // what the owner had before it
	moved   bool        // to the generation after the owner
}

func (s *headerState) none() bool { return s.writers == 0 && s.pending == nil }

// blockBegun fixes the header's place once its writer has gone on. Where that process writes no block, it is
// taken to keep step with rank 0.
func (s *headerState) blockBegun(g *generation, rank int64, writer process.ID) {
	if rank == 0 && s.writers > 0 {
		g.headerFirst = true
	}
	if s.pending != nil && (rank == 0 || writer == s.pending.process) {
		s.pending = nil
	}
}

// Header is told before a final name is opened for writing, and after it is closed.
func (h *Home) Header(r HeaderRequest) error {
	return h.run(r.Target, func(c *checkpoint) error {
		if !r.Close {
			return c.openHeader()
		}
		s := &c.header
		if s.writers == 0 {
			return unix.EINVAL
		}
		if s.writers, s.wrote = s.writers-1, s.wrote || r.Wrote; s.writers > 0 {
			return nil
		}
		close(s.closed)
		defer s.restored()
		return c.headerFailed(c.closeHeader(r.Process))
	})
}

func (c *checkpoint) openHeader() (err error) {
	s := &c.header
	if s.writers == 0 {
		c.awaitSuccessor()
		c.awaitPublished() // or the header would go to a file that is about to be replaced
	}
	if s.writers == 0 {
		if c.array.Offset <= maxHeader {
			if s.own, err = c.storage.ReadHeader(c.file); err != nil {
				return err
			}
		}
		// The writer may change only a part of the newest header, so that is the one that it must find.
		s.shown, s.wrote, s.closed, s.restored = s.own.Bytes, false, make(chan struct{}), func() {}
		for _, g := range c.generations {
			if g.header != nil {
				s.shown = g.header
			}
		}
		if s.own.Payload && !slices.Equal(s.shown, s.own.Bytes) {
			if s.restored, err = c.storage.ShowHeader(c.file, s.shown); err != nil {
				return err
			}
		}
	}
	s.writers++
	return nil
}

func (c *checkpoint) closeHeader(writer process.ID) error {
	s := &c.header
	own, shown := s.own, s.shown
	s.own, s.shown = Header{}, nil
	if c.array.Offset > maxHeader || own.Payload && !s.wrote && slices.Equal(own.Bytes, shown) {
		return nil
	}
	now, err := c.storage.ReadHeader(c.file)
	if err != nil || now.Bytes == nil {
		return err
	}
	if !now.Payload {
		if err := c.storage.MarkUnfinished(c.file); err != nil {
			return err
		}
	}
	if !s.wrote {
		return c.restoreHeader(own, now.Bytes)
	}
	p := &pendingHeader{process: writer, bytes: now.Bytes, owner: c.reachedBy(writer), before: own}
	if last := s.pending; p.owner != nil || last != nil && last.moved && last.process == writer {
		p.before.Bytes = shown // a header that had moved was the owner's after all
	}
	s.pending = p
	if p.owner != nil {
		p.owner.header = now.Bytes
		err = c.restoreHeader(own, now.Bytes)
	}
	c.moveHeader()
	return err
}

// abandonHeader does at the end of the job what a close that never came would have done.
func (c *checkpoint) abandonHeader() {
	if s := &c.header; s.writers > 0 {
		defer s.restored()
		_ = c.headerFailed(c.restoreHeader(s.own, s.shown))
	}
}

// reachedBy returns the latest generation that has a block of a process or of rank 0, or nil.
func (c *checkpoint) reachedBy(writer process.ID) *generation {
	for _, g := range slices.Backward(c.generations) {
		for rank, b := range g.blocks {
			if rank == 0 || b.process == writer {
				return g
			}
		}
	}
	return nil
}

// moveHeader gives the pending header to the generation after its owner, if there is one and headers come first.
func (c *checkpoint) moveHeader() {
	p := c.header.pending
	if p == nil || c.header.writers > 0 {
		return
	}
	i := slices.IndexFunc(c.generations, func(g *generation) bool { return g.state != sealed && (p.owner == nil || g.serial > p.owner.serial) })
	if i < 0 {
		return
	}
	next := c.generations[i]
	// A file that this job did not publish has had no blocks for a header to come after.
	file, known := c.history.Of(c.file)
	if p.owner == nil && known && !file.HeaderFirst || p.owner != nil && !p.owner.headerFirst {
		return
	}
	next.header, next.headerFirst = p.bytes, true
	switch {
	case p.moved:
	case p.owner != nil:
		p.owner.header = p.before.Bytes
	default:
		_ = c.headerFailed(c.restoreHeader(p.before, p.bytes))
	}
	p.moved = true
}

// restoreHeader gives a published file its own header back.
func (c *checkpoint) restoreHeader(own Header, now []byte) error {
	if !own.Payload || slices.Equal(own.Bytes, now) {
		return nil
	}
	return c.storage.WriteHeader(c.file, own)
}

func (c *checkpoint) headerFailed(err error) error {
	if err != nil {
		c.job.ReportIncomplete(c.file, fmt.Errorf("its header may be that of another dump: %s", err.Error()))
	}
	return err
}

// MoveFile is AwaitFile before a final name is renamed, which must not take another dump's header along.
func (h *Home) MoveFile(t Target) error {
	return cmp.Or(h.AwaitFile(t), h.run(t, func(c *checkpoint) error {
		if s := &c.header; len(c.generations) == 0 && slices.Equal(s.shown, s.own.Bytes) {
			return nil
		}
		return c.awaitHeader()
	}))
}

// awaitHeader waits for the final name to be closed, and gives up the lock meanwhile.
func (c *checkpoint) awaitHeader() error {
	if c.header.writers == 0 {
		return nil
	}
	closed := c.header.closed
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-closed:
		return nil
	case <-time.After(headerPatience):
		return fmt.Errorf("its header cannot be carried over: %s is open for writing; close it first: %w", c.file, unix.EBUSY)
	}
}
