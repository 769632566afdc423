package geometry

import (
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/layout"
)

// A Transfer moves all of p to or from the global file, through a view from its packed offset on.
// It must not keep p.
type Transfer func(v *layout.View, packed int64, p []byte) error

// A Sink takes what a write to a block file is made of.
type Sink struct {
	// Sites takes bytes as the global file stores them. It is nil in a sink that only sums.
	Sites Transfer
	// Copies, if set, takes in place of Sites those that the file stores from another rank's block.
	Copies Transfer
	// Sum, if set, is shown each run of those bytes first, with its offset in the file, while it is in the
	// processor's cache.
	Sum func(off int64, p []byte)
	// Prefix takes the rank's private bytes.
	Prefix func(off int64, p []byte)
	// Marker is told of each byte that the rule fixes: those of record markers and of values. A wrong one
	// need not be final: gfortran writes a placeholder and comes back to it.
	Marker func(off int64, right bool)
}

// Write takes apart the bytes at off of the block file. It never alters p, and with no halo, swap or
// crowded markers in the way it hands p itself to the sink.
func (b *Block) Write(off int64, p []byte, sink Sink) error {
	if off < 0 || off > b.Size()-int64(len(p)) {
		return fmt.Errorf("a write of %d bytes at %d passes the end of the block, which has %d bytes", len(p), off, b.Size())
	}
	var room scratch
	defer room.release()
	for len(p) > 0 {
		s, n := b.next(off, int64(len(p)))
		start, body := s.dropMarkers(off, p[:n], &room, sink.Marker)
		if err := b.writeBody(start, body, &sink); err != nil {
			return err
		}
		off, p = off+n, p[n:]
	}
	return nil
}

// dropMarkers returns the bytes of the body in p, and where in the body they start.
func (s *section) dropMarkers(off int64, p []byte, room *scratch, marker func(int64, bool)) (start int64, body []byte) {
	first := s.at(off)
	if first.n < int64(len(p)) {
		body = room.take(int64(len(p)))[:0]
	} else if !first.marker {
		return first.body, p
	}
	for len(p) > 0 {
		at := s.at(off)
		n := min(at.n, int64(len(p)))
		if at.marker {
			for i, got := range p[:n] {
				marker(off+int64(i), got == s.markerByte(at, i))
			}
		} else {
			body = append(body, p[:n]...)
		}
		off, p = off+n, p[n:]
	}
	return first.body, body
}

func (b *Block) writeBody(start int64, p []byte, sink *Sink) error {
	for len(p) > 0 {
		c := b.pieceAt(start)
		off := start - c.start
		n := min(c.size-off, int64(len(p)))
		switch {
		case c.Private > 0:
			sink.Prefix(c.Offset+off, p[:n])
		case c.Value != "":
			for i := range n {
				sink.Marker(b.offsetOf(start+i), p[i] == c.value[off+i])
			}
		default:
			if err := c.write(off, p[:n], sink); err != nil {
				return err
			}
		}
		start, p = start+n, p[n:]
	}
	return nil
}

// write stores the sites among the bytes at off of the piece.
func (c *piece) write(off int64, p []byte, sink *Sink) error {
	owned, err := c.owned()
	if err != nil {
		return err
	}
	store := sink.Sites
	if c.copied && sink.Copies != nil {
		store = sink.Copies
	}
	most := int64(len(p))
	if store == nil {
		// Nothing is kept, so the same few pages can serve for all of p.
		store, most = discard, cacheSize
	}
	packed, n := owned.within(off, int64(len(p)))
	if n == int64(len(p)) && c.Swap == 0 {
		sink.sum(owned.file, packed, p)
		return store(owned.file, packed, p)
	}
	var room scratch
	defer room.release()
	for word, end := max(c.Swap, 1), packed+n; packed < end; packed += n {
		skip, to := packed%word, packed
		var sites []byte
		if n = min(end-packed, most) / word * word; skip == 0 && n > 0 {
			sites = room.take(n)
			for at := int64(0); at < n; at += cacheSize {
				some := sites[at:min(at+cacheSize, n)]
				Runs(owned.body, packed+at, int64(len(some)), func(in, from, to int64) { move(some[from:to], p[in-off:], c.Swap) })
				sink.sum(owned.file, packed+at, some)
			}
		} else {
			// A part of a word is still one run when reversed, at the mirrored place in the word, so it need
			// not wait for the rest.
			n = min(word-skip, end-packed)
			sites, to = room.take(n), packed-skip+word-skip-n
			Runs(owned.body, packed, n, func(in, _, _ int64) { copy(sites, p[in-off:]) })
			slices.Reverse(sites)
			sink.sum(owned.file, to, sites)
		}
		if err := store(owned.file, to, sites); err != nil {
			return err
		}
	}
	return nil
}

func discard(*layout.View, int64, []byte) error { return nil }

func (s *Sink) sum(v *layout.View, packed int64, p []byte) {
	if s.Sum != nil {
		Runs(v, packed, int64(len(p)), func(off, from, to int64) { s.Sum(off, p[from:to]) })
	}
}
