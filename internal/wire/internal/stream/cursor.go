package stream

// A Cursor is a position in a list of slices, which it does not change.
type Cursor struct {
	parts [][]byte
	off   int
}

// Start returns a cursor at the first byte of parts.
func Start(parts [][]byte) Cursor { return Cursor{parts: parts} }

// Length returns the total of the lengths of parts.
func Length(parts [][]byte) (n int) {
	for _, p := range parts {
		n += len(p)
	}
	return n
}

// Next passes over up to n contiguous bytes. It returns none only at the end.
func (c *Cursor) Next(n int) []byte {
	for ; len(c.parts) > 0; c.parts, c.off = c.parts[1:], 0 {
		if rest := c.parts[0][c.off:]; len(rest) > 0 {
			n = min(n, len(rest))
			c.off += n
			return rest[:n:n]
		}
	}
	return nil
}

func (c *Cursor) skip(n int) {
	for n > 0 {
		n -= len(c.Next(n))
	}
}

// CopyTo fills as much of b as it can, and passes over those bytes.
func (c *Cursor) CopyTo(b []byte) (n int) {
	for n < len(b) && len(c.parts) > 0 {
		n += copy(b[n:], c.Next(len(b)-n))
	}
	return n
}

// CopyFrom takes as much of b as fits, and passes over those bytes.
func (c *Cursor) CopyFrom(b []byte) (n int) {
	for n < len(b) && len(c.parts) > 0 {
		n += copy(c.Next(len(b)-n), b[n:])
	}
	return n
}
