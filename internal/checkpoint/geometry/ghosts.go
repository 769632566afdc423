package geometry

// GhostRuns calls visit, in order, with each run of ghost sites in n bytes at off of the block file.
func (b *Block) GhostRuns(off, n int64, visit func(off, n int64)) error {
	// A record's markers may cut a run of the body.
	inBody := func(from, to int64) {
		for from < to {
			at := b.offsetOf(from)
			n := min(to-from, b.sectionAt(at).at(at).n)
			visit(at, n)
			from += n
		}
	}
	for start, end := b.bodyBelow(off), b.bodyBelow(off+n); start < end; {
		c := b.pieceAt(start)
		stop := min(end, c.start+c.size)
		if c.stored() {
			owned, err := c.owned()
			if err != nil {
				return err
			}
			packed, count := owned.within(start-c.start, stop-start)
			Runs(owned.body, packed, count, func(in, from, to int64) {
				inBody(start, c.start+in)
				start = c.start + in + to - from
			})
			inBody(start, stop)
		}
		start = stop
	}
	return nil
}
