package checkpoint

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// This file takes a block's bytes to the hidden file, and into the checksum.

// summing returns a sink that only sums.
func summing(sum func(off int64, p []byte)) geometry.Sink {
	return geometry.Sink{
		Sum:    sum,
		Prefix: func(int64, []byte) {},
		Marker: func(int64, bool) {},
	}
}

// prepare makes the sinks once, so that a write allocates nothing.
func (b *Block) prepare() {
	b.hidden = map[string]*shuffle.Handle{}
	b.unsum = summing(func(off int64, p []byte) { b.summer.Add(off, p) })
	b.store = geometry.Sink{
		Sum:   b.unsum.Sum,
		Sites: func(v *layout.View, packed int64, p []byte) error { return b.current.file.Write(v, packed, p) },
		Prefix: func(off int64, p []byte) {
			copy(b.current.prefix[off:], p)
			b.current.private.Add(off, off+int64(len(p)))
		},
		Marker: func(off int64, right bool) {
			if right {
				b.current.wrong.Remove(off, off+1)
			} else {
				b.current.wrong.Add(off, off+1)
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
	b.ending, b.killed = home.Killed, false
	for done := 0; done < len(p); {
		n, err := b.writeFirst(p[done:], off+int64(done))
		if err != nil {
			b.err = cmp.Or(b.err, err)
			return 0, b.handIn(home.AllRanks, home.Paused)
		}
		done += n
	}
	return len(p), nil
}

// writeFirst writes as much of data as belongs to one block.
func (b *Block) writeFirst(data []byte, off int64) (int, error) {
	s, err := b.shareAt(off)
	if err == nil && len(s.rivals) > 0 {
		// Their earlier writes must not arrive after this one. They may be asking the same of this handle.
		rivals, t := s.rivals, home.Target{Key: b.target.Key, Rank: s.rank}
		b.mu.Unlock()
		_, err = b.mount.collect(rivals, collectRequest{t, true})
		if b.mu.Lock(); err == nil {
			s, err = b.shareAt(off)
		}
	}
	if err != nil {
		return 0, err
	}
	if room := s.start + s.shape.Size() - off; room < int64(len(data)) {
		if b.target.Rank != home.AllRanks || s.rank == b.name.Array.Ranks()-1 {
			return 0, fmt.Errorf("%s is too long: a write ends at byte %d, but the rule gives it %d bytes; check global, grid, element, halo, records and prefix, or the parts: %w",
				b.path, uint64(off)+uint64(len(data)), s.start+s.shape.Size(), unix.EFBIG)
		}
		data = data[:room]
	}
	// Only a handle that registered alone keeps writes on their way, so any later one knows to collect them.
	if err = b.write(s, off-s.start, data); err == nil && (len(s.rivals) > 0 || len(s.written) >= home.MaxSpans) {
		err = b.handIn(s.rank, home.Paused)
	}
	return len(data), err
}

func (b *Block) write(s *share, off int64, data []byte) error {
	// Only so many markers can be placeholders that the writer will come back to.
	const mostWrong = 1024
	end := off + int64(len(data))
	for _, old := range s.known.Within(off, end) {
		if err := b.takeOut(s, old); err != nil {
			return err
		}
	}
	if err := s.shape.Write(off, data, b.store); err != nil {
		return err
	}
	s.known.Add(off, end)
	s.written.Add(off, end)
	b.end.Store(max(b.end.Load(), s.start+end))
	if len(s.wrong) > mostWrong {
		s.wrong = s.wrong[:mostWrong]
		return fmt.Errorf("%w: %w", s.shape.BadMarker(s.wrong[0][0]), unix.EINVAL)
	}
	return nil
}

// takeOut removes from the checksum bytes that are about to be overwritten.
func (b *Block) takeOut(s *share, part spans.Span) error {
	old := make([]byte, part[1]-part[0])
	if _, err := s.shape.Read(part[0], old, s.prefix, sparse(s.file)); err != nil {
		return err
	}
	return s.shape.Write(part[0], old, b.unsum)
}

// shareAt returns the share that holds an offset, or the last one, active and current.
func (b *Block) shareAt(off int64) (*share, error) {
	rank := b.target.Rank
	if a := b.name.Array; rank == home.AllRanks {
		rank = min(a.Locate(off), a.Ranks()-1)
	}
	if s := b.current; s != nil && s.rank == rank {
		return s, nil
	}
	s, err := b.activate(rank)
	if err != nil {
		return nil, err
	}
	b.setAside()
	b.current, b.summer = s, b.name.Array.Outline().NewSummer()
	return s, nil
}

// setAside leaves no share current.
func (b *Block) setAside() {
	if s := b.current; s != nil {
		s.sums = s.sums.Merge(b.summer.Sums())
		b.current = nil
	}
}
