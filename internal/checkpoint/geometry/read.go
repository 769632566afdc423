package geometry

import "fmt"

// Read makes the bytes at off of the block file from the rank's prefix and the global file. It is short
// only at the end of the block.
func (b *Block) Read(off int64, p, prefix []byte, fetch Transfer) (int, error) {
	if off < 0 || int64(len(prefix)) != b.array.Prefix {
		return 0, fmt.Errorf("cannot read at %d with a prefix of %d bytes where the rule has %d", off, len(prefix), b.array.Prefix)
	}
	p = p[:max(0, min(int64(len(p)), b.Size()-off))]
	for rest := p; len(rest) > 0; {
		s, n := b.next(off, int64(len(rest)))
		start := s.at(off).body
		body := rest[n-(s.at(off+n).body-start) : n]
		if err := b.readBody(start, body, prefix, fetch); err != nil {
			return 0, err
		}
		s.addMarkers(off, rest[:n], body)
		off, rest = off+n, rest[n:]
	}
	return len(p), nil
}

// addMarkers moves the body's bytes, which lie at the end of p, forward between their markers.
func (s *section) addMarkers(off int64, p, body []byte) {
	for len(p) > len(body) {
		at := s.at(off)
		n := min(at.n, int64(len(p)))
		if at.marker {
			for i := range p[:n] {
				p[i] = s.markerByte(at, i)
			}
		} else {
			body = body[copy(p[:n], body):]
		}
		off, p = off+n, p[n:]
	}
}

func (b *Block) readBody(start int64, p, prefix []byte, fetch Transfer) error {
	for len(p) > 0 {
		c := b.pieceAt(start)
		off := start - c.start
		n := min(c.size-off, int64(len(p)))
		switch {
		case c.Private > 0:
			copy(p[:n], prefix[c.Offset+off:])
		case c.Value != "":
			copy(p[:n], c.value[off:])
		default:
			if err := c.read(off, p[:n], fetch); err != nil {
				return err
			}
		}
		start, p = start+n, p[n:]
	}
	return nil
}

func (c *piece) read(off int64, p []byte, fetch Transfer) error {
	n := int64(len(p))
	if c.Swap == 0 || off%c.Swap == 0 && n%c.Swap == 0 {
		return c.readWords(off, p, fetch)
	}
	var room scratch
	defer room.release()
	skip := off % c.Swap
	words := room.take((skip + n + c.Swap - 1) / c.Swap * c.Swap)
	err := c.readWords(off-skip, words, fetch)
	copy(p, words[skip:])
	return err
}

func (c *piece) readWords(off int64, p []byte, fetch Transfer) error {
	sources, err := c.sources()
	if err != nil {
		return err
	}
	var room scratch
	defer room.release()
	for _, source := range sources {
		packed, n := source.within(off, int64(len(p)))
		if n == 0 {
			continue
		}
		if n == int64(len(p)) {
			err := fetch(source.file, packed, p)
			swap(p, p, c.Swap)
			return err
		}
		sites := room.take(n)
		if err := fetch(source.file, packed, sites); err != nil {
			return err
		}
		Runs(source.body, packed, n, func(in, from, to int64) { move(p[in-off:], sites[from:to], c.Swap) })
	}
	return nil
}
