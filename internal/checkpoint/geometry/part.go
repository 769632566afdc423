package geometry

import (
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
	"github.com/lexfs/lexfs/layout"
)

// Edge says what the halo holds where a block lies at the edge of the array.
type Edge string

// The kinds of edge.
const (
	Periodic Edge = "periodic" // copies of the sites at the opposite edge
	Keep     Edge = "keep"     // values of their own, which the file stores
)

// Halo is the ghost sites below and above a block in one dimension.
type Halo struct{ Low, High int64 }

// NoAxis marks a dimension of a part that the grid does not split.
const NoAxis = -1

// PartSpec is one of the things in each block. It is stored in the file unless it has a Value or is Private.
type PartSpec struct {
	Name    string
	Type    npy.Type // as the block has it; the zero value if unknown
	Element int64    // 0 for the size of Type
	Records int64    // 1 if a Fortran record begins here; the last part may instead be cut into several equal ones

	// Each list has an entry for each dimension of Global, which is empty for a single site.
	Global []int64
	Axes   []int64   // the grid's dimension that splits it, or NoAxis; nil for the grid's, in order
	Cuts   [][]int64 // nil, or an empty entry, for the usual split
	Halo   []Halo    // nil for none
	Edge   []Edge
	Swap   int64 // 0 for none

	Value Value  // its Axes choose among the integers, which are otherwise one for each dimension
	Of    string // the part whose lengths or start the Value gives
	First int64  // what the Value counts from

	Private int64
}

// Part is a checked PartSpec.
type Part struct {
	*PartSpec
	Offset  int64 // of a stored part in the file, or of private bytes in the prefix
	Payload int64 // bytes in the file

	array     *Array
	shape     []int64
	cutStarts [][]int64
	of        *Part
	// Ranks that differ only in the grid's other dimensions hold copies of the same sites.
	others []int
	copies int64
	spare  int64 // where a draft keeps all copies but the first
}

// DefaultAxes is what Axes means when it is nil.
func DefaultAxes(dimensions, gridDimensions int) []int64 {
	axes := slices.Repeat([]int64{NoAxis}, dimensions)
	for d := range min(dimensions, gridDimensions) {
		axes[d] = int64(d)
	}
	return axes
}

func (p *PartSpec) stored() bool { return p.Value == "" && p.Private == 0 }

// Shape is the size of the part as the file stores it: Global, and the halo at kept edges.
func (p *Part) Shape() []int64 { return slices.Clone(p.shape) }

// StoredType is the type of the part's numbers in the file, or else of a whole site as plain bytes.
func (p *Part) StoredType() npy.Type {
	t := p.Type
	if t.Size == 0 {
		return npy.Type{Kind: 'V', Size: p.Element}
	}
	t.Big = t.Word() > 1 && t.Big != (p.Swap != 0)
	return t
}

// blocks is the number of blocks into which dimension d is cut.
func (p *Part) blocks(d int) int64 {
	if p.Axes[d] == NoAxis {
		return 1
	}
	return p.array.Grid[p.Axes[d]]
}

// place is which of those blocks a rank with these coordinates has.
func (p *Part) place(d int, coords []int64) int64 {
	if p.Axes[d] == NoAxis {
		return 0
	}
	return coords[p.Axes[d]]
}

// cut returns the sites of dimension d that belong to the blocks at place c.
func (p *Part) cut(d int, c int64) (start, count int64) {
	if p.cutStarts[d] != nil {
		return p.cutStarts[d][c], p.Cuts[d][c]
	}
	return layout.Split(p.Global[d], p.blocks(d), c)
}

// Lengths returns the sites of each block in one dimension, without halo, under some cuts.
func (p *Part) Lengths(cuts [][]int64, d int) []int64 {
	if d < len(cuts) && len(cuts[d]) > 0 {
		return slices.Clone(cuts[d])
	}
	lengths := make([]int64, p.blocks(d))
	for c := range lengths {
		_, lengths[c] = layout.Split(p.Global[d], p.blocks(d), int64(c))
	}
	return lengths
}

// local is the sites that a rank holds in dimension d, with its halo.
func (p *Part) local(d int, coords []int64) int64 {
	_, count := p.cut(d, p.place(d, coords))
	return p.Halo[d].Low + count + p.Halo[d].High
}

// size is the part's bytes in the body of a rank's block.
func (p *Part) size(coords []int64) int64 {
	switch {
	case p.Private > 0:
		return p.Private
	case p.Value != "":
		return int64(len(p.valueBytes(coords)))
	}
	size := p.Element
	for d := range p.Global {
		size *= p.local(d, coords)
	}
	return size
}

// A segment is one dimension of a box.
type segment struct{ body, file, count int64 }

// owned returns the sites that a block at place c stores.
func (p *Part) owned(d int, c int64) segment {
	start, count := p.cut(d, c)
	halo := p.Halo[d]
	if p.Edge[d] != Keep {
		return segment{halo.Low, start, count}
	}
	s := segment{halo.Low, start + halo.Low, count}
	if c == 0 {
		s = segment{0, 0, count + halo.Low}
	}
	if c == p.blocks(d)-1 {
		s.count += halo.High
	}
	return s
}

// sources returns where all the sites of a block at place c come from.
func (p *Part) sources(d int, c int64) []segment {
	start, count := p.cut(d, c)
	halo, sites := p.Halo[d], p.Global[d]
	local := halo.Low + count + halo.High
	if p.Edge[d] == Keep {
		return []segment{{0, start, local}}
	}
	var segments []segment
	for at := int64(0); at < local; {
		file := ((start-halo.Low+at)%sites + sites) % sites
		n := min(local-at, sites-file)
		segments = append(segments, segment{at, file, n})
		at += n
	}
	return segments
}

// Rows says who writes what of the largest part that all ranks share out, for the rows placement. It is nil
// if there is no such part.
func (a *Array) Rows() *layout.Rows {
	var p *Part
	for _, next := range a.Stored {
		if next.copies == 1 && len(next.Global) > 0 && (p == nil || next.Payload > p.Payload) {
			p = next
		}
	}
	if p == nil {
		return nil
	}
	r := &layout.Rows{Element: p.Element, Offset: p.Offset}
	for i := range p.Global {
		d := a.Order.dimension(i, len(p.Global))
		var lengths []int64
		if p.shape[d] > p.Global[d] || p.cutStarts[d] != nil {
			for c := range p.blocks(d) {
				lengths = append(lengths, p.owned(d, c).count)
			}
		}
		r.Global, r.Grid, r.Cuts = append(r.Global, p.shape[d]), append(r.Grid, p.blocks(d)), append(r.Cuts, lengths)
		r.RankStep = append(r.RankStep, p.rankStep(d))
	}
	return r
}

// rankStep is the difference between the ranks of neighbours in dimension d.
func (p *Part) rankStep(d int) int64 {
	if p.Axes[d] == NoAxis {
		return 1 // there are none
	}
	return p.array.rankStep(int(p.Axes[d]))
}
