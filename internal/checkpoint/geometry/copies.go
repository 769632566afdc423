package geometry

import (
	"bytes"
	"fmt"

	"github.com/lexfs/lexfs/layout"
)

// Ranks that hold copies of a part write them at different times, and may read back or overwrite them. So
// while a file is being written it is a draft, in which every copy but the first has a place of its own past
// the end of the file proper. The copies are compared once all are there, and then cut off.

// DraftSize is the size of the file with all the copies.
func (a *Array) DraftSize() int64 { return a.draftSize }

// copyAt numbers the copy of the part that a rank holds. The first is the one that the file keeps.
func (p *Part) copyAt(coords []int64) (n int64) {
	for i := len(p.others) - 1; i >= 0; i-- {
		n = n*p.array.Grid[p.others[i]] + coords[p.others[i]]
	}
	return n
}

// draftOffset is where a draft holds copy n.
func (p *Part) draftOffset(n int64) int64 {
	if n == 0 {
		return p.Offset
	}
	return p.spare + (n-1)*p.Payload
}

// CompareCopies reads a finished draft, and says which ranks disagree if any do.
func (a *Array) CompareCopies(fetch Transfer) error {
	const chunk = 1 << 20
	var room, otherRoom scratch
	defer room.release()
	defer otherRoom.release()
	for _, p := range a.Stored {
		// Copies of a small part lie side by side, and are read many at a time.
		atOnce := max(1, chunk/p.Payload)
		for off := int64(0); p.copies > 1 && off < p.Payload; off += chunk {
			first := room.take(min(chunk, p.Payload-off))
			if err := fetch(layout.Identity, p.Offset+off, first); err != nil {
				return err
			}
			for n := int64(1); n < p.copies; {
				others := otherRoom.take(min(atOnce, p.copies-n) * int64(len(first)))
				if err := fetch(layout.Identity, p.draftOffset(n)+off, others); err != nil {
					return err
				}
				for ; len(others) > 0; n, others = n+1, others[len(first):] {
					if err := p.compare(n, off, first, others[:len(first)]); err != nil {
						return err
					}
				}
			}
		}
	}
	return nil
}

// CompareCopy says who disagrees if a rank's copy of some bytes at an offset of the file is not the first's.
func (p *Part) CompareCopy(rank, off int64, first, copied []byte) error {
	return p.compare(p.copyAt(p.array.Coords(rank)), off-p.Offset, first, copied)
}

func (p *Part) compare(n, off int64, first, copied []byte) error {
	if bytes.Equal(first, copied) {
		return nil
	}
	for i := 0; first[i] == copied[i]; i++ {
		off++
	}
	a := p.array
	coords, site, where := make([]int64, len(a.Grid)), make([]int64, len(p.shape)), ""
	for i, rest := 0, off/p.Element; i < len(site); i++ {
		d := a.Order.dimension(i, len(site))
		if site[d], rest = rest%p.shape[d], rest/p.shape[d]; p.Axes[d] != NoAxis {
			coords[p.Axes[d]] = p.placeOf(d, site[d])
		}
	}
	if len(site) > 0 {
		where = fmt.Sprintf(" at site %v", site)
	}
	one := a.Rank(coords)
	for _, axis := range p.others {
		coords[axis], n = n%a.Grid[axis], n/a.Grid[axis]
	}
	return fmt.Errorf("ranks %d and %d disagree on part %q%s, of which the rule gives them equal copies: check its axes and the rank_order, or make it private if each rank has its own",
		one+a.FirstRank, a.Rank(coords)+a.FirstRank, p.Name, where)
}
