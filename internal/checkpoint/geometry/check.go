package geometry

import (
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
)

// The limits of a rule.
const (
	maxDimensions = 12
	maxRanks      = 1 << 26
	maxParts      = 1024
	maxPrefix     = 256 << 10 // a prefix travels to the home in one control message
	maxPrefixes   = 1 << 22
	maxWraps      = 1 << 20 // boxes that one block's periodic halo is read from
)

func (a *Array) checkRule() error {
	for _, p := range a.Parts {
		switch n := len(p.Global); {
		case a.Listed || !p.stored():
		case n == 0 || n > maxDimensions:
			return keyError("global", "has %d dimensions; give 1 to %d", n, maxDimensions)
		case len(a.Grid) != n:
			return keyError("grid", "has %d dimensions but global has %d; give 1 for a dimension that is not split", len(a.Grid), n)
		}
	}
	if d := slices.IndexFunc(a.Grid, func(blocks int64) bool { return blocks < 1 }); d >= 0 {
		return keyError("grid", "dimension %d is %d; it must be at least 1", d+1, a.Grid[d])
	}
	var fits bool
	a.ranks, fits = product(a.Grid...)
	switch {
	case len(a.Grid) == 0 || len(a.Grid) > maxDimensions:
		return keyError("grid", "has %d dimensions; give 1 to %d", len(a.Grid), maxDimensions)
	case !fits || a.ranks > maxRanks:
		return keyError("grid", "is too large: the limit is %d ranks", maxRanks)
	case a.Order != Fortran && a.Order != C:
		return keyError("order", `must be "fortran" or "c"`)
	case a.RankOrder != Fortran && a.RankOrder != C:
		return keyError("rank_order", `must be "fortran" or "c"`)
	case a.FirstRank != 0 && a.FirstRank != 1:
		return keyError("first_rank", "is %d; it must be 0 or 1", a.FirstRank)
	case a.Offset < 0:
		return keyError("offset", "is %d; it cannot be negative", a.Offset)
	case a.Offset > limit:
		return keyError("offset", "is too large: the file's size overflows")
	case a.Subrecord < 1 || a.Subrecord > gfortranSubrecord:
		return keyError("subrecord", "is %d; it must be from 1 to %d bytes", a.Subrecord, gfortranSubrecord)
	case len(a.Parts) > maxParts:
		return keyError("part", "there are %d; the limit is %d", len(a.Parts), maxParts)
	case !slices.ContainsFunc(a.Parts, func(p PartSpec) bool { return p.stored() }):
		return keyError("part", "none is stored, so there would be no file; one must have neither value nor private")
	case a.Npy && (len(a.Parts) != 1 || a.Parts[0].Records != 0 || a.Offset != 0 || a.Parts[0].Type.Size == 0 || len(a.Parts[0].Global) == 0):
		return keyError("header", "a .npy file is one array and nothing else: give dtype, and no prefix, records, offset or other part")
	}
	return nil
}

func (a *Array) checkParts() error {
	for i := range a.Parts {
		p := &Part{PartSpec: &a.Parts[i], array: a}
		if a.parts = append(a.parts, p); p.stored() {
			a.Stored = append(a.Stored, p)
		}
	}
	// Values come last, since they depend on stored parts.
	for _, p := range slices.Concat(a.Stored, slices.DeleteFunc(slices.Clone(a.parts), func(p *Part) bool { return p.stored() })) {
		checks := []func() error{p.checkGlobal, p.checkCuts, p.checkHalo, p.checkWords, p.checkSize, p.checkRecords}
		if p.Value != "" {
			checks = []func() error{p.checkValue}
		} else if p.Private != 0 {
			checks = []func() error{p.checkPrivate}
		}
		for _, check := range checks {
			if err := check(); err != nil && a.Listed {
				return fmt.Errorf("part %q: %w", p.Name, err)
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}

// placeParts lays out the file, and checks that no offset in it or in the blocks can overflow.
func (a *Array) placeParts() error {
	if p := a.Stored[0]; a.Npy {
		a.header = npy.Header(p.StoredType(), p.Element, p.shape, a.Order == Fortran)
		a.parts = []*Part{{PartSpec: &PartSpec{Value: npyHeader}, array: a, of: p}, p}
	}
	a.size = a.Offset + int64(len(a.header))
	var bodies int64
	for _, p := range a.Stored {
		all, _ := p.inAllBlocks()
		if bodies += all; bodies > limit {
			return keyError("part", "together they are too large: the size of the blocks overflows")
		}
		p.Offset, a.size = a.size, a.size+p.Payload
	}
	a.draftSize = a.size
	for _, p := range a.Stored {
		p.spare, a.draftSize = a.draftSize, a.draftSize+(p.copies-1)*p.Payload
	}
	if _, ok := product(bodies/a.Subrecord, 2*markerSize); !ok {
		return keyError("subrecord", "is too small: the size of the blocks overflows")
	}
	return nil
}

func (p *Part) checkPrivate() error {
	a, key := p.array, "prefix"
	if a.Listed {
		key = "private"
	}
	if p.Private < 0 || p.Private > maxPrefix-a.Prefix {
		return keyError(key, "is %d; a block's own bytes must be from 0 to %d in all", p.Private, maxPrefix)
	}
	if a.ranks > maxPrefixes {
		return keyError(key, "the limit is %d ranks that have bytes of their own", maxPrefixes)
	}
	p.Offset, a.Prefix = a.Prefix, a.Prefix+p.Private
	return nil
}

func (p *Part) checkGlobal() error {
	grid, n := p.array.Grid, len(p.Global)
	if n > maxDimensions {
		return keyError("global", "has %d dimensions; give 1 to %d", n, maxDimensions)
	}
	if p.Axes == nil {
		p.Axes = DefaultAxes(n, len(grid))
	}
	if len(p.Axes) != n {
		return keyError("axes", "has %d entries but global has %d dimensions; give one for each, -1 where it is not split", len(p.Axes), n)
	}
	for d, sites := range p.Global {
		switch axis := p.Axes[d]; {
		case axis < NoAxis || axis >= int64(len(grid)):
			return keyError("axes", "%d is no dimension of the grid; give 0 to %d, or -1 for none", axis, len(grid)-1)
		case axis != NoAxis && slices.Contains(p.Axes[:d], axis):
			return keyError("axes", "has %d twice, which would leave sites that no rank holds", axis)
		case sites < 1:
			return keyError("global", "dimension %d is %d; it must be at least 1", d+1, sites)
		case sites > limit:
			return keyError("global", "dimension %d is too large: the array's size overflows", d+1)
		case p.blocks(d) > sites:
			return keyError("grid", "is larger than the array: dimension %d has %d blocks but global has only %d sites there", d+1, p.blocks(d), sites)
		}
	}
	p.copies = 1
	for axis, blocks := range grid {
		if !slices.Contains(p.Axes, int64(axis)) {
			p.others, p.copies = append(p.others, axis), p.copies*blocks
		}
	}
	return nil
}

func (p *Part) checkCuts() error {
	p.cutStarts = make([][]int64, len(p.Global))
	if p.Cuts != nil && len(p.Cuts) != len(p.Global) {
		return keyError("cuts", "has %d lists but global has %d dimensions; give [] for a dimension that is split as usual", len(p.Cuts), len(p.Global))
	}
	for d, lengths := range p.Cuts {
		if len(lengths) == 0 {
			continue
		}
		if int64(len(lengths)) != p.blocks(d) {
			return keyError("cuts", "dimension %d has %d lengths but grid has %d blocks there", d+1, len(lengths), p.blocks(d))
		}
		var sum int64
		for _, length := range lengths {
			if length < 1 {
				return keyError("cuts", "dimension %d has a length of %d; every block needs at least 1 site", d+1, length)
			}
			if length > p.Global[d]-sum {
				return keyError("cuts", "the lengths of dimension %d add up to more than global's %d", d+1, p.Global[d])
			}
			p.cutStarts[d] = append(p.cutStarts[d], sum)
			sum += length
		}
		if sum != p.Global[d] {
			return keyError("cuts", "the lengths of dimension %d add up to %d but global has %d", d+1, sum, p.Global[d])
		}
	}
	return nil
}

func (p *Part) checkHalo() error {
	n := len(p.Global)
	if p.Halo == nil {
		p.Halo = make([]Halo, n)
	}
	if p.Edge == nil {
		p.Edge = make([]Edge, n)
	}
	if len(p.Halo) != n {
		return keyError("halo", "has %d entries but global has %d dimensions; give one for each, 0 where there are no ghost sites", len(p.Halo), n)
	}
	if len(p.Edge) != n {
		return keyError("edge", "has %d entries but global has %d dimensions; give one for all, or one for each", len(p.Edge), n)
	}
	p.shape = slices.Clone(p.Global)
	wraps := int64(1)
	for d, halo := range p.Halo {
		switch {
		case min(halo.Low, halo.High) < 0:
			return keyError("halo", "dimension %d is %d; it cannot be negative", d+1, min(halo.Low, halo.High))
		case max(halo.Low, halo.High) > limit/2:
			return keyError("halo", "dimension %d is too large: a block's size overflows", d+1)
		case halo == Halo{}:
		case p.Edge[d] == Keep:
			p.shape[d] += halo.Low + halo.High
		case p.Edge[d] == Periodic:
			var ok bool
			if wraps, ok = product(wraps, 3+(max(halo.Low, halo.High)-1)/p.Global[d]*2); !ok || wraps > maxWraps {
				return keyError("halo", "wraps round the array too many times")
			}
		default:
			return keyError("edge", `is needed with a halo and has no default: "periodic" wraps round, "keep" stores the ghost sites at the array's edge`)
		}
	}
	return nil
}

func (p *Part) checkWords() error {
	if p.Element == 0 {
		p.Element = p.Type.Size
	}
	switch typed := p.Type.Size != 0; {
	case p.Element < 1:
		return keyError("element", "is %d; give the bytes in one site", p.Element)
	case typed && p.Element%p.Type.Size != 0:
		return keyError("element", "%d bytes are not a whole number of dtype %s", p.Element, p.Type)
	case p.Swap != 0 && p.Swap != 2 && p.Swap != 4 && p.Swap != 8:
		return keyError("swap", "is %d; it must be 2, 4 or 8", p.Swap)
	case p.Swap != 0 && p.Element%p.Swap != 0:
		return keyError("swap", "words of %d bytes do not divide an element of %d", p.Swap, p.Element)
	case p.Swap != 0 && typed && p.Type.Kind != 'V' && p.Swap != p.Type.Word():
		return keyError("swap", "is %d, but the words of dtype %s have %d bytes", p.Swap, p.Type, p.Type.Word())
	}
	return nil
}

func (p *Part) checkSize() error {
	var ok bool
	if p.Payload, ok = product(append(p.Shape(), p.Element)...); !ok {
		return keyError("global", "is too large: with an element of %d bytes the array's size overflows", p.Element)
	}
	if _, ok := p.inAllBlocks(); !ok {
		return keyError("halo", "is too large: the size of the blocks overflows")
	}
	return nil
}

// inAllBlocks is the part's bytes in all blocks together, which bounds every offset in any one of them.
func (p *Part) inAllBlocks() (int64, bool) {
	factors := []int64{p.Element, p.copies}
	for d, sites := range p.Global {
		ghosts, ok := product(p.Halo[d].Low+p.Halo[d].High, p.blocks(d))
		if !ok {
			return 0, false
		}
		factors = append(factors, sites+ghosts)
	}
	return product(factors...)
}

// checkRecords checks that every block divides into equal records. The greatest common divisor of all
// blocks' sizes is the product of that of each dimension.
func (p *Part) checkRecords() error {
	if p.Records <= 1 {
		return nil
	}
	if _, ok := product(p.Records, p.array.ranks, 2*markerSize); !ok {
		return keyError("records", "is too large: the size of the blocks overflows")
	}
	common := p.Element
	for d := range p.Global {
		blocks := p.blocks(d)
		coords := []int64{0, blocks - 1}
		if p.cutStarts[d] != nil {
			coords = coords[:0]
			for c := range blocks {
				coords = append(coords, c)
			}
		}
		var divisor int64
		for _, c := range coords {
			_, count := p.cut(d, c)
			for rest := p.Halo[d].Low + count + p.Halo[d].High; rest != 0; {
				divisor, rest = rest, divisor%rest
			}
		}
		common *= divisor
	}
	if common%p.Records != 0 {
		return keyError("records", "not every block divides into %d equal records; if each record is a field, add the fields to global as its slowest dimension, with 1 in grid", p.Records)
	}
	return nil
}
