package checkpoint

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// A part is a handle's dealings with one rank's block.
type part struct {
	rank, start int64 // start: of the block, in the file that the name stands for
	shape       *geometry.Block
	ticket      uint64
	open        bool // the home counts the handle among the block's writers
	active      bool // and expects a hand-in

	// These are set on joining, and last until the hand-in.
	file           *shuffle.Handle
	rivals         []int
	size           int64
	mode           uint32
	known          spans // the bytes that have been written, by anyone
	written, wrong spans
	sum            description.Checksum
	prefix         []byte
}

// prepare makes the sinks once, so that a write allocates nothing.
func (b *Block) prepare() {
	a := b.name.Array
	b.hidden = map[string]*shuffle.Handle{}
	add := func(v *layout.View, packed int64, p []byte) {
		geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { b.sum.Add(off-a.Offset, p[from:to]) })
	}
	b.unsum = geometry.Sink{
		Sites: func(v *layout.View, packed int64, p []byte) error {
			add(v, packed, p)
			return nil
		},
		Prefix: func(int64, []byte) {},
		Marker: func(int64, bool) {},
	}
	b.store = geometry.Sink{
		Sites: func(v *layout.View, packed int64, p []byte) error {
			add(v, packed, p)
			return b.current.file.Write(v, packed, p)
		},
		Prefix: func(off int64, p []byte) { copy(b.current.prefix[off:], p) },
		Marker: func(off int64, right bool) {
			if right {
				b.current.wrong.remove(off, off+1)
			} else {
				b.current.wrong.add(off, off+1)
			}
		},
	}
}

// WriteAt writes all of p, or fails the block for good.
func (b *Block) WriteAt(p []byte, off int64) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err != nil {
		return 0, b.err
	}
	for done := 0; done < len(p); {
		n, err := b.writeFirst(p[done:], off+int64(done))
		if err != nil {
			b.err = cmp.Or(b.err, err)
			return 0, b.mount.explain(b.path, b.handIn(allRanks, paused))
		}
		done += n
	}
	return len(p), nil
}

// writeFirst writes as much of data as belongs to one block.
func (b *Block) writeFirst(data []byte, off int64) (int, error) {
	p, err := b.partAt(off)
	if err == nil && len(p.rivals) > 0 {
		// Their earlier writes must not arrive after this one. They may be asking the same of this handle.
		rivals, t := p.rivals, target{b.target.Key, p.rank}
		b.mu.Unlock()
		_, err = b.mount.collect(rivals, collectRequest{t, true})
		if b.mu.Lock(); err == nil {
			p, err = b.partAt(off)
		}
	}
	if err != nil {
		return 0, err
	}
	if room := p.start + p.shape.Size() - off; room < int64(len(data)) {
		if b.target.Rank != allRanks || p.rank == b.name.Array.Ranks()-1 {
			return 0, fmt.Errorf("%s is too long: a write ends at byte %d, but the rule gives it %d bytes; check global, grid, element, halo, records and prefix: %w",
				b.path, uint64(off)+uint64(len(data)), p.start+p.shape.Size(), unix.EFBIG)
		}
		data = data[:room]
	}
	// Only a handle that joined alone keeps writes on their way, so any later one knows to collect them.
	if err = b.write(p, off-p.start, data); err == nil && (len(p.rivals) > 0 || len(p.written) >= maxSpans) {
		err = b.handIn(p.rank, paused)
	}
	return len(data), err
}

func (b *Block) write(p *part, off int64, data []byte) error {
	// Only so many markers can be placeholders that the writer will come back to.
	const mostWrong = 1024
	end := off + int64(len(data))
	for _, old := range p.known.within(off, end) {
		if err := b.takeOut(p, old); err != nil {
			return err
		}
	}
	if err := p.shape.Write(off, data, b.store); err != nil {
		return err
	}
	p.known.add(off, end)
	p.written.add(off, end)
	b.end.Store(max(b.end.Load(), p.start+end))
	if len(p.wrong) > mostWrong {
		p.wrong = p.wrong[:mostWrong]
		return fmt.Errorf("%w: %w", p.shape.BadMarker(p.wrong[0][0]), unix.EINVAL)
	}
	return nil
}

// takeOut removes from the checksum bytes that are about to be overwritten.
func (b *Block) takeOut(p *part, s span) error {
	old := make([]byte, s[1]-s[0])
	if _, err := p.shape.Read(s[0], old, p.prefix, sparse(p.file)); err != nil {
		return err
	}
	return p.shape.Write(s[0], old, b.unsum)
}

// partAt returns the part that holds an offset, or the last one, joined and current.
func (b *Block) partAt(off int64) (*part, error) {
	rank := b.target.Rank
	if a := b.name.Array; rank == allRanks {
		rank = min(a.Locate(off), a.Ranks()-1)
	}
	if p := b.current; p != nil && p.rank == rank {
		return p, nil
	}
	if b.name.Err != nil {
		return nil, b.refuse()
	}
	p, err := b.part(rank)
	if err == nil && !p.active {
		err = b.join(p)
	}
	if err != nil {
		return nil, b.lose(err)
	}
	b.setAside()
	b.current, b.sum = p, description.NewAccumulator(b.name.Array.Element)
	return p, nil
}

// setAside leaves no part current.
func (b *Block) setAside() {
	if p := b.current; p != nil {
		p.sum = p.sum.Merge(b.sum.Sum())
		b.current = nil
	}
}

func (b *Block) part(rank int64) (*part, error) {
	if p := b.parts[rank]; p != nil {
		return p, nil
	}
	shape, err := b.name.Array.Block(rank)
	if err != nil {
		return nil, err
	}
	p := &part{rank: rank, shape: shape}
	if b.target.Rank == allRanks {
		p.start = b.name.Array.Start(rank)
	}
	if b.parts == nil {
		b.parts = map[int64]*part{}
	}
	b.parts[rank] = p
	return p, nil
}

func (b *Block) writerOf(p *part) writer {
	w := b.writer
	w.Ticket = p.ticket
	return w
}

func (b *Block) join(p *part) error {
	reply, err := askHome(b.mount, methodJoin, joinRequest{target{b.target.Key, p.rank}, b.writerOf(p)})
	if err != nil {
		return err
	}
	b.reader.stale.Store(true)
	p.ticket, p.open, p.known, p.size, p.mode = reply.Ticket, true, reply.Covered, reply.Size, reply.Mode
	if p.file = b.hidden[reply.Hidden]; p.file == nil {
		flags := b.flags & (unix.O_SYNC | unix.O_DSYNC)
		if p.file, err = b.mount.config.openHidden(b.name.Array, b.name.File, reply.Hidden, flags, 0); err != nil {
			return err
		}
		b.hidden[reply.Hidden] = p.file
	}
	p.active, p.rivals, p.prefix = true, reply.Rivals, make([]byte, b.name.Array.Prefix)
	return nil
}

// handIn delivers the writes to one block, or all, and tells the home of them and of the handle's error.
func (b *Block) handIn(rank int64, e ending) error {
	b.setAside()
	var (
		first   error
		flushed *shuffle.Handle
	)
	for _, p := range b.parts {
		if !p.open || rank != allRanks && p.rank != rank || e == paused && !p.active {
			continue
		}
		if p.active && p.file != flushed {
			flushed, b.err = p.file, cmp.Or(b.err, p.file.Flush())
		}
		r := handInRequest{target: target{b.target.Key, p.rank}, Writer: b.writerOf(p), Written: p.written, Wrong: p.wrong,
			Sum: p.sum, Prefix: p.prefix, Ending: e, Wait: !b.mount.config.Background}
		if b.err != nil {
			r.Failure = b.err.Error()
		}
		_, err := askHome(b.mount, methodHandIn, r)
		*p = part{rank: p.rank, start: p.start, shape: p.shape, ticket: p.ticket, open: e == paused}
		// Wrong markers, the one complaint that a later write can mend, do not stick.
		if first = cmp.Or(first, err); err != nil && b.err == nil && !errors.Is(err, unix.EINVAL) {
			b.err = err
		}
		if errors.Is(err, wire.ErrDead) {
			_ = b.lose(err)
		}
	}
	if rank == allRanks || rank == b.target.Rank {
		b.end.Store(0)
	}
	return cmp.Or(b.err, first)
}
