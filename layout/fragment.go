package layout

// Fragment is the part of one write or read that falls in one extent.
type Fragment struct {
	Extent  int64
	Runs    []Stride // ascending, counted from the start of the extent
	At, Len int      // where its bytes lie in the packed buffer
}

// End returns the offset within the extent just past the last run.
func (f *Fragment) End() int64 { return f.Runs[len(f.Runs)-1].End() }

// Cutter cuts transfers into fragments. It reuses its memory, so each result lasts until the next Cut.
type Cutter struct {
	extent    int64
	at, first int // packed bytes so far; the index in runs of the last fragment's first
	runs      []Stride
	fragments []Fragment
}

// Cut returns, in order, the fragments that hold n packed bytes of v, for extents of the given size.
func (c *Cutter) Cut(v *View, packed, n, extent int64) []Fragment {
	*c = Cutter{extent: extent, runs: c.runs[:0], fragments: c.fragments[:0]}
	v.Walk(packed, n, c.split)
	return c.fragments
}

func (c *Cutter) split(s Stride) {
	for s.Count > 0 {
		room := c.extent - s.Off%c.extent
		whole := int64(1)
		if s.Len <= room {
			whole = min(s.Count, (room-s.Len)/s.Step+1)
			c.add(Stride{s.Off, s.Len, s.Step, whole})
		} else {
			for off, left := s.Off, s.Len; left > 0; room = c.extent {
				n := min(left, room)
				c.add(Stride{off, n, n, 1})
				off, left = off+n, left-n
			}
		}
		s.Off, s.Count = s.Off+whole*s.Step, s.Count-whole
	}
}

func (c *Cutter) add(s Stride) {
	index := s.Off / c.extent
	s.Off %= c.extent
	if s.Count == 1 {
		s.Step = s.Len
	}
	if len(c.fragments) == 0 || c.fragments[len(c.fragments)-1].Extent != index {
		c.fragments, c.first = append(c.fragments, Fragment{Extent: index, At: c.at}), len(c.runs)
	}
	c.runs = append(c.runs, s)
	c.at += int(s.Bytes())
	f := &c.fragments[len(c.fragments)-1]
	f.Runs, f.Len = c.runs[c.first:], c.at-f.At
}

// Overlaps reports whether the two strides share a byte.
func (s Stride) Overlaps(t Stride) bool {
	if s.Off >= t.End() || t.Off >= s.End() {
		return false
	}
	if s.Count > t.Count {
		s, t = t, s
	}
	for off, i := s.Off, int64(0); i < s.Count; off, i = off+s.Step, i+1 {
		next := int64(0) // t's first run that ends after off
		if gap := off - t.Off - t.Len; gap >= 0 {
			next = gap/t.Step + 1
		}
		if next < t.Count && t.Off+next*t.Step < off+s.Len {
			return true
		}
	}
	return false
}

// Join returns one stride for s followed by the single run t, if there is one.
func (s Stride) Join(t Stride) (Stride, bool) {
	switch {
	case t.Count != 1 || t.Off < s.End():
	case s.Count == 1 && t.Off == s.End():
		return Stride{s.Off, s.Len + t.Len, s.Len + t.Len, 1}, true
	case s.Count == 1 && t.Len == s.Len:
		return Stride{s.Off, s.Len, t.Off - s.Off, 2}, true
	case t.Len == s.Len && t.Off == s.Off+s.Count*s.Step:
		s.Count++
		return s, true
	}
	return s, false
}
