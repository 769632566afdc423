package geometry

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// A Transfer moves all of p to or from the global file, through a view from its packed offset on.
// It must not keep p.
type Transfer func(v *layout.View, packed int64, p []byte) error

// A Sink takes the parts of a write to a block file.
type Sink struct {
	// Sites takes bytes as the global file stores them.
	Sites Transfer
	// Prefix takes bytes of the rank's own header.
	Prefix func(off int64, p []byte)
	// Marker is told of each byte of a record marker. A wrong one need not be final: gfortran writes
	// a placeholder and comes back to it.
	Marker func(off int64, right bool)
}

// Write takes apart the bytes at off of the block file. It never alters p, and with no halo, swap or
// markers in the way it hands p itself to the sink.
func (b *Block) Write(off int64, p []byte, sink Sink) error {
	if off < 0 || off > b.Size()-int64(len(p)) {
		return fmt.Errorf("a write of %d bytes at %d passes the end of the block, which has %d bytes", len(p), off, b.Size())
	}
	if n := min(b.array.Prefix-off, int64(len(p))); n > 0 {
		sink.Prefix(off, p[:n])
		off, p = off+n, p[n:]
	}
	if len(p) == 0 {
		return nil
	}
	// Each step leaves its result at the start of the scratch space, and none makes it longer.
	var room scratch
	defer room.release()
	start, p := b.dropMarkers(off, p, &room, sink.Marker)
	packed, n := b.owned.within(start, int64(len(p)))
	if n == 0 {
		return nil
	}
	if n < int64(len(p)) {
		sites := room.take(n)
		Runs(b.owned.body, packed, n, func(off, from, to int64) { copy(sites[from:to], p[off-start:]) })
		p = sites
	}
	if b.array.Swap == 0 {
		return sink.Sites(b.owned.file, packed, p)
	}
	sites := room.take(n)
	copy(sites, p)
	return b.writeSwapped(packed, sites, sink.Sites)
}

// dropMarkers returns the part of the body in p, and where in the body it starts.
func (b *Block) dropMarkers(off int64, p []byte, room *scratch, marker func(int64, bool)) (int64, []byte) {
	first := b.frame.at(off - b.array.Prefix)
	if !first.marker && first.n >= int64(len(p)) {
		return first.body, p
	}
	body := room.take(int64(len(p)))[:0]
	for len(p) > 0 {
		s := b.frame.at(off - b.array.Prefix)
		n := min(s.n, int64(len(p)))
		if s.marker {
			for i, got := range p[:n] {
				marker(off+int64(i), got == b.frame.markerByte(s, i))
			}
		} else {
			body = append(body, p[:n]...)
		}
		off, p = off+n, p[n:]
	}
	return first.body, body
}

// writeSwapped reverses each word of p in place. A part of a word is still one run when reversed, at
// the mirrored place in the word, so it need not wait for the rest.
func (b *Block) writeSwapped(packed int64, p []byte, write Transfer) error {
	word := b.array.Swap
	for len(p) > 0 {
		skip, to := packed%word, packed
		n := int64(len(p)) / word * word
		if skip != 0 || n == 0 {
			n = min(word-skip, int64(len(p)))
			to = packed - skip + word - skip - n
			slices.Reverse(p[:n])
		} else {
			swap(p[:n], word)
		}
		if err := write(b.owned.file, to, p[:n]); err != nil {
			return err
		}
		packed, p = packed+n, p[n:]
	}
	return nil
}

// Ghosts reports whether n bytes at off of the block file hold any ghost site that a write drops.
func (b *Block) Ghosts(off, n int64) bool {
	body := func(off int64) int64 { return b.frame.at(min(max(off-b.array.Prefix, 0), b.frame.size())).body }
	start, end := body(off), body(off+n)
	_, owned := b.owned.within(start, end-start)
	return owned < end-start
}

// Read makes the bytes at off of the block file from the rank's prefix and the global file. It is short
// only at the end of the block.
func (b *Block) Read(off int64, p, prefix []byte, fetch Transfer) (int, error) {
	if off < 0 || int64(len(prefix)) != b.array.Prefix {
		return 0, fmt.Errorf("cannot read at %d with a prefix of %d bytes where the rule has %d", off, len(prefix), b.array.Prefix)
	}
	p = p[:max(0, min(int64(len(p)), b.Size()-off))]
	total := len(p)
	if off < b.array.Prefix {
		n := copy(p, prefix[off:])
		off, p = off+int64(n), p[n:]
	}
	if len(p) == 0 {
		return total, nil
	}
	if err := b.readFramed(off-b.array.Prefix, p, fetch); err != nil {
		return 0, err
	}
	return total, nil
}

// readFramed reads the body's bytes into the end of p, then moves them forward between their markers.
func (b *Block) readFramed(off int64, p []byte, fetch Transfer) error {
	start := b.frame.at(off).body
	n := b.frame.at(off+int64(len(p))).body - start
	body := p[int64(len(p))-n:]
	if err := b.readSwapped(start, body, fetch); err != nil {
		return err
	}
	for len(p) > len(body) {
		s := b.frame.at(off)
		n := min(s.n, int64(len(p)))
		if s.marker {
			for i := range p[:n] {
				p[i] = b.frame.markerByte(s, i)
			}
		} else {
			body = body[copy(p[:n], body):]
		}
		off, p = off+n, p[n:]
	}
	return nil
}

func (b *Block) readSwapped(off int64, p []byte, fetch Transfer) error {
	word := b.array.Swap
	if word == 0 || len(p) == 0 {
		return b.readBody(off, p, fetch)
	}
	skip, words := off%word, p
	split := skip != 0 || int64(len(p))%word != 0
	if split {
		var room scratch
		defer room.release()
		words = room.take((skip + int64(len(p)) + word - 1) / word * word)
	}
	if err := b.readBody(off-skip, words, fetch); err != nil {
		return err
	}
	swap(words, word)
	if split {
		copy(p, words[skip:])
	}
	return nil
}

func (b *Block) readBody(start int64, p []byte, fetch Transfer) error {
	sources, err := b.sources()
	if err != nil {
		return err
	}
	var room scratch
	defer room.release()
	for _, source := range sources {
		packed, n := source.within(start, int64(len(p)))
		if n == 0 {
			continue
		}
		if n == int64(len(p)) {
			return fetch(source.file, packed, p)
		}
		sites := room.take(int64(len(p)))[:n]
		if err := fetch(source.file, packed, sites); err != nil {
			return err
		}
		Runs(source.body, packed, n, func(off, from, to int64) { copy(p[off-start:], sites[from:to]) })
	}
	return nil
}

func swap(p []byte, word int64) {
	order := binary.LittleEndian
	switch word {
	case 2:
		for ; len(p) >= 2; p = p[2:] {
			p[0], p[1] = p[1], p[0]
		}
	case 4:
		for ; len(p) >= 4; p = p[4:] {
			order.PutUint32(p, bits.ReverseBytes32(order.Uint32(p)))
		}
	case 8:
		for ; len(p) >= 8; p = p[8:] {
			order.PutUint64(p, bits.ReverseBytes64(order.Uint64(p)))
		}
	}
}

var scratchPool = sync.Pool{New: func() any { return new([]byte) }}

// scratch is a pooled buffer that is taken only if it is needed.
type scratch struct{ buf *[]byte }

// take returns the buffer's first n bytes. They keep their contents unless n has grown.
func (s *scratch) take(n int64) []byte {
	if s.buf == nil {
		s.buf = scratchPool.Get().(*[]byte)
	}
	if int64(len(*s.buf)) < n {
		*s.buf = make([]byte, n)
	}
	return (*s.buf)[:n]
}

func (s *scratch) release() {
	if s.buf != nil {
		scratchPool.Put(s.buf)
	}
}
